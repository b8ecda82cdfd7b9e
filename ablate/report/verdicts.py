"""Each arm against the baseline, and the arms against each other seed by seed."""

from itertools import combinations
from statistics import fmean

from ablate.report import statistics
from ablate.report.metrics import Metric
from ablate.report.model import Comparison, Gain, RankFlip, Row, Table, Verdict, relative
from ablate.report.statistics import ALPHA, Estimate, Term


def compare_with_baseline(table: Table) -> dict[Row, Comparison]:
    baseline = table.baseline
    rows = [row for row in table.scored_rows if row is not baseline and baseline.n]
    contrasts = [contrast(table, [row], [baseline]) for row in rows]
    corrected = statistics.holm([estimate.p for estimate, _ in contrasts])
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
    estimate = statistics.gain([0.0 if statistics.same(c, 0) else c for c in changes], questions)
    sources = {"seeds": row.n > 1, "questions": bool(questions)}
    covers = [name for name, counted in sources.items() if counted and estimate.ci]
    return Gain(estimate.delta, relative(estimate.delta, fmean(before.values())), estimate.ci, covers)


def contrast(table: Table, plus: list[Row], minus: list[Row]) -> tuple[Estimate, list[Term]]:
    """The difference between two sets of arms, and its term q. It has no interval across an obstacle."""
    high, low = ([table.score(row).sample for row in side] for side in (plus, minus))
    if any(table.obstacle(row, other) for row, other in zip(plus, minus, strict=True)):
        return Estimate(statistics.contrast(high, low).delta), []
    questions = table.questions.terms(
        *([list(row.counted.values()) for row in side] for side in (plus, minus))
    )
    return statistics.contrast(high, low, questions), questions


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
    shared = [seed for seed in ours if seed in theirs and not statistics.same(ours[seed], theirs[seed])]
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
        seeds_needed=statistics.seeds_needed(ours.sample, theirs.sample, questions, tests)
        if undecided
        else None,
        needs_questions=undecided and statistics.questions_too_few(estimate.delta, questions, tests),
        question_variance=statistics.combined(questions).variance,
    )


def _why_no_verdict(table: Table, row: Row, estimate: Estimate) -> str:
    if obstacle := table.obstacle(row, table.baseline):
        return obstacle.label
    if table.metric.on_training_data:
        return "not held out"
    if min(row.n, table.baseline.n) < 2:
        return "one seed"
    return "zero variance" if estimate.p is None else "no better direction"
