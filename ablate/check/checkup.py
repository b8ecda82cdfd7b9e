"""From a planned study to all that `ablate check` has to say about it."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.filesize import decimal

from ablate.check.arms import Sampled
from ablate.check.estimate import Estimate, Timed, estimate
from ablate.check.findings import sampled_findings
from ablate.check.gathering import Display, Gathered, gather
from ablate.check.measures import phases_of
from ablate.check.needs import Need, need_of
from ablate.check.similarity import Similarity, near_duplicates, similarity
from ablate.planning.lint.design import Member
from ablate.planning.planner import Planned
from ablate.report.units import listed
from ablate.spec.plan import Block, Finding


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
    blocks = {block.label: block for block in planned.study.plan.blocks}
    needs = {
        arm: need_of(arm.frozen, _episode_metric(blocks[arm.variant.block]), groups, timed)
        for arm in planned.arms
        if arm.frozen.trains and not arm.config.train.command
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


def _episode_metric(block: Block) -> str:
    return block.columns[0].partition("_pass@")[0]


def _estimate(planned: Planned, needs: dict[Member, Need], found: Gathered) -> Estimate | None:
    timed = {
        (arm.variant.block, arm.variant.name): Timed(arm, pace, sample.scoring_seconds)
        for arm, need in needs.items()
        if (pace := found.pace(need)) and (sample := found.sample(need))
    }
    return estimate(planned.study, planned.launcher, timed) if len(timed) == len(planned.arms) else None


def _limits(
    planned: Planned, needs: dict[Member, Need], found: Gathered, cost: Estimate | None
) -> Iterator[Finding]:
    """What the check could not see, and a disk that is too small."""

    def info(code: str, arms: list[Member], message: str) -> Iterator[Finding]:
        if labels := [arm.label for arm in arms]:
            yield Finding(
                code=code, severity="info", arms=labels, message=message.replace("{arms}", listed(labels))
            )

    yield from info(
        "not_sampled",
        [arm for arm in planned.arms if arm.frozen.trains and arm not in needs],
        "your own train.command decides the rewards of {arms}, so only the configs are checked there; "
        "leave it out to check the task's components",
    )
    yield from info(
        "not_sampled",
        [arm for arm in planned.arms if not arm.frozen.trains],
        "a probe trains nothing, so only its configs are checked",
    )
    yield from info(
        "no_success_score",
        [arm for arm, need in needs.items() if (sample := found.sample(need)) and not sample.success],
        "no score of a training episode says whether it is solved, so inversions and shortcuts go unjudged; "
        "set eval.metric to one that does",
    )
    yield from info(
        "no_estimate",
        [arm for arm, need in needs.items() if need.pace and not found.pace(need)],
        f"a training step could not be timed: {found.untimed}; --no_estimate leaves that out",
    )
    yield from info(
        "rough_estimate",
        [
            arm
            for arm in needs
            if cost and (arm.config.train.trl.get("use_vllm") or arm.config.eval.server.url)
        ],
        "the estimate is for generating in this process, not by vLLM or a server; --quick_test times those",
    )
    if cost and cost.bytes_left > (free := shutil.disk_usage(planned.study.store.root).free):
        yield Finding(
            code="disk_too_small",
            arms=[arm.label for arm in planned.arms],
            message=f"the sweep needs about {decimal(cost.bytes_left)}, and {decimal(free)} is free; "
            "raise train.save_steps, lower train.keep_optimizer, or choose another root",
        )
