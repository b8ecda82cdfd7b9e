"""Runs `ablate check`: gathers the samples of a planned study, measures them, and lists the findings."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.filesize import decimal

from ablate.check.estimate import Estimate, Timed, estimate
from ablate.check.findings import AT_START, number, percent, sampled_findings
from ablate.check.gathering import CheckFailed, Display, Gathered, gather
from ablate.check.measures import Phase, Sampled, phases_of
from ablate.check.needs import Need, need_of
from ablate.check.similarity import Similarity, near_duplicates, similarity
from ablate.planning.lint.design import Member
from ablate.planning.memory.findings import TOO_SMALL, Needs
from ablate.planning.planner import Planned
from ablate.report.units import listed
from ablate.rewards.controls import counted_weights
from ablate.spec.plan import Finding
from ablate.trainers.base import trainer_for


@dataclass(frozen=True)
class Checkup:
    planned: Planned
    blocks: dict[str, Similarity]  # the sampled arms of each
    findings: list[Finding]  # warnings first
    estimate: Estimate | None

    @property
    def warnings(self) -> int:
        return sum(finding.severity == "warning" for finding in self.findings)


def check(planned: Planned, display: Display, groups: int | None = None, timed: bool = True) -> Checkup:
    """Check a study's design on `groups` sampled groups. With `timed`, also estimate its time and disk."""
    blocks = {block.label: block for block in planned.study.plan.blocks}
    needs = {
        arm: need_of(arm.frozen, blocks[arm.variant.block], groups, timed)
        for arm in planned.arms
        if arm.frozen.trains and trainer_for(arm.config).can.use_rollouts
    }
    try:
        found = gather(planned.study, planned.launcher, list(needs.values()), display)
    except CheckFailed as error:  # the GPU may be why, and then no finding would be shown
        warnings = (f"warning: {f.message}" for f in planned.findings if f.code == TOO_SMALL)
        raise CheckFailed("\n".join([str(error), *warnings])) from None
    sampled = defaultdict(list)
    for arm, need in needs.items():
        sample = found.sample(need)
        assert sample
        directions = blocks[arm.variant.block].directions
        sampled[arm.variant.block].append(Sampled(arm, sample, phases_of(arm.config, sample, directions)))
    alike = {label: similarity(arms) for label, arms in sampled.items()}
    cost = _estimate(planned, needs, found)
    findings = [
        *(f for f in planned.findings if f.code != "component_trial"),  # real completions were scored
        *sampled_findings([arm for arms in sampled.values() for arm in arms if arm.is_judged]),
        *(finding for block in alike.values() for finding in near_duplicates(block)),
        *_limits(planned, needs, found, cost),
    ]
    return Checkup(planned, alike, sorted(findings, key=lambda f: f.severity != "warning"), cost)


def _estimate(planned: Planned, needs: dict[Member, Need], found: Gathered) -> Estimate | None:
    timed = {}
    for arm, need in needs.items():
        pace, sample = found.pace(need), found.sample(need)
        if pace and sample:
            timed[arm.variant.block, arm.variant.name] = Timed(arm, pace, sample.scoring_seconds)
    return estimate(planned.study, planned.launcher, timed) if len(timed) == len(planned.arms) else None


def _info(code: str, arms: list[Member], message: str) -> Iterator[Finding]:
    if arms:
        yield Finding(code=code, severity="info", arms=[arm.label for arm in arms], message=message)


def _limits(
    planned: Planned, needs: dict[Member, Need], found: Gathered, cost: Estimate | None
) -> Iterator[Finding]:
    """Yield what the check could not see, and a warning if the disk is too small."""
    unsampled = [arm for arm in planned.arms if arm.frozen.trains and arm not in needs]
    keys = dict.fromkeys("train.trainer" if a.config.train.trainer else "train.command" for a in unsampled)
    samples = {arm: found.sample(need) for arm, need in needs.items()}
    yield from _info(
        "not_sampled",
        unsampled,
        f"your own {listed(keys)} decides the rewards of {listed(arm.label for arm in unsampled)}, so "
        "only their configs are checked; remove that setting to check the task's components",
    )
    probes = [arm for arm in planned.arms if not arm.frozen.trains]
    yield from _info("not_sampled", probes, "a probe trains nothing, so only its configs are checked")
    yield from _info(
        "no_success_score",
        [arm for arm, sample in samples.items() if sample and not sample.success],
        "no score of a training episode says whether it is solved, so inversions and shortcuts cannot be "
        "judged; set eval.metric to one that does",
    )
    yield from _info(
        "no_estimate",
        [arm for arm, need in needs.items() if need.pace and not found.pace(need)],
        f"a training step could not be timed: {found.untimed}; add --no_estimate to skip the timing",
    )
    yield from _info(
        "rough_estimate",
        [a for a in needs if cost and a.config.eval.server.url],
        "the estimate is for generating on this machine, not with eval.server.url; use --quick_test to time "
        "the server",
    )
    yield from _info(
        "rough_estimate",
        [a for a in needs if cost and a.config.eval.lm_eval],
        "the estimate leaves out the benchmarks of lm-eval; --quick_test times them",
    )
    free = shutil.disk_usage(planned.study.store.root).free
    if cost and cost.bytes_left > free:
        size = "up to" if cost.fewest else "about"
        yield Finding(
            code="disk_too_small",
            arms=[arm.label for arm in planned.arms],
            message=f"the sweep needs {size} {decimal(cost.bytes_left)}, and {decimal(free)} is free; "
            "raise train.save_steps, lower train.keep_optimizer, or choose another root",
        )


def document(checkup: Checkup) -> dict[str, Any]:
    """Return what `ablate check --json` prints."""
    arms = [arm for block in checkup.blocks.values() for arm in block.arms]
    return {
        "findings": [finding.model_dump() for finding in (*checkup.findings, *_tables_in_words(arms))],
        "arms": [_arm(arm) for arm in arms],
        "similarity": {
            arm.label: {
                o.label: round(c, 6) for o, c in zip(block.arms, row, strict=True) if not math.isnan(c)
            }
            for block in checkup.blocks.values()
            for arm, row in zip(block.arms, block.cosines.tolist(), strict=True)
        },
        "estimate": checkup.estimate and asdict(checkup.estimate),
        "memory": {arm.label: _memory(needs) for needs in checkup.planned.memory for arm in needs.arms},
    }


def _memory(needs: Needs) -> dict[str, Any]:
    memory = needs.memory
    return {
        "bytes": memory.bytes,
        "available": memory.available,
        "fits": memory.fits,
        "episode_tokens": needs.work.length,
        "phases": memory.phases,
        "rollout_rows": memory.rollout_rows,
        "advice": [asdict(advice) for advice in needs.advice],
    }


def _tables_in_words(arms: list[Sampled]) -> Iterator[Finding]:
    """Yield the terminal's columns as findings, for a program that reads only those."""
    last = {arm.label: arm.phases[-1] for arm in arms if arm.is_judged}
    if last:
        shares = ", ".join(f"{label} {percent(phase.no_signal)}" for label, phase in last.items())
        message = f"groups with equal rewards {AT_START}: {shares}"
        yield Finding(code="no_signal", severity="info", arms=list(last), message=message)
    for name in dict.fromkeys(name for phase in last.values() for name in phase.earnings):
        medians = {
            label: phase.earnings[name].reward for label, phase in last.items() if name in phase.earnings
        }
        earned = {label: reward for label, reward in medians.items() if reward is not None}
        if earned:
            rewards = ", ".join(f"{label} {number(reward)}" for label, reward in earned.items())
            message = f'where it fails, "{name}" earns: {rewards}'
            yield Finding(code="shortcut_earnings", severity="info", arms=list(earned), message=message)


def _arm(arm: Sampled) -> dict[str, Any]:
    return {
        "name": arm.label,
        "control": arm.member.config.reward.control,
        "groups": len(arm.phases[0].honest.rewards),
        "success": arm.sample.success,
        "solved": arm.phases[0].solved_rate,
        "truncated": arm.sample.truncated,
        "phases": [_phase(phase) for phase in arm.phases],
    }


def _phase(phase: Phase) -> dict[str, Any]:
    return {
        "steps": [phase.steps.start + 1, phase.steps.stop],
        "weights": counted_weights(phase.config, phase.honest.weights),
        "no_signal": phase.no_signal,
        "shares": phase.shares,
        "inverted": phase.inverted,
        "rewards": dict(zip(("solved", "failed"), phase.honest_rewards, strict=True)),
        "shortcuts": {name: asdict(earnings) for name, earnings in phase.earnings.items()},
    }
