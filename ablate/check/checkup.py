"""Runs `ablate check`: gathers the samples of a planned study, measures them, and lists the findings."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.filesize import decimal

from ablate.check.estimate import Estimate, Timed, estimate
from ablate.check.findings import sampled_findings
from ablate.check.gathering import Display, Gathered, gather
from ablate.check.measures import Sampled, phases_of
from ablate.check.needs import Need, need_of
from ablate.check.similarity import Similarity, near_duplicates, similarity
from ablate.planning.lint.design import Member
from ablate.planning.planner import Planned
from ablate.report.units import listed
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
    found = gather(planned.study, planned.launcher, list(needs.values()), display)
    sampled = defaultdict(list)
    for arm, need in needs.items():
        sample = found.sample(need)
        assert sample
        directions = blocks[arm.variant.block].directions
        sampled[arm.variant.block].append(Sampled(arm, sample, phases_of(arm.config, sample, directions)))
    alike = {label: similarity(arms) for label, arms in sampled.items()}
    cost = _estimate(planned, needs, found)
    findings = [
        *planned.findings,
        *sampled_findings([arm for arms in sampled.values() for arm in arms]),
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
        f"your own {listed(keys)} decides the rewards of {listed(arm.label for arm in unsampled)}, so only "
        "the configs are checked there; leave it out to check the task's components",
    )
    probes = [arm for arm in planned.arms if not arm.frozen.trains]
    yield from _info("not_sampled", probes, "a probe trains nothing, so only its configs are checked")
    yield from _info(
        "no_success_score",
        [arm for arm, sample in samples.items() if sample and not sample.success],
        "no score of a training episode says whether it is solved, so inversions and shortcuts go unjudged; "
        "set eval.metric to one that does",
    )
    yield from _info(
        "no_estimate",
        [arm for arm, need in needs.items() if need.pace and not found.pace(need)],
        f"a training step could not be timed: {found.untimed}; --no_estimate leaves that out",
    )
    yield from _info(
        "rough_estimate",
        [a for a in needs if cost and (a.config.train.trl.get("use_vllm") or a.config.eval.server.url)],
        "the estimate is for generating in this process, not by vLLM or a server; --quick_test times those",
    )
    free = shutil.disk_usage(planned.study.store.root).free
    if cost and cost.bytes_left > free:
        yield Finding(
            code="disk_too_small",
            arms=[arm.label for arm in planned.arms],
            message=f"the sweep needs about {decimal(cost.bytes_left)}, and {decimal(free)} is free; "
            "raise train.save_steps, lower train.keep_optimizer, or choose another root",
        )
