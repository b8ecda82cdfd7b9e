"""How a table was decided: the stopping rule, the tuning, the interactions, and what would decide more."""

from collections.abc import Iterator

from ablate.report.render.grid import Entry, Grid
from ablate.report.table import Table
from ablate.report.tuning import spelled
from ablate.report.units import ABSENT, listed, p_value
from ablate.scores.metrics import choosing_metric
from ablate.stats.power import MOST_SEEDS


def stopping_rule(table: Table) -> str:
    """Return the sentences that a caption needs on the margin and the stages."""
    text = f" The margin is {table.units.given(table.margin)}." if table.margin else ""
    if table.rule:
        text += (
            f" Seeds were added in stages, up to {len(table.rule.seeds)}. Δ uses the seeds of the arm's "
            "last look, and the intervals allow for all looks and arms."
        )
        if any(row.is_fork for row in table.rows):
            text += " A fork is tested once, and has a plain interval."
    return text


def advice_grid(table: Table) -> Iterator[Grid]:
    rows = []
    for row in table.rows:
        advice = row.vs_baseline and row.vs_baseline.advice
        if advice:
            seeds = str(advice.seeds) if advice.seeds else f"over {MOST_SEEDS:,}"
            questions = f"{advice.questions:,}" if advice.questions else "as now" if advice.seeds else ABSENT
            hours = f"{max(advice.hours, 0.01):,.{2 if advice.hours < 1 else 1}f}" if advice.hours else ABSENT
            gap = f"{advice.gap * table.units.factor:g}" if table.margin else table.units.size(advice.gap)
            texts = [row.name, gap, seeds, questions, hours]
            rows.append(list(map(Entry, texts)))
    if rows:
        title = (
            "What is needed to detect "
            f"{'a gap as large as the margin' if table.margin else 'the observed gap'}, with 80% power"
        )
        header = ["arm", f"gap{table.units.label}", "seeds", "questions", "more hours"]
        yield Grid(title, header, rows, "lrrrr").without_empty_columns([ABSENT])


def tuning_grid(table: Table) -> Iterator[Grid]:
    tunings = {row.name: row.tuning for row in table.rows if row.tuning}
    if not tunings:
        return
    columns = list(dict.fromkeys(values for tuning in tunings.values() for values in tuning.scores))
    rows = []
    for name, tuning in tunings.items():
        entries = [Entry(name)]
        for values in columns:
            score, is_chosen = tuning.scores.get(values), values == spelled(tuning.chosen)
            text = ABSENT if score is None else table.units.score(score)
            entries.append(Entry(text, "chosen", "best") if is_chosen else Entry(text))
        rows.append(entries)
    metric = choosing_metric(table.block)
    keys = {values.rpartition("=")[0] for values in columns}
    what = keys.pop() if len(keys) == 1 else ""
    where = f"{metric.base} on {listed(metric.datasets)}, at seeds {listed(table.tuning_seeds)}"
    title = f"Tuning {what}".strip() + f": {where}, which are not used for any verdict"
    header = ["arm", *(values.removeprefix(f"{what}=") for values in columns)]
    yield Grid(title, header, rows, "l" + "r" * len(columns))


def interaction_grid(table: Table) -> Iterator[Grid]:
    units = table.units
    rows = [
        [
            *map(Entry, [" with ".join(found.settings), units.delta(found.delta)]),
            *map(Entry, [units.interval(found.ci), p_value(found.p_holm)]),
            Entry(
                found.verdict or "none",
                style="" if found.verdict in ("interact", "additive") else found.verdict or "muted",
            ),
        ]
        for found in table.interactions
    ]
    if rows:
        title = "Interactions: the effect of both settings, minus the sum of their separate effects"
        header = ["settings", f"Δ{units.label}", "95% CI", "p (Holm)", "verdict"]
        yield Grid(title, header, rows, "lrrrl").without_empty_columns([ABSENT])
