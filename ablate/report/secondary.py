"""What a win cost: every other metric against the baseline, on the checkpoints of the verdict."""

from collections.abc import Iterator
from functools import cache

from ablate.report.changes import Change, Secondary
from ablate.report.results import evaluations_of
from ablate.report.speed import speeds
from ablate.report.table import Row, Table
from ablate.report.trace_counts import TraceCounts
from ablate.report.units import Units, listed, percent
from ablate.scores.checkpoints import Checkpoint
from ablate.scores.counts import COUNTS
from ablate.scores.metrics import Metric, block_metrics
from ablate.scores.questions import Questions
from ablate.scores.vocabulary import is_cost
from ablate.stats.effects import Term
from ablate.stats.significance import ALPHA, holm

MOST_COSTS = 3  # in one sentence
_WINS = {"better": "better than", "equivalent": "equivalent to"}


def secondary_results(table: Table) -> Secondary:
    """Compare each arm with the baseline on every metric but the main one, and on the speed of learning."""
    block = table.block.model_copy(update={"directions": table.block.directions | _lacking_counts(table)})
    found = block_metrics(block, evaluations_of(table.runs), held_back=table.view.select_on).values()
    metrics = [m for m in found if (m.base, m.datasets) != (table.metric.base, table.metric.datasets)]
    counted = TraceCounts(table.questions.sheets)
    changes = {}
    for row in table.rows:
        if row.vs_baseline:
            ours, theirs = (counted.checkpoints(side.values()) for side in table.compared(row))
            changes[row.name] = dict(_changes(table, row, metrics, ours, theirs))
    scored = [metric for metric in metrics if any(metric.name in own for own in changes.values())]
    return Secondary(scored, changes, speeds(table))


def leading_metrics(table: Table) -> list[Metric]:
    """Return the verdict's benchmarks' other metrics, costs first, the main one on each other, lm-eval's."""
    distinct, main = distinct_metrics(table), table.task_metric
    metrics = [metric for metric in distinct if not metric.by_harness]
    others = sorted((m for m in metrics if m.datasets == main.datasets), key=lambda m: not is_cost(m.base))
    elsewhere = [metric for metric in metrics if metric.base == main.base and metric not in others]
    return others + elsewhere + [metric for metric in distinct if metric.by_harness]


def distinct_metrics(table: Table) -> list[Metric]:
    """Return the secondary metrics that vary between runs or arms, without averages over one benchmark."""
    found: dict[tuple[str, tuple[str, ...]], Metric] = {}
    for metric in table.secondary.metrics:
        changes = changes_in(table, metric).values()
        if any(change.delta != 0 or change.ci for change in changes):
            found.setdefault((metric.base, metric.datasets), metric)
    return list(found.values())


def changes_in(table: Table, metric: Metric) -> dict[str, Change]:
    """Return the change of each arm that has this metric."""
    return {arm: own[metric.name] for arm, own in table.secondary.changes.items() if metric.name in own}


def secondary_units(table: Table, metric: Metric) -> Units:
    if any(metric.name in row.scores for row in table.rows):
        return table.units_of(metric)
    means = [mean for c in changes_in(table, metric).values() for mean in (c.mean, c.baseline_mean)]
    return Units.fitting(means, may_be_rate=False)


def cost_findings(table: Table) -> Iterator[str]:
    """Say what an arm that is `better` or `equivalent` has clearly paid for it, and if a curve is lacking."""
    for row in table.rows:
        relation = _WINS.get(row.vs_baseline.verdict or "") if row.vs_baseline else None
        costs = _clear_costs(table, row) if relation else []
        if costs:
            claim = f"{row.name} is {relation} {table.baseline.name}"
            yield f"{claim}, but is worse on secondary metrics: {listed(costs, most=MOST_COSTS)}."
    if table.view.threshold is not None and not table.secondary.speeds:
        yield "--threshold needs scores between the start and the end of training; eval.every=N gives them."


def _clear_costs(table: Table, row: Row) -> list[str]:
    """Return the arm's losses, in words. Each holds up under Holm's correction over all that could be one."""
    own, speed = table.secondary.changes[row.name], table.secondary.speeds.get(row.name)
    candidates = [
        (metric.name, _wanted_sign(row, metric), secondary_units(table, metric), own[metric.name])
        for metric in leading_metrics(table)
        if metric.name in own and _wanted_sign(row, metric)
    ]
    if speed and speed.area_change:
        candidates.append(("area under the curve", table.metric.sign, table.units, speed.area_change))
    costs = []
    for (name, sign, units, change), p in zip(candidates, holm([c.p for *_, c in candidates]), strict=True):
        if change.delta and p is not None and p < ALPHA and sign * change.delta < 0:
            share = "" if units.rate or change.relative is None else f"{percent(change.relative)}, "
            costs.append(f"{name} {units.worded(change.delta)} ({share}95% CI {units.interval(change.ci)})")
    return costs


def _wanted_sign(row: Row, metric: Metric) -> int:
    """Return 1 if more of a metric is wanted, -1 if less is, and 0 if that is not known."""
    if metric.direction:
        return metric.sign
    # A reward component that is called `length` may well rise as answers get shorter.
    is_reward = any(metric.base in setup.config.get("reward", {}).get("weights", {}) for setup in row.setups)
    return -1 if is_cost(metric.base) and not is_reward else 0


def _changes(
    table: Table, row: Row, metrics: list[Metric], ours: list[Checkpoint], theirs: list[Checkpoint]
) -> Iterator[tuple[str, Change]]:
    @cache
    def noise(base: str, dataset: str, plus: tuple[int, ...], minus: tuple[int, ...]) -> list[Term]:
        """Return one benchmark's term q, between the checkpoints at these places. Averages reuse it."""
        questions = Questions(Metric(base, base, (dataset,), None), table.questions.sheets)
        return questions.terms([[ours[place] for place in plus]], [[theirs[place] for place in minus]])

    for metric in metrics:
        high, low = metric.each(enumerate(ours)), metric.each(enumerate(theirs))
        if not (high and low):
            continue
        samples = list(high.values()), list(low.values())
        obstacle = table.obstacle(row, table.baseline, metric)
        if obstacle:
            yield metric.name, Change.refused(*samples, obstacle.code.replace("_", " "))
            continue
        parts = [noise(metric.base, dataset, tuple(high), tuple(low)) for dataset in metric.datasets]
        terms = [Term(t.variance / len(parts) ** 2, t.degrees) for part in parts for t in part]
        yield metric.name, Change.between(*samples, terms if all(parts) else [])


def _lacking_counts(table: Table) -> dict[str, None]:
    return {name: None for name in COUNTS if name not in table.block.directions}
