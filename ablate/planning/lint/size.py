"""What a study's numbers of seeds and of questions allow it to show at best."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist

from ablate.planning.lint.design import Member
from ablate.report.units import counted, listed
from ablate.scores.metrics import averaged
from ablate.scores.vocabulary import direction_of
from ablate.spec.plan import Block, Finding, Plan
from ablate.stats.significance import ALPHA, POWER

ENOUGH_SEEDS = 3
MOST_QUESTIONS = 10**9
DISAGREEMENT = 0.1  # the share of questions that one of two arms is taken to solve without the other


def size_findings(arms: Sequence[Member], plan: Plan) -> Iterator[Finding]:
    """Yield advice on a study's size. The finished table gives it from its data, so the plan keeps none."""
    if plan.quick_test or not arms[0].frozen.trains:
        return
    seeds = len(plan.seeds)
    if seeds < ENOUGH_SEEDS:
        cost = (
            "allows no interval and no verdict"
            if seeds == 1
            else "give intervals that are too wide for most verdicts"
        )
        message = f"{counted(seeds, 'seed')} {cost}; give three, as in seed=42,43,44"
        yield Finding(code="few_seeds", arms=[arm.label for arm in arms], message=message)
    alike: dict[tuple[tuple[int, ...], int], dict[str, list[str]]] = defaultdict(dict)
    for block in plan.blocks:
        members = {arm.variant.name: arm for arm in arms if arm.variant.block == block.label}
        tests = len({arm.variant.row_name for arm in members.values()}) - 1
        if tests:
            sizes = tuple(_questions(block, members[block.baseline]))
            alike[sizes, tests][block.label] = [arm.label for arm in members.values()]
    for (sizes, tests), blocks in alike.items():
        gap, labels = smallest_gap(sizes, tests), [label for own in blocks.values() for label in own]
        where = f" in {listed(blocks)}" if len(blocks) < len(plan.blocks) else ""
        limit = (
            f"with {counted(sum(sizes), 'question')}{where}, a gap in a rate must be about "
            f"{100 * gap:.{1 if gap < 0.02 else 0}f} pp to be detected, even without seed noise"
        )
        # Only the name tells that a metric is a share of right answers, as `accuracy` is.
        if plan.margin and plan.margin < gap and direction_of(plan.blocks[0].columns[0]) == "higher":
            cause = f"{limit}, so more seeds may not decide a margin of {100 * plan.margin:g} pp"
            fix = f"by this rule of thumb, that takes {_enough(sizes, tests, plan.margin):,} questions"
            yield Finding(code="few_questions", arms=labels, message=f"{cause}; {fix}")
        else:
            message = f"{limit}; to detect a smaller gap, evaluate on more questions"
            yield Finding(code="smallest_gap", severity="info", arms=labels, message=message)


def _enough(sizes: Sequence[int], tests: int, gap: float) -> int:
    """Return how many questions show `gap`, if each benchmark is doubled until they do."""
    while smallest_gap(sizes, tests) > gap and sum(sizes) < MOST_QUESTIONS:
        sizes = [2 * size for size in sizes]
    return sum(sizes)


def smallest_gap(sizes: Sequence[int], tests: int) -> float:
    """Return the smallest gap between two rates that benchmarks of these sizes show, as one of `tests`.

    Both arms get the same questions. A question's difference has the variance d − gap², where d, the share
    in dispute, is at least the gap.
    """
    questions = len(sizes) ** 2 / sum(1 / size for size in sizes)
    z = NormalDist().inv_cdf(1 - ALPHA / tests / 2) + NormalDist().inv_cdf(POWER)
    least = z**2 / (questions + z**2)
    return max(least, math.sqrt(DISAGREEMENT * least))


def _questions(block: Block, baseline: Member) -> list[int]:
    """Return the size of each benchmark that the verdict rests on."""
    rows, limit = baseline.frozen.facts.eval_rows, baseline.config.eval.limit
    chosen = [name for name in block.datasets if block.metric in (f"{name}_{m}" for m in block.directions)]
    return [min(rows[name], limit or rows[name]) for name in chosen or averaged(block)]
