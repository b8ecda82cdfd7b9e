"""The grids of the secondary results: other metrics against the baseline, and the speed of learning."""

from collections.abc import Iterator

from ablate.report.changes import Change, Speed
from ablate.report.render.grid import Entry, Grid
from ablate.report.secondary import changes_in, distinct_metrics, leading_metrics, secondary_units
from ablate.report.speed import DEFAULT_SHARE
from ablate.report.table import Row, Table
from ablate.report.units import ABSENT, Units
from ablate.scores.metrics import Metric

SECONDARY = "Secondary (no verdict, not corrected)"
_STEPS = Units(rate=False, decimals=0)


def secondary_grids(table: Table, every_benchmark: bool) -> list[Grid]:
    """Return the secondary grids. `every_benchmark` breaks down the other metrics too."""
    leading = leading_metrics(table)
    grids = [*_change_grid(table, "", leading), *_speed_grid(table)]
    if every_benchmark:
        rest = [metric for metric in distinct_metrics(table) if metric not in leading]
        grids += _change_grid(table, ", by benchmark", rest)
    return grids


def _change_grid(table: Table, scope: str, metrics: list[Metric]) -> Iterator[Grid]:
    if not metrics:
        return
    arms = [row for row in table.rows if table.secondary.changes.get(row.name)]
    lines = []
    for metric in metrics:
        changes, units = changes_in(table, metric), secondary_units(table, metric)
        fullest = max(changes.values(), key=lambda change: change.baseline_n)
        name, mean = (
            Entry(metric.name + (" (Δ in pp)" if units.rate else "")),
            Entry(units.score(fullest.baseline_mean)),
        )
        entries = (
            _change(changes.get(row.name), units, len(table.compared(row)[0]), metric.by_harness)
            for row in arms
        )
        lines.append([name, mean, *entries])
    title = f"{SECONDARY}: Δ against {table.baseline.name} (95% CI){scope}"
    yield Grid(title, ["metric", "baseline", *(row.name for row in arms)], lines, "lr" + "r" * len(arms))


def _change(change: Change | None, units: Units, seeds: int, may_be_unpaired: bool = False) -> Entry:
    """Return a Δ with its interval. It is muted unless that leaves out 0."""
    if change is None or change.delta is None:
        return Entry(ABSENT, (change and change.no_delta) or "", "muted")
    notes = [" to ".join(map(units.delta, change.ci or ())), f"n={change.n}" if change.n != seeds else ""]
    if may_be_unpaired and change.covers == ["seeds"]:
        notes.append("seeds only")
    stands_out = change.ci and change.ci[0] * change.ci[1] > 0
    return Entry(units.delta(change.delta), ", ".join(filter(None, notes)), "" if stands_out else "muted")


def _speed_grid(table: Table) -> Iterator[Grid]:
    speeds, units, threshold = table.secondary.speeds, table.units, table.secondary.threshold
    if not speeds:
        return
    steps = speeds[table.baseline.name].steps
    lines = [_speed_line(table, row, speeds.get(row.name), steps) for row in table.scored_rows]
    reach = "" if threshold is None else f"reach {threshold:g}"
    header = ["arm", "area", f"Δ{units.label}", reach, "steps", "Δ steps"]
    title = f"{SECONDARY}: speed of learning in steps {steps[0]}–{steps[-1]} (95% CI over seeds)"
    if threshold is not None and table.view.threshold is None:
        title += f". The threshold is {DEFAULT_SHARE:.0%} of the baseline's gain"
    yield Grid(title, header, lines, "lrrrrr").without_empty_columns(["", ABSENT])


def _speed_line(table: Table, row: Row, speed: Speed | None, usual_steps: list[int]) -> list[Entry]:
    if speed is None:
        return [Entry(row.name), *[Entry(ABSENT)] * 5]

    def change(found: Change | None, units: Units) -> Entry:
        return _change(found, units, found.n) if found else Entry("")

    steps = speed.steps
    window = "" if steps == usual_steps else f"{len(steps)} points, {steps[0]}–{steps[-1]}"
    area = [Entry(table.units.score(speed.area), window), change(speed.area_change, table.units)]
    if speed.steps_to_reach is None:
        return [Entry(row.name), *area, *[Entry("")] * 3]
    runs, lost = len(speed.reached_at), sum(results.state in ("failed", "diverged") for results in row.runs)
    reach = Entry(f"{speed.reached} of {runs}", f"{lost} more lost" if lost else "")
    taken = Entry(_STEPS.score(speed.steps_to_reach), "at least" if speed.reached < runs else "")
    gap = change(speed.steps_change, _STEPS) if speed.reached else Entry(ABSENT)
    return [Entry(row.name), *area, reach, taken, gap]
