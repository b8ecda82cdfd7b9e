"""Compares each arm with the baseline, the start policy and the controls, and the arms seed by seed."""

from itertools import combinations
from statistics import fmean

from ablate.report.advice import Adviser
from ablate.report.contrasts import Contrast, Test, at_once, in_stages, tested
from ablate.report.table import Advice, Comparison, Gain, RankFlip, Row, Table
from ablate.stats import effects, significance


def compare_with_baseline(table: Table, adviser: Adviser) -> dict[Row, Comparison]:
    """Test each arm against the baseline, allowing for the number of these tests."""
    baseline, rule = table.baseline, table.rule
    contrasts = {r: Contrast([r], [baseline]) for r in table.scored_rows if r is not baseline and baseline.n}
    # A fork has the seeds that it was given, and no part in the stages.
    tests = {
        row: in_stages(table, contrast, rule)
        for row, contrast in contrasts.items()
        if rule and not (row.is_fork or baseline.is_fork)
    }
    rest = [row for row in contrasts if row not in tests]
    tests |= zip(rest, at_once(table, [contrasts[row] for row in rest], others=len(tests)), strict=True)
    count = sum(test.ci is not None for test in tests.values())
    comparisons = {}
    for row, test in tests.items():
        advice = adviser.advice(table, row, test, count) if test.verdict == "inconclusive" else None
        comparisons[row] = _comparison(table, row, test, advice)
    return comparisons


def compare_with_start(table: Table, row: Row) -> Gain | None:
    """Estimate an arm's change from the start policy: each run's own, or the arm's where a run has none."""
    start = row.start.get(table.metric.name)
    if start is None:
        return None
    own = table.metric.each((results.run.seed, results.start) for results in row.counted)
    before = {seed: own.get(seed, start) for seed in row.steps}
    changes = [score - before[seed] for seed, score in table.score(row).values.items()]
    starts = [results.start for results in row.counted if results.start and results.run.seed in own]
    questions = table.questions.terms([row.checkpoints], [starts]) if starts else []
    estimate = effects.gain([0.0 if significance.same(c, 0) else c for c in changes], questions)
    sources = {"seeds": row.n > 1, "questions": bool(questions)}
    covers = [name for name, counted in sources.items() if counted and estimate.ci]
    return Gain(
        estimate.delta,
        effects.relative(estimate.delta, fmean(before.values())),
        estimate.ci,
        covers,
        estimate.p,
    )


def beat_start(table: Table, rows: list[Row]) -> list[Row] | None:
    """Return those rows that beat the start policy, after Holm's correction. None if none can be tested."""
    gains = {row: row.vs_start for row in rows if row.vs_start and row.vs_start.p is not None}
    corrected = significance.holm([gain.p for gain in gains.values()])
    verdicts = map(significance.verdict, (table.metric.sign * g.delta for g in gains.values()), corrected)
    return (
        [row for row, verdict in zip(gains, verdicts, strict=True) if verdict == "better"] if gains else None
    )


def beat_control(table: Table, rows: list[Row], control: Row) -> list[Row] | None:
    """Return those rows that beat a control. None if none can be tested."""
    tests = tested(table, [Contrast([row], [control]) for row in rows])
    verdicts = {row: test.verdict for row, test in zip(rows, tests, strict=True)}
    # Where the table has a row for the pair, the two must agree.
    if table.baseline in verdicts and control.vs_baseline and control.vs_baseline.verdict:
        verdicts[table.baseline] = "better" if control.vs_baseline.verdict == "worse" else "inconclusive"
    if control is table.baseline:
        verdicts = {row: row.vs_baseline.verdict for row in rows if row.vs_baseline}
    return [row for row in verdicts if verdicts[row] == "better"] if any(verdicts.values()) else None


def rank_flips(table: Table) -> list[RankFlip]:
    """Find pairs whose order depends on the seed, among the two best arms and each arm with the baseline."""
    ranked = sorted(table.scored_rows, key=lambda row: -table.metric.sign * table.score(row).mean)
    flips = []
    for first, second in combinations(ranked if table.metric.direction else [], 2):
        other = first if second is table.baseline else second if first is table.baseline else None
        if other and other.vs_baseline and other.vs_baseline.verdict == "equivalent":
            continue  # equal arms are expected to swap places
        if other or second is ranked[1]:
            won, lost = seeds_ahead(table, first, second), seeds_ahead(table, second, first)
            if won and lost and len(won) >= len(lost):
                flips.append(RankFlip(first.name, second.name, lost))
            elif won and lost:
                flips.append(RankFlip(second.name, first.name, won))
    return flips


def seeds_ahead(table: Table, row: Row, other: Row) -> list[int]:
    """Return the seeds at which `row` beats `other`, if the two can be compared."""
    if table.obstacle(row, other):
        return []
    return significance.seeds_won(table.score(row).values, table.score(other).values, table.metric.sign)


def _comparison(table: Table, row: Row, test: Test, advice: Advice | None) -> Comparison:
    ours, theirs = (table.scores_at(side, test.look) for side in (row, table.baseline))
    delta, sign = test.difference.delta, table.metric.sign
    is_comparable = not table.obstacle(row, table.baseline)
    return Comparison(
        delta=delta,
        relative=effects.relative(delta, fmean(theirs.values())) if is_comparable else None,
        ci=test.ci,
        p=test.p,
        p_holm=test.p_holm,
        verdict=test.verdict,
        no_verdict=test.no_verdict,
        seeds_won=len(significance.seeds_won(ours, theirs, sign)) if is_comparable else 0,
        seeds_lost=len(significance.seeds_won(theirs, ours, sign)) if is_comparable else 0,
        seeds_shared=len(ours.keys() & theirs.keys()),
        seeds_needed=advice.seeds if advice and not advice.questions else None,
        needs_questions=bool(advice and advice.questions),
        question_variance=test.difference.questions.variance,
        look=test.look,
        advice=advice,
    )
