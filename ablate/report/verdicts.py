"""Compares each arm with the baseline, the arms seed by seed, and the values of each swept key."""

from itertools import combinations
from statistics import fmean

from ablate.report.metrics import Metric
from ablate.report.model import Comparison, Effect, Gain, RankFlip, Row, Table, Verdict, relative
from ablate.spec.plan import Arm
from ablate.stats import intervals
from ablate.stats.intervals import ALPHA, Estimate, Term


def compare_with_baseline(table: Table) -> dict[Row, Comparison]:
    baseline = table.baseline
    rows = [row for row in table.scored_rows if row is not baseline and baseline.n]
    contrasts = [contrast(table, [row], [baseline]) for row in rows]
    corrected = intervals.holm([estimate.p for estimate, _ in contrasts])
    tests = sum(p is not None for p in corrected)
    return {
        row: _comparison(table, row, estimate, p_holm, questions, tests)
        for row, (estimate, questions), p_holm in zip(rows, contrasts, corrected, strict=True)
    }


def compare_with_start(table: Table, row: Row) -> Gain | None:
    """Each run against its own start policy, or against its arm's where it has none."""
    metric, start = table.metric, row.start.get(table.metric.name)
    if start is None:
        return None
    own = {results.run.seed: metric.of(results.start) for results in row.counted}
    before = {seed: start if score is None else score for seed, score in own.items()}
    changes = [score - before[seed] for seed, score in table.score(row).values.items()]
    starts = [results.start for results in row.counted if results.start and own[results.run.seed] is not None]
    questions = table.questions.terms([list(row.counted.values())], [starts]) if starts else []
    estimate = intervals.gain([0.0 if intervals.same(c, 0) else c for c in changes], questions)
    sources = {"seeds": row.n > 1, "questions": bool(questions)}
    covers = [name for name, counted in sources.items() if counted and estimate.ci]
    return Gain(estimate.delta, relative(estimate.delta, fmean(before.values())), estimate.ci, covers)


def contrast(table: Table, plus: list[Row], minus: list[Row]) -> tuple[Estimate, list[Term]]:
    """The difference between two sets of arms, and its term q. It has no interval across an obstacle."""
    high, low = ([table.score(row).sample for row in side] for side in (plus, minus))
    if any(table.obstacle(row, other) for row, other in zip(plus, minus, strict=True)):
        return Estimate(intervals.contrast(high, low).delta), []
    questions = table.questions.terms(
        *([list(row.counted.values()) for row in side] for side in (plus, minus))
    )
    return intervals.contrast(high, low, questions), questions


def verdict(delta: float, p_holm: float | None, metric: Metric) -> Verdict | None:
    if p_holm is None or metric.direction is None:
        return None
    if p_holm >= ALPHA:
        return "inconclusive"
    return "better" if metric.sign * delta > 0 else "worse"


def seeds_ahead(table: Table, row: Row, other: Row) -> list[int]:
    """The seeds at which `row` beats `other`. A tie is no win."""
    if table.obstacle(row, other):
        return []
    ours, theirs = table.score(row).values, table.score(other).values
    shared = [seed for seed in ours if seed in theirs and not intervals.same(ours[seed], theirs[seed])]
    return [seed for seed in shared if table.metric.sign * (ours[seed] - theirs[seed]) > 0]


def rank_flips(table: Table) -> list[RankFlip]:
    """Pairs whose order depends on the seed: the two best arms, and each arm with the baseline."""
    ranked = sorted(table.scored_rows, key=lambda row: -table.metric.sign * table.score(row).mean)
    flips = []
    for first, second in combinations(ranked if table.metric.direction else [], 2):
        if table.baseline in (first, second) or second is ranked[1]:
            won, lost = seeds_ahead(table, first, second), seeds_ahead(table, second, first)
            if won and lost and len(won) >= len(lost):
                flips.append(RankFlip(first.name, second.name, lost))
            elif won and lost:
                flips.append(RankFlip(second.name, first.name, won))
    return flips


def _comparison(
    table: Table, row: Row, estimate: Estimate, p_holm: float | None, questions: list[Term], tests: int
) -> Comparison:
    ours, theirs = table.score(row), table.score(table.baseline)
    outcome = verdict(estimate.delta, p_holm, table.metric)
    undecided = outcome == "inconclusive"
    return Comparison(
        delta=estimate.delta,
        relative=None if table.obstacle(row, table.baseline) else relative(estimate.delta, theirs.mean),
        ci=estimate.ci,
        p=estimate.p,
        p_holm=p_holm,
        verdict=outcome,
        no_verdict=None if outcome else _why_no_verdict(table, row, estimate),
        seeds_won=len(seeds_ahead(table, row, table.baseline)),
        seeds_lost=len(seeds_ahead(table, table.baseline, row)),
        seeds_shared=len(ours.values.keys() & theirs.values.keys()),
        seeds_needed=intervals.seeds_needed(ours.sample, theirs.sample, questions, tests)
        if undecided
        else None,
        needs_questions=undecided and intervals.questions_too_few(estimate.delta, questions, tests),
        question_variance=intervals.combined(questions).variance,
    )


def _why_no_verdict(table: Table, row: Row, estimate: Estimate) -> str:
    if obstacle := table.obstacle(row, table.baseline):
        return obstacle.label
    if table.metric.on_training_data:
        return "not held out"
    if min(row.n, table.baseline.n) < 2:
        return "one seed"
    return "zero variance" if estimate.p is None else "no better direction"


def grid_keys(arms: list[Arm]) -> list[str]:
    """The keys that vary between the arms, if there are at least two and they tell the arms apart."""
    keys = dict.fromkeys(key for arm in arms for key in arm.swept)
    varying = [key for key in keys if len({arm.swept[key] for arm in arms if key in arm.swept}) > 1]
    points = [tuple(arm.swept[key] for key in varying) for arm in arms if arm.swept.keys() >= set(varying)]
    return varying if len(varying) > 1 and len(set(points)) == len(points) else []


def grid_rows(table: Table) -> list[Row]:
    """The arms on the grid. A fork lies beside it."""
    return [row for row in table.rows if row.arm.swept.keys() >= set(table.keys)]


def main_effects(table: Table) -> list[Effect]:
    """Each value against the baseline's, over those settings of the other keys at which both have a score."""
    rows = [row for row in grid_rows(table) if row.n]
    if not table.keys or not rows:
        return []
    contrasts = []
    for key in table.keys:
        levels: dict[str, dict[tuple[str, ...], Row]] = {}
        for row in rows:
            others = tuple(row.arm.swept[other] for other in table.keys if other != key)
            levels.setdefault(row.arm.swept[key], {})[others] = row
        reference = (table.baseline if table.baseline in rows else rows[0]).arm.swept[key]
        for value, level in levels.items():
            shared = [others for others in level if others in levels[reference]]
            if value != reference and shared:
                plus, minus = ([side[others] for others in shared] for side in (level, levels[reference]))
                if not any(map(table.obstacle, plus, minus)):
                    mean = fmean(table.score(row).mean for row in plus)
                    contrasts.append((key, value, reference, mean, contrast(table, plus, minus)[0]))
    corrected = intervals.holm([estimate.p for *_, estimate in contrasts])
    return [
        Effect(
            key, value, reference, mean, e.delta, e.ci, e.p, p_holm, verdict(e.delta, p_holm, table.metric)
        )
        for (key, value, reference, mean, e), p_holm in zip(contrasts, corrected, strict=True)
    ]
