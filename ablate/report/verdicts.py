"""Compares each arm with the baseline, the arms seed by seed, and the values of each swept key."""

from itertools import combinations
from statistics import fmean

from ablate.report.table import Comparison, Effect, Gain, RankFlip, Row, Table
from ablate.scores.metrics import Metric
from ablate.spec.plan import Arm
from ablate.stats import effects, significance
from ablate.stats.effects import Estimate, Term


def compare_with_baseline(table: Table) -> dict[Row, Comparison]:
    """Test each arm against the baseline, with Holm's correction over all of these tests."""
    baseline = table.baseline
    rows = [row for row in table.scored_rows if row is not baseline and baseline.n]
    contrasts = [_contrast(table, [row], [baseline]) for row in rows]
    corrected = significance.holm([estimate.p for estimate, _ in contrasts])
    tests = sum(p is not None for p in corrected)
    return {
        row: _comparison(table, row, estimate, p_holm, questions, tests)
        for row, (estimate, questions), p_holm in zip(rows, contrasts, corrected, strict=True)
    }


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
    return Gain(estimate.delta, effects.relative(estimate.delta, fmean(before.values())), estimate.ci, covers)


def main_effects(table: Table) -> list[Effect]:
    """Test each value of a swept key against the baseline's value.

    The effect is averaged over those settings of the other keys at which both values have a score.
    """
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
                    contrasts.append((key, value, reference, mean, _contrast(table, plus, minus)[0]))
    corrected = significance.holm([estimate.p for *_, estimate in contrasts])
    return [
        Effect(key, value, reference, mean, e.delta, e.ci, e.p, p, _verdict(table.metric, e.delta, p))
        for (key, value, reference, mean, e), p in zip(contrasts, corrected, strict=True)
    ]


def rank_flips(table: Table) -> list[RankFlip]:
    """Find pairs whose order depends on the seed, among the two best arms and each arm with the baseline."""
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


def seeds_ahead(table: Table, row: Row, other: Row) -> list[int]:
    """Return the seeds at which `row` beats `other`, if the two can be compared."""
    if table.obstacle(row, other):
        return []
    return significance.seeds_won(table.score(row).values, table.score(other).values, table.metric.sign)


def grid_keys(arms: list[Arm]) -> list[str]:
    """Return the keys that vary between the arms, if there are at least two and they tell the arms apart."""
    keys = dict.fromkeys(key for arm in arms for key in arm.swept)
    varying = [key for key in keys if len({arm.swept[key] for arm in arms if key in arm.swept}) > 1]
    points = [tuple(arm.swept[key] for key in varying) for arm in arms if arm.swept.keys() >= set(varying)]
    return varying if len(varying) > 1 and len(set(points)) == len(points) else []


def grid_rows(table: Table) -> list[Row]:
    """Return the arms on the grid of swept keys. A fork is not on it."""
    return [row for row in table.rows if row.arm.swept.keys() >= set(table.keys)]


def _contrast(table: Table, plus: list[Row], minus: list[Row]) -> tuple[Estimate, list[Term]]:
    """Return the difference between two sets of arms, and its term q. An obstacle leaves it no interval."""
    high, low = ([table.score(row).sample for row in side] for side in (plus, minus))
    if any(map(table.obstacle, plus, minus)):
        return Estimate(effects.contrast(high, low).delta), []
    questions = table.questions.terms([row.checkpoints for row in plus], [row.checkpoints for row in minus])
    return effects.contrast(high, low, questions), questions


def _comparison(
    table: Table, row: Row, estimate: Estimate, p_holm: float | None, questions: list[Term], tests: int
) -> Comparison:
    ours, theirs = table.score(row), table.score(table.baseline)
    outcome = _verdict(table.metric, estimate.delta, p_holm)
    undecided = outcome == "inconclusive"
    obstacle = table.obstacle(row, table.baseline)
    return Comparison(
        delta=estimate.delta,
        relative=None if obstacle else effects.relative(estimate.delta, theirs.mean),
        ci=estimate.ci,
        p=estimate.p,
        p_holm=p_holm,
        verdict=outcome,
        no_verdict=None if outcome else _why_no_verdict(table, row, estimate),
        seeds_won=len(seeds_ahead(table, row, table.baseline)),
        seeds_lost=len(seeds_ahead(table, table.baseline, row)),
        seeds_shared=len(ours.values.keys() & theirs.values.keys()),
        seeds_needed=effects.seeds_needed(ours.sample, theirs.sample, questions, tests)
        if undecided
        else None,
        needs_questions=undecided and effects.questions_too_few(estimate.delta, questions, tests),
        question_variance=effects.combined(questions).variance,
    )


def _verdict(metric: Metric, delta: float, p_holm: float | None) -> significance.Verdict | None:
    return significance.verdict(metric.sign * delta, p_holm) if metric.direction else None


def _why_no_verdict(table: Table, row: Row, estimate: Estimate) -> str:
    obstacle = table.obstacle(row, table.baseline)
    if obstacle:
        return obstacle.code.replace("_", " ")
    if table.metric.on_training_data:
        return "not held out"
    if min(row.n, table.baseline.n) < 2:
        return "one seed"
    return "zero variance" if estimate.p is None else "no better direction"
