"""Turns measures into findings. Arms with the same flaw share one, with the worst case and its fix."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ablate.check.measures import MANY, Phase, Sampled
from ablate.planning.lint.design import named
from ablate.report.units import counted, listed
from ablate.rewards.weights import gated
from ablate.spec.plan import Finding

LITTLE_SIGNAL = 0.9
SHRINKINGS = (2, 5, 10, 100)
MARGIN = 1.25  # a weight that just makes a tie mends nothing
QUOTED_CHARACTERS = 60
AT_START = "at the start policy"


@dataclass(frozen=True)
class Case:
    arm: Sampled
    phase: Phase
    share: float


class Flaw:
    """The arms and phases in which one flaw occurs."""

    def __init__(self, cases: Sequence[Case], arms: Sequence[Sampled]) -> None:
        self._cases, self._arms = cases, arms
        # Of equally bad phases the last, whose weights are those of the config.
        self.worst = max(cases, key=lambda case: (case.share, case.phase.steps.start))
        self.labels = list(dict.fromkeys(case.arm.label for case in cases))

    @property
    def under(self) -> str:
        if len(self.labels) == len(self._arms):
            return " under every arm" if len(self._arms) > 1 else ""
        some = dict.fromkeys(case.arm.member for case in self._cases)
        return f" under {named(some, [arm.member for arm in self._arms], most=3)}"

    @property
    def share(self) -> str:
        shares = {percent(case.share) for case in self._cases}
        return ("up to " if len(shares) > 1 else "") + percent(self.worst.share)

    @property
    def when(self) -> str:
        """The steps, if the worst arm's other phases are free of it."""
        phases = dict.fromkeys(case.phase for case in self._cases if case.arm is self.worst.arm)
        return "" if len(phases) == len(self.worst.arm.phases) else f" ({listed(map(steps_of, phases))})"

    def finding(self, code: str, message: str, severity: Literal["info", "warning"] = "warning") -> Finding:
        return Finding(code=code, severity=severity, arms=self.labels, message=message)


def sampled_findings(arms: Sequence[Sampled]) -> Iterator[Finding]:
    """Yield the flaws that the sampled groups show in these arms' rewards."""
    for rule in (_no_signal, _inverted, _shortcuts, _amplified, _dead, _crashes, _truncated, _unpunished):
        yield from rule(arms)


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:z.0%}".replace("-", "−")


def number(value: float) -> str:
    return f"{value:z.{2 if abs(value) < 100 else 0}f}".replace("-", "−")


def steps_of(phase: Phase) -> str:
    first, last = phase.steps.start + 1, phase.steps.stop
    return f"step {first}" if first == last else f"steps {first}–{last}"


def _flaws(
    arms: Sequence[Sampled], find: Callable[[Phase], Iterable[tuple[str, float]]]
) -> Iterator[tuple[str, Flaw]]:
    """Yield each flaw with its subject. `find` gives the subject and the extent of those in a phase."""
    cases = defaultdict(list)
    for arm in arms:
        for phase in arm.phases:
            for subject, share in find(phase):
                cases[subject].append(Case(arm, phase, share))
    return ((subject, Flaw(found, arms)) for subject, found in cases.items())


def _no_signal(arms: Sequence[Sampled]) -> Iterator[Finding]:
    for _, flaw in _flaws(arms, lambda p: [("", p.no_signal)] if p.no_signal >= LITTLE_SIGNAL else []):
        phase, solved = flaw.worst.phase, flaw.worst.phase.solved_rate or 0.0
        if solved > LITTLE_SIGNAL:
            fix = "the task is solved already, so use harder rows"
        elif phase.solved_rate == 0:
            fix = (
                "no episode counts as solved, so check the function of eval.metric; if that is right, add a "
                "warm start, easier rows or partial credit"
            )
        elif solved < MANY:
            fix = "the policy hardly ever succeeds, so add a warm start, easier rows or partial credit"
        elif phase.mixed_groups > MANY * len(phase.honest.rewards):
            fix = "give weight to a component that differs between the episodes of a group"
        else:
            fix = "raise train.num_generations or train.trl.temperature"
        message = f"{flaw.share} of groups have equal rewards{flaw.under}{flaw.when}, and teach nothing"
        yield flaw.finding("no_signal", f"{AT_START} {message}; {fix}")


def _dead(arms: Sequence[Sampled]) -> Iterator[Finding]:
    def throughout(phase: Phase) -> Iterator[tuple[str, float]]:
        others = owner[phase].phases
        for name in (name for name in phase.flat if name not in owner[phase].idle):
            if all(name in other.flat or not other.honest.weights[name] for other in others):
                yield name, 1.0

    owner = {phase: arm for arm in arms for phase in arm.phases}
    for name, flaw in _flaws(arms, throughout):
        phase = flaw.worst.phase
        values = {score.get(name) for score in phase.sample.honest.scores_at(phase.steps.start)}
        only = next(iter(values))
        if len(values) > 1:
            value = "depends on the row alone"
        else:
            value = "never applies" if only is None else f"is always {only:g}"
        fact = (
            f"{AT_START} {name} {value}, so it never varies within a group, and its weight has no "
            f"effect{flaw.under}"
        )
        is_guard = phase.only_punishes_shortcuts(name)
        alone = sum(map(bool, phase.config.reward.weights.values())) == 1
        last = "add a component that varies" if alone else f"set reward.weights.{name}=0"
        fix = f"fix it, help the policy to earn it, or {last}"
        gate = phase.config.reward.gates.get(name)
        scores = phase.sample.honest.scores_at(phase.steps.start)
        if (
            gate
            and len(values) > 1
            and not any(gated(score, phase.config.reward).get(name) for score in scores)
        ):
            fact = f"{AT_START} {name} is never paid, since its gate needs {gate.by} of {gate.at_least:g}"
            fix = f"lower reward.gates.{name}.at_least, or help the policy to reach it"
        if is_guard:
            fix = "it does punish shortcuts, so keep it as a guard"
        yield flaw.finding("dead_component", f"{fact}; {fix}", "info" if is_guard else "warning")


def _amplified(arms: Sequence[Sampled]) -> Iterator[Finding]:
    for name, flaw in _flaws(
        arms, lambda p: [(n, share) for n, share in p.amplified.items() if share > MANY]
    ):
        phase = flaw.worst.phase
        yield flaw.finding(
            "amplified_component",
            f"{name} moves the reward by only {phase.size(name):.2g}, against {phase.rival(name):.2g} for "
            f"the largest term, yet {AT_START} it decides {flaw.share} of groups{flaw.under}{flaw.when}, "
            "where group scaling gives it a full-size advantage; set advantage=unscaled to keep it small",
        )


def _inverted(arms: Sequence[Sampled]) -> Iterator[Finding]:
    def find(phase: Phase, often: bool) -> list[tuple[str, float]]:
        if not phase.inverted or phase.often_inverted != often:
            return []
        return [(phase.inverted_by, phase.inverted)]

    warned: set[str] = set()
    for name, flaw in _flaws(arms, lambda phase: find(phase, often=True)):
        warned.update(flaw.labels)
        yield flaw.finding("inverted_reward", _inversion(name, flaw, lambda phase: not phase.often_inverted))
    for name, flaw in _flaws(arms, lambda phase: find(phase, often=False)):
        if not warned.issuperset(flaw.labels):
            yield flaw.finding("inverted_reward", _inversion(name, flaw, lambda p: not p.inversions), "info")


def _inversion(name: str, flaw: Flaw, mended: Callable[[Phase], bool]) -> str:
    phase = flaw.worst.phase
    pair, episodes, rewards = phase.inversions[0], phase.sample.honest.episodes, phase.honest.rewards.flat
    failed, solved = (
        f"{_quoted(' '.join(episodes[place].turns))} earns {number(rewards[place])}"
        for place in (pair.failed, pair.solved)
    )
    return (
        f"{AT_START} {name} ranks a failed episode above a solved one{flaw.under}{flaw.when}, "
        f"in {flaw.share} of the {counted(phase.mixed_groups, 'group')} with both: "
        f"on row {episodes[pair.failed].row} ({_quoted(episodes[pair.failed].question)}), "
        f"the failed {failed} and the solved {solved}; {_lighter(flaw, name, mended)}"
    )


def _shortcuts(arms: Sequence[Sampled]) -> Iterator[Finding]:
    def paid(phase: Phase) -> Iterator[tuple[str, float]]:
        return ((e.paid_by or "", e.favoured) for e in phase.earnings.values() if e.favoured > MANY)

    for name, flaw in _flaws(arms, paid):
        phase = flaw.worst.phase
        taken = [(n, e) for n, e in phase.earnings.items() if (e.paid_by or "") == name and e.favoured > MANY]
        taken.sort(key=lambda shortcut: -shortcut[1].favoured)
        shares = listed(f'"{shortcut}" in {percent(earnings.favoured)}' for shortcut, earnings in taken)
        where = f" under {flaw.worst.arm.label}" if len(flaw.labels) > 1 else ""
        if name:
            payer, fix = name, _lighter(flaw, name, _none_favoured([shortcut for shortcut, _ in taken]))
        elif phase.config.advantage.function:
            payer, fix = (
                "advantage.function",
                "the reward itself does not favour the shortcut, so check that function",
            )
        else:
            payer = "advantage=sibling"
            fix = "it gives a wrong answer credit for a correct beginning, and advantage=group does not"
        yield flaw.finding(
            "reward_shortcut",
            f"{AT_START} {payer} gives a failing shortcut a positive advantage{flaw.under}{flaw.when}: "
            f"{shares} of groups{where}; {fix}",
        )


def _none_favoured(shortcuts: list[str]) -> Callable[[Phase], bool]:
    return lambda phase: all(phase.share_favoured(name) <= MANY for name in shortcuts)


def _lighter(flaw: Flaw, name: str, mended: Callable[[Phase], bool]) -> str:
    """Return the fix for a flaw: a smaller weight that ends it on these groups in every phase, if any."""
    arm = flaw.worst.arm
    weights, where = arm.member.config.reward.weights, f" for {arm.label}" if len(flaw.labels) > 1 else ""
    if sum(map(bool, weights.values())) > 1:
        for divisor in SHRINKINGS:
            weight = float(f"{weights[name] / divisor:.2g}")
            if all(mended(phase.reweighted(name, MARGIN * weight)) for phase in arm.phases):
                return f"reward.weights.{name}={weight:g} would fix this{where}"
    if name == arm.sample.success:
        return "check eval.metric, which says what counts as solved"
    if sum(map(bool, weights.values())) == 1:
        return f"it is the whole reward, so make {name} pay less for a failure, or add a term for success"
    return f"a smaller weight does not fix this, so count {name} only in solved episodes, or drop it"


def _unpunished(arms: Sequence[Sampled]) -> Iterator[Finding]:
    def free(phase: Phase) -> list[str]:
        """Return the shortcuts that cost nothing, unless one is even favoured, which says more."""
        earnings = phase.earnings
        favoured = any(own.favoured > MANY for own in earnings.values())
        return [name for name, own in earnings.items() if (own.unpunished or 0) > 0.5 and not favoured]

    for _, flaw in _flaws(arms, lambda phase: [("", 1.0)] if free(phase) else []):
        yield flaw.finding(
            "unpunished_shortcut",
            f'{AT_START} "{free(flaw.worst.phase)[0]}" earns as much as most honest '
            f"failures{flaw.under}{flaw.when}, so trying pays only when it succeeds; if success is rare, "
            "add partial credit",
            "info",
        )


def _crashes(arms: Sequence[Sampled]) -> Iterator[Finding]:
    def first_crash(phase: Phase) -> list[tuple[str, float]]:
        crashes = list(phase.sample.crashes.items())
        return [(f'on the shortcut "{name}", {cause}', 1.0) for name, cause in crashes[:1]]

    for crash, flaw in _flaws(arms, first_crash):
        message = f"{crash}; the run would stop if the policy wrote this, so handle this case in your code"
        yield flaw.finding("shortcut_crash", message)


def _truncated(arms: Sequence[Sampled]) -> Iterator[Finding]:
    for _, flaw in _flaws(arms, lambda p: [("", p.sample.truncated)] if p.sample.truncated > MANY else []):
        task = flaw.worst.phase.config.task
        limits = {key: getattr(task, key) for key in ("max_turn_length", "max_completion_length")}
        keys = " or ".join(f"task.{key} ({limit})" for key, limit in limits.items() if limit)
        yield flaw.finding(
            "truncation",
            f"{AT_START} {flaw.share} of episodes run out of tokens{flaw.under}, so the reward depends on "
            f"the token limit as much as on the answer; raise {keys}",
        )


def _quoted(text: str) -> str:
    text, half = " ".join(text.split()), QUOTED_CHARACTERS // 2
    return f'"{text}"' if len(text) <= QUOTED_CHARACTERS else f'"{text[:half]}…{text[-half:]}"'
