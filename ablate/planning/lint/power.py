"""What a study could show at best: whether its arms can be compared, and how small a gap."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

from ablate.planning.lint.design import Member
from ablate.report.definitions import ONE_FUNCTION, scoring_differences
from ablate.report.metrics import averaged
from ablate.report.units import counted, listed
from ablate.spec.plan import Block, Finding, Plan

ENOUGH_SEEDS = 3
ALPHA, POWER = 0.05, 0.8  # as in the report, whose module would import SciPy
DISAGREEMENT = 0.1  # the share of questions that one of two arms is taken to solve without the other


def size_advice(plan: Plan, arms: Sequence[Member]) -> Iterator[Finding]:
    """The finished table says these things from its data, so they are not kept in the plan."""
    yield from _different_scoring(plan, arms)
    if plan.quick_test or not arms[0].frozen.trains:
        return
    if (seeds := len(plan.seeds)) < ENOUGH_SEEDS:
        effect = (
            "allows no interval and no verdict" if seeds == 1 else "give intervals too wide to decide much"
        )
        message = f"{counted(seeds, 'seed')} {effect}; give three, as in seed=42,43,44"
        yield Finding(code="few_seeds", arms=[arm.label for arm in arms], message=message)
    alike: dict[tuple[int, float], dict[str, list[str]]] = defaultdict(dict)
    for block in plan.blocks:
        members = {arm.variant.name: arm for arm in arms if arm.variant.block == block.label}
        if len(members) > 1:
            baseline = members[block.baseline]
            sizes = _questions(block, baseline.frozen.facts.eval_rows, baseline.config.eval.limit)
            gap = smallest_gap(sizes, tests=len(members) - 1)
            alike[sum(sizes), gap][block.label] = [arm.label for arm in members.values()]
    for (questions, gap), blocks in alike.items():
        where = f" in {listed(blocks)}" * (len(blocks) < len(plan.blocks))
        yield Finding(
            code="smallest_gap",
            severity="info",
            arms=[label for labels in blocks.values() for label in labels],
            message=f"with {counted(questions, 'question')}{where}, a gap in a rate must be about "
            f"{100 * gap:.{1 if gap < 0.02 else 0}f} pp to show, before seed noise; "
            "for a smaller one, evaluate on more questions",
        )


def _different_scoring(plan: Plan, arms: Sequence[Member]) -> Iterator[Finding]:
    for block in plan.blocks:
        members = {arm.variant.name: arm for arm in arms if arm.variant.block == block.label}
        baseline, metric = members[block.baseline].frozen.setup, block.columns[0]
        keys = {
            arm.label: scoring_differences(arm.frozen.setup, baseline, metric) for arm in members.values()
        }
        if unlike := [label for label, found in keys.items() if found]:
            settings = listed(dict.fromkeys(key for found in keys.values() for key in found))
            yield Finding(
                code="different_scoring",
                arms=unlike,
                message=f"{listed(unlike)} will get no verdict, since the metric {metric} differs from the "
                f"baseline's in {settings}; {ONE_FUNCTION}",
            )


def smallest_gap(sizes: Sequence[int], tests: int) -> float:
    """Between two rates on the same questions, averaged over benchmarks of these sizes, as one of `tests`.

    A question's difference has the variance d − gap², where d, the share in dispute, is at least the gap.
    """
    questions = len(sizes) ** 2 / sum(1 / size for size in sizes)
    z = NormalDist().inv_cdf(1 - ALPHA / tests / 2) + NormalDist().inv_cdf(POWER)
    least = z**2 / (questions + z**2)
    return max(least, math.sqrt(DISAGREEMENT * least))


def _questions(block: Block, rows: Mapping[str, int], limit: int | None) -> list[int]:
    named = [name for name in block.datasets if block.metric in (f"{name}_{m}" for m in block.directions)]
    return [min(rows[name], limit or rows[name]) for name in named or averaged(block)]
