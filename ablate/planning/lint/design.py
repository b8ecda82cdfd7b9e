"""Step 4 of planning: finds what is legal in a design, and probably not meant. It reads only configs."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ablate.planning.designs import with_full_reward
from ablate.planning.hydra.interpolation import keys_from_clock, refers_to
from ablate.planning.hydra.tree import Tree
from ablate.planning.identity.results import ResolvedConfig
from ablate.planning.lint import equivalence
from ablate.planning.lint.inert import inert_settings, why_shared
from ablate.planning.variants import Variant
from ablate.report.definitions import ONE_FUNCTION, scoring_differences
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.rewards.weights import schedule
from ablate.spec.config import Config, CurriculumConfig
from ablate.spec.plan import Finding, Notice, Plan
from ablate.spec.schema import flatten
from ablate.spec.usercode import source_files
from ablate.trainers.base import trainer_for

ARMS = "{arms}"  # in a message that several arms may share, the place for their names
_BUDGET = ("max_steps", "prompts_per_step", "num_generations")


@dataclass(eq=False)
class Member:
    """An arm, with all that planning knows of it."""

    variant: Variant
    frozen: ResolvedConfig
    settings: Tree  # with its interpolations still in it

    @property
    def config(self) -> Config:
        return self.frozen.config

    @property
    def label(self) -> str:
        return f"{self.variant.block}/{self.variant.name}" if self.variant.block else self.variant.name

    @cached_property
    def typed(self) -> dict[str, str]:
        """The value of each key that the arm's overrides name."""
        values = flatten({change.key: change.value for change in self.variant.changes})
        return {key: json.dumps(value) for key, value in values.items()}

    @cached_property
    def results_key(self) -> str:
        """Equal for arms that share their runs and evaluations."""
        return equivalence.key_of(self.frozen, self.frozen.setup.identity)

    @cached_property
    def training_key(self) -> str:
        """Equal for arms whose weights differ in nothing but a scale that drops out."""
        return equivalence.key_of(self.frozen, equivalence.scale_free_identity(self.frozen))


def lint_study(arms: Sequence[Member], plan: Plan) -> list[Finding]:
    """Return the flaws of a design. The plan keeps the warnings, for the report."""
    project = Path(plan.project or ".")
    findings = [*_of_arms(arms), *_idle_curriculum_keys(arms), *_unread_swept_keys(arms, project)]
    findings += [*_shared_results(arms), *_from_the_clock(arms, project), *_without_reward(arms)]
    advice: list[Finding] = []  # the finished table says this from its data, so the plan does not keep it
    for block in plan.blocks:
        members = [arm for arm in arms if arm.variant.block == block.label]
        baseline = next(arm for arm in members if arm.variant.name == block.baseline)
        real = [arm for arm in members if not arm.config.reward.control]
        findings += _equivalent(real)
        if not block.is_ranked_by_harness:
            advice += _different_scoring(members, baseline, metric=block.columns[0])
        if baseline.frozen.trains:
            findings += [] if baseline.config.reward.control else _confounded(real, baseline)
            findings += [*_unequal_budgets(members), *_unequal_refills(members)]
    plan.warnings = [Notice(code=f.code, message=f.message) for f in findings if f.severity == "warning"]
    return findings + advice


def named(some: Collection[Member], among: Sequence[Member], most: int = 6) -> str:
    """Return `some` arms as a phrase. An arm that is meant in every block goes by its bare name."""
    left_out = {arm.variant.name for arm in among if arm not in some}
    names = dict.fromkeys(arm.label if arm.variant.name in left_out else arm.variant.name for arm in some)
    return listed(names, most)


def _of_arms(arms: Sequence[Member]) -> Iterator[Finding]:
    """Yield each arm's own warnings, once for all arms that have one. One about data names its blocks."""
    warned: dict[tuple[str, str], dict[Member, None]] = defaultdict(dict)
    swept = _differing_keys(arms)
    for arm in arms:
        for warning in _of_arm(arm, swept):
            warned[warning][arm] = None
    every_block = {arm.variant.block for arm in arms}
    for (code, message), some in warned.items():
        blocks = dict.fromkeys(arm.variant.block for arm in some)
        if ARMS in message:
            message = message.replace(ARMS, named(some, arms))
        elif len(blocks) < len(every_block):
            message = f"in {listed(blocks)}, {message}"
        yield Finding(code=code, arms=[arm.label for arm in some], message=message)


def _differing_keys(arms: Sequence[Member]) -> list[str]:
    """Return the keys that the arms' overrides give several values, or that only some of them set."""
    keys = dict.fromkeys(key for arm in arms for key in arm.typed)
    return [key for key in keys if len({arm.typed.get(key) for arm in arms}) > 1]


def _shared_results(arms: Sequence[Member]) -> Iterator[Finding]:
    """Find swept keys that have no part in ids, and so give arms that are one and the same."""
    for key in _differing_keys(arms):
        why = why_shared(key)
        if not arms[0].frozen.trains and key.startswith(("train.", "advantage.", "curriculum.")):
            why = "a probe trains nothing; sweep it in a study that trains"
        if not why:
            continue
        alike = defaultdict(list)
        for arm in arms:
            others = sorted(item for item in arm.typed.items() if item[0] != key)
            alike[arm.results_key, *others].append(arm)
        groups = (group for group in alike.values() if len({arm.typed.get(key) for arm in group}) > 1)
        labels = [arm.label for group in groups for arm in group]
        if labels:
            message = f"{key} has no effect on a result, so its arms share their runs: {why}"
            yield Finding(code="inert_setting", arms=labels, message=message)


def _of_arm(arm: Member, swept: Collection[str]) -> Iterator[tuple[str, str]]:
    config = arm.config
    yield from ((notice.code, notice.message) for notice in arm.frozen.facts.warnings)
    if not trainer_for(config).can.use_rollouts:
        return
    choices = arm.frozen.facts.choices
    if config.train.num_generations == choices and arm.frozen.trains:
        message = f"the task allows {choices} completions, so every group holds each of them exactly once"
        yield "few_choices", message
    lora, asked = config.model.lora, arm.settings["model"].get("lora") not in (None, False)
    if config.model.load_in_4bit and lora and not asked and arm.frozen.trains:
        message = (
            f"4-bit weights are frozen, so LoRA of rank {lora.rank} is trained in {ARMS}; "
            "set model.lora=true to confirm it, and a train.learning_rate for LoRA, such as 1e-5"
        )
        yield "implied_lora", message
    own = [key for key in swept if key in arm.typed]
    for message in inert_settings(config, arm.frozen.facts, arm.typed, own, arm.frozen.trains):
        yield "inert_setting", message
    for name in config.variables:
        if not refers_to(arm.settings, name):
            yield "unused_key", f"nothing reads {name}; refer to it as ${{{name}}}, or check its spelling"
    if arm.frozen.trains and config.reward.control:
        yield from _of_control(arm)
    elif arm.frozen.trains:
        # A design leaves the curriculum as it is, so that its arms differ in the weights alone.
        full = with_full_reward(config, arm.variant)
        yield from _of_curriculum(full, quick_test="quick_test" in arm.frozen.setup.identity)
        if arm.variant.left_out and config.reward.normalize and equivalence.scale_counts(config):
            message = (
                f"under reward.normalize, the other components weigh more in {ARMS}, and the reward's scale "
                "matters here; set reward.normalize=false, so that a gap has one cause"
            )
            yield "rescaled_reward", message


def _of_control(arm: Member) -> Iterator[tuple[str, str]]:
    """Find weights that are swept under noise. An arm of `controls` is on no grid, and has none."""
    if arm.config.reward.control == "random":
        for key in (key for key in arm.variant.swept if key.startswith("reward.weights.")):
            yield "inert_setting", f"{key} has no effect on what {ARMS} is paid; use controls=[random]"


def _without_reward(arms: Sequence[Member]) -> Iterator[Finding]:
    empty = [arm for arm in arms if arm.variant.left_out and not any(arm.config.reward.weights.values())]
    if empty:
        message = f"no component is left in {named(empty, arms)}, so it is trained without any reward"
        yield Finding(code="no_reward", severity="info", arms=[arm.label for arm in empty], message=message)


def _from_the_clock(arms: Sequence[Member], project: Path) -> Iterator[Finding]:
    """Find keys that follow `${now:...}` and decide a result. In a name it is harmless."""
    timed: dict[str, list[str]] = defaultdict(list)
    for arm in arms:
        for key in keys_from_clock(arm.settings, project):
            evaluated = dict(zip(("task", "eval"), arm.frozen.evaluation, strict=False))
            hashed = flatten(arm.frozen.setup.identity) | flatten(evaluated)
            if key in hashed or f"variables.{key}" in hashed:
                timed[key].append(arm.label)
    for key, labels in timed.items():
        message = (
            f"{key} follows ${{now:...}}, so the same command gives new runs or evaluations once that time "
            "has changed, and cannot resume these; write the value out"
        )
        yield Finding(code="depends_on_clock", arms=labels, message=message)


def _of_curriculum(config: Config, quick_test: bool) -> Iterator[tuple[str, str]]:
    points, steps = schedule(config.curriculum), config.train.max_steps
    if not any(point.factors for point in points):
        return
    key = "curriculum.points" if config.curriculum.points else "curriculum.steps"
    moved = {name for point in points for name, factor in point.factors.items() if factor != 1}
    weighted = [name for name, weight in config.reward.weights.items() if weight]
    endless = config.train.model_copy(update={"max_steps": max(steps, points[-1].step + 1)})
    whole = config.model_copy(update={"train": endless})
    without = whole.model_copy(update={"curriculum": CurriculumConfig()})
    if equivalence.course(whole) == equivalence.course(without):
        if not moved:
            cause = "its factors are all 1"
        elif moved.isdisjoint(weighted):
            cause = f"it holds back only components that have no weight ({listed(sorted(moved))})"
        else:
            cause = (
                f"it scales all weighted components ({listed(weighted)}) by the same factor, and a common "
                "factor cancels out"
            )
        fix = "set curriculum=none there, or hold back only a part of the reward"
        yield "inert_curriculum", f"the curriculum changes nothing under {ARMS}: {cause}; {fix}"
    elif points[-1].step >= steps and not quick_test:
        yield (
            "long_curriculum",
            f"the curriculum takes {points[-1].step} steps and the run has {steps}, so its last weights are "
            f"never used under {ARMS}; lower {key}, or raise train.max_steps",
        )


def _idle_curriculum_keys(arms: Sequence[Member]) -> Iterator[Finding]:
    curricula = {arm.label: arm.config.curriculum for arm in arms}
    if any(curriculum.components or curriculum.points for curriculum in curricula.values()):
        return
    for key in ("steps", "factor", "interpolation"):
        default = CurriculumConfig.model_fields[key].default
        changed = [label for label, own in curricula.items() if getattr(own, key) != default]
        if changed:
            message = f"curriculum.{key} has no effect: name what to hold back in curriculum.components"
            yield Finding(code="inert_curriculum", arms=changed, message=message)


def _unread_swept_keys(arms: Sequence[Member], project: Path) -> Iterator[Finding]:
    """Find swept keys whose values all give the same run, or that a user's task never names."""
    first = arms[0]
    arms = [arm for arm in arms if arm.variant.swept]  # a control is on no grid
    for key in (key for key in first.variant.swept if key != "arm" and key not in first.config.variables):
        alike = defaultdict(list)
        for arm in arms:
            others = [value for name, value in arm.variant.swept.items() if name != key]
            alike[arm.variant.block, *others, *arm.variant.tuned.values()].append(arm)
        rivals = [group for group in alike.values() if len(group) > 1]
        section, _, name = key.partition(".")
        if rivals and all(len({a.results_key for a in group}) == 1 for group in rivals):
            cause = "every value gives the same runs and evaluations"
        elif section == "task" and _never_named(name, first, project):
            cause = f"the task's code never names {name}"
        elif section == "warm_start" and not any(arm.config.has_warm_start for arm in arms):
            cause = "there is no warm start"
        else:
            continue
        message = f"{key} is swept, and nothing reads it: {cause}; check its spelling, or sweep another key"
        yield Finding(code="unused_key", arms=[arm.label for arm in arms], message=message)


def _never_named(name: str, arm: Member, project: Path) -> bool:
    task, reads_any_key = arm.config.task, not trainer_for(arm.config).can.use_rollouts
    if name not in (task.model_extra or {}) or reads_any_key or refers_to(arm.settings, name):
        return False
    files = source_files(task.target, project)
    sources = [file.read_text(errors="replace") for file in files if file.suffix == ".py"]
    use = rf"\b({re.escape(name)}|model_dump|model_extra)\b"  # code that hands on its config may read any key
    return bool(sources) and not re.search(use, "".join(sources))


def _equivalent(arms: Sequence[Member]) -> Iterator[Finding]:
    groups = grouped((arm.training_key, arm) for arm in arms)
    for group in (group for group in groups.values() if len(group) > 1):
        labels = [arm.label for arm in group]
        if len({arm.results_key for arm in group}) == 1:
            cause = "do not differ in any setting that affects the result, so they share their runs; keep one"
        else:
            cause = (
                "train alike: their weights are proportional at every step, and only the ratios matter; "
                "keep one, or change a ratio"
            )
        yield Finding(code="equivalent_arms", arms=labels, message=f"{listed(labels)} {cause}")


def _confounded(arms: Sequence[Member], baseline: Member) -> Iterator[Finding]:
    """Find arms that differ from the baseline in several things, with no arm between. A grid is sound."""
    reference = equivalence.choices(baseline.frozen)
    changes = {}
    for arm in arms:
        own = equivalence.choices(arm.frozen)
        changes[arm] = frozenset((n, own.get(n)) for n in own | reference if own.get(n) != reference.get(n))
    present = set(changes.values())
    for arm, changed in changes.items():
        # One option, such as `model=`, may set several things. That is one decision.
        overrides = {(c.key, c.value_text) for c in arm.variant.changes}
        overrides ^= {(c.key, c.value_text) for c in baseline.variant.changes}
        decisions = {equivalence.choice_of(key) for key, _ in overrides}
        in_a_grid = len(arm.variant.swept.items() - baseline.variant.swept.items()) > 1
        has_arm_between = any(changed - {change} in present for change in changed)
        if min(len(changed), len(decisions)) < 2 or in_a_grid or has_arm_between:
            continue
        things = listed(sorted(name for name, _ in changed))
        yield Finding(
            code="confounded_arms",
            arms=[arm.label],
            message=f"{arm.label} differs from {baseline.label} in {things} at once, so a gap between them "
            "has no single cause; add arms that change one of these at a time",
        )


def _unequal_budgets(arms: Sequence[Member]) -> Iterator[Finding]:
    for key in _BUDGET:
        labels = grouped((getattr(arm.config.train, key), arm.label) for arm in arms)
        if len(labels) > 1:
            spellings = {"train.max_steps", "train.epochs"} if key == "max_steps" else {f"train.{key}"}
            values = listed(f"{value} ({listed(names, most=2)})" for value, names in labels.items())
            yield Finding(
                code="unequal_budget",
                severity="info" if spellings & arms[0].variant.swept.keys() else "warning",
                arms=[arm.label for arm in arms],
                message=f"train.{key} is {values}, so the arms learn from unequal numbers of episodes; "
                "give all arms the same value, unless you want to compare budgets",
            )


def _unequal_refills(arms: Sequence[Member]) -> Iterator[Finding]:
    refilling = [arm for arm in arms if arm.config.train.refill_groups]
    if refilling and len(arms) > 1:
        most = max(
            arm.config.train.refill_groups.max_batches for arm in arms if arm.config.train.refill_groups
        )
        labels = [arm.label for arm in refilling]
        message = (
            f"with train.refill_groups, a step of {listed(labels)} plays up to {most} batches, so the arms' "
            "budgets may differ; the table counts each arm's rollouts"
        )
        yield Finding(code="unequal_budget", severity="info", arms=labels, message=message)


def _different_scoring(arms: Sequence[Member], baseline: Member, metric: str) -> Iterator[Finding]:
    keys = {arm.label: scoring_differences(arm.frozen.setup, baseline.frozen.setup, metric) for arm in arms}
    unlike = [label for label, found in keys.items() if found]
    if unlike:
        settings = listed(dict.fromkeys(key for found in keys.values() for key in found))
        message = (
            f"{listed(unlike)} will get no verdict, since the metric {metric} differs from the "
            f"baseline's in {settings}; {ONE_FUNCTION}"
        )
        yield Finding(code="different_scoring", arms=unlike, message=message)
