"""Each arm against the baseline, and the arms against each other seed by seed."""

from itertools import combinations

from ablate.report import statistics
from ablate.report.metrics import Metric
from ablate.report.model import Comparison, RankFlip, Row, Table, Verdict, relative
from ablate.report.statistics import ALPHA, Estimate, Term


def compare_with_baseline(table: Table) -> dict[Row, Comparison]:
    baseline = table.baseline
    rows = [row for row in table.scored_rows if row is not baseline and baseline.n]
    terms = [question_terms(table, [row], [baseline]) for row in rows]
    estimates = [
        statistics.difference(table.score(row).sample, table.score(baseline).sample, questions)
        for row, questions in zip(rows, terms, strict=True)
    ]
    corrected = statistics.holm([estimate.p for estimate in estimates])
    tests = sum(p is not None for p in corrected)
    return {
        row: _comparison(table, row, estimate, p_holm, questions, tests)
        for row, estimate, p_holm, questions in zip(rows, estimates, corrected, terms, strict=True)
    }


def question_terms(table: Table, plus: list[Row], minus: list[Row]) -> list[Term]:
    return table.questions.terms(*([list(row.counted.values()) for row in side] for side in (plus, minus)))


def verdict(delta: float, p_holm: float | None, metric: Metric) -> Verdict | None:
    if p_holm is None or metric.direction is None:
        return None
    if p_holm >= ALPHA:
        return "inconclusive"
    return "better" if metric.sign * delta > 0 else "worse"


def seeds_ahead(table: Table, row: Row, other: Row) -> list[int]:
    """The seeds at which `row` beats `other`. A tie is no win."""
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
        relative=relative(estimate.delta, theirs.mean),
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
    if min(row.n, table.baseline.n) < 2:
        return "one seed"
    return "zero variance" if estimate.p is None else "no better direction"
