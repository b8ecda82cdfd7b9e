"""The grids that compare the arms, shared by the terminal, Markdown, LaTeX and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ablate.report.factors import grid_rows
from ablate.report.findings import remedy
from ablate.report.names import Names
from ablate.report.render.decision import advice_grid, interaction_grid, stopping_rule, tuning_grid
from ablate.report.render.grid import Entry, Grid
from ablate.report.render.secondary import secondary_grids
from ablate.report.table import START_POLICY, Gain, Row, Scores, Table
from ablate.report.tuning import spelled
from ablate.report.units import ABSENT, Units, counted, listed, p_value, percent
from ablate.scores.metrics import Metric, averaged
from ablate.stats.significance import same

BLANK = Entry("")
OWN_NAMES = Names()


def caption(
    table: Table,
    names: Names = OWN_NAMES,
    metrics: Sequence[Metric] = (),
    seeds: int | None = None,
    with_delta: bool = True,
) -> str:
    """Say what the numbers are, fully enough to stand under the table in a paper.

    By default it is about the main metric, and leaves the number of seeds to the column n.
    """
    metric, view = table.metric, table.view
    if not metric.datasets:
        return "Training logs only."
    what = _with_directions(metrics or [metric], names)
    spread = "one seed" if seeds == 1 else f"mean ± SD over {seeds or 'n'} seeds"
    text = f"{what} {table.checkpoint_in_words}".strip() + f": {spread}."
    kept = averaged(table.block, view.select_on)
    if len(table.block.datasets) > 1 and len(kept) < len(table.block.datasets):
        left_out = (names.benchmark(name) for name in table.block.datasets if name not in kept)
        text += f" Averages leave out {listed(left_out)}."
    if any(e.cell.limit for row in table.rows for c in row.checkpoints for e in metric.evaluations(c)):
        text += " Scored on a fixed subsample."
    if metric.by_harness and any(r.vs_baseline and not _is_paired(table, r) for r in table.rows):
        text += " The intervals cover the seeds only."
    if with_delta and any(row.vs_baseline for row in table.rows):
        text += f" Δ is the arm minus {names.arm(table.baseline.name)}.{stopping_rule(table)}"
    return text


def _with_directions(metrics: Sequence[Metric], names: Names) -> str:
    """List the metrics, and say which way is better: once if they all agree, or else for each."""

    def way(metric: Metric) -> str:
        return f" ({metric.direction} is better)" if metric.direction else ""

    if len({metric.direction for metric in metrics}) == 1:
        return listed(map(names.metric, metrics), most=len(metrics)) + way(metrics[0])
    return listed((names.metric(metric) + way(metric) for metric in metrics), most=len(metrics))


def _is_paired(table: Table, row: Row) -> bool:
    return bool(table.questions.terms([row.checkpoints], [table.baseline.checkpoints]))


def main_grid(table: Table) -> Grid:
    metric, units = table.metric, table.units
    header = ["arm", "n", metric.name, f"Δ{units.label}", "95% CI", "p (Holm)", "seeds won", "verdict"]
    rows = [
        [_muted(name), BLANK, _muted(units.score(scores[metric.name])), *[BLANK] * 5]
        for name, scores in table.yardsticks.items()
        if metric.name in scores
    ]
    best = table.best(metric)
    for row in table.rows:
        score = _score(row, metric, units, best) if metric.datasets else BLANK
        score = replace(score, note=steps_note(table, row) or score.note)
        n = row.n if metric.datasets else len(row.runs)
        rows.append([Entry(row.name, remarks(table, row)), Entry(str(n)), score, *_comparison(table, row)])
    return Grid("", header, rows, "lrrrrrrl").without_empty_columns([""])


def comparison_grids(table: Table, every_benchmark: bool) -> list[Grid]:
    """Return the grids that follow the main one. `every_benchmark` breaks down the other metrics too."""
    scores = [*_score_grids(table, every_benchmark), *_harness_grids(table)]
    return [*scores, *secondary_grids(table, every_benchmark)]


def _score_grids(table: Table, every_benchmark: bool) -> list[Grid]:
    grids = [
        *advice_grid(table),
        *tuning_grid(table),
        *_seed_grid(table),
        *_sweep_grids(table),
        *interaction_grid(table),
        *_rescored_grid(table),
    ]
    metrics, main = [m for m in table.metrics.values() if not m.by_harness], table.task_metric
    shown = [m for m in metrics if m.base in table.block.columns]
    others = [m for m in shown if m.datasets == main.datasets and m != table.metric]
    single = [m for m in metrics if not m.name.startswith("avg_")]
    if len(table.block.datasets) != 1:
        by_benchmark = {m.datasets[0]: m for m in single if m.base == main.base}
        grids += _metric_grid(table, f"{main.base} by benchmark", by_benchmark)
    if len(table.block.datasets) == 1 or not every_benchmark:
        return [*grids, *_metric_grid(table, "Other metrics", {m.name: m for m in others})]
    if len(table.block.columns) > 1:
        grids += _metric_grid(table, "Mean of the benchmarks", {m.base: m for m in shown if m not in single})
        for dataset in table.block.datasets:
            own = {m.base: m for m in shown if m in single and dataset in m.datasets}
            grids += _metric_grid(table, dataset, own)
    return grids


def _harness_grids(table: Table) -> Iterator[Grid]:
    """Yield the scores on each benchmark of lm-eval."""
    for dataset in table.block.harness:
        own = [m for m in table.metrics.values() if m.by_harness and m.datasets == (dataset,)]
        cells = [e for row in table.rows for c in row.checkpoints for e in c.evaluations.get(dataset, [])]
        sizes = sorted({e.summary.n or 0 for e in cells})
        title = f"{dataset} (lm-eval, {' or '.join(f'{size:,}' for size in sizes)} questions"
        title += ", limited)" if any(e.cell.limit for e in cells) else ")"
        if lower := [metric.base for metric in own if metric.direction == "lower"]:
            title += f": lower is better for {listed(lower)}"
        yield from _metric_grid(table, title, {metric.base: metric for metric in own})


def _muted(text: str) -> Entry:
    return Entry(text, style="muted")


def steps_note(table: Table, row: Row) -> str:
    """Return the steps of an arm's checkpoints, unless all arms stand at one step."""
    if table.has_one_step or not any(row.steps.values()):
        return ""
    first, last = min(row.steps.values()), max(row.steps.values())
    return f"step {last}" if first == last else f"steps {first}–{last}"


def remarks(
    table: Table, row: Row, names: Names = OWN_NAMES, in_full: bool = False, with_flags: bool = True
) -> str:
    """Return what a reader must know before trusting the row. `in_full` says `2 runs` in place of `2`."""

    def runs(count: int) -> str:
        return counted(count, "run") if in_full else str(count)

    left_out = Counter("unscored" if r.state == "done" else r.state for r in row.runs if r not in row.counted)
    if not table.metric.datasets:
        del left_out["unscored"]
    flagged = table.flagged_runs(row) if with_flags else {}
    parents = filter(None, (results.run.fork for results in row.runs))
    forks = dict.fromkeys(f"fork of {names.arm(fork.arm)} at step {fork.step}" for fork in parents)
    flags = (f"{code} in {runs(count)}" if len(row.runs) > 1 else code for code, count in flagged.items())
    kind = ["control"] if row.arm.control else []
    if row.tuning:
        edge = " at the edge" if row.tuning.at_edge else ""
        kind.append(
            spelled(row.tuning.chosen) + edge or ("tuning failed" if row.tuning.is_made else "tuning")
        )
    return ", ".join(
        [*kind, *forks, *(f"{runs(count)} {state}" for state, count in left_out.items()), *flags]
    )


def _score(row: Row, metric: Metric, units: Units, best: list[Row]) -> Entry:
    return mean_and_sd(row.scores.get(metric.name), units, row.n, row in best)


def mean_and_sd(scores: Scores | None, units: Units, seeds: int, is_best: bool) -> Entry:
    """Return an arm's score. A note gives its number of seeds, if that is not `seeds`."""
    if scores is None:
        return Entry(ABSENT)
    text = units.score(scores.mean) + (f" ± {units.score(scores.sd)}" if scores.sd is not None else "")
    note = f"n={len(scores.values)}" if len(scores.values) != seeds else ""
    return Entry(text, note, "best" if is_best else "")


def _comparison(table: Table, row: Row) -> list[Entry]:
    comparison, units = row.vs_baseline, table.units
    if table.has_only_lost_runs(row):
        return [*[BLANK] * 4, Entry("none", "lost runs", "muted")]
    if comparison is None:
        is_reference = row is table.baseline and any(other.vs_baseline for other in table.rows)
        return [*[BLANK] * 4, Entry("baseline", style="muted") if is_reference else BLANK]
    verdict = Entry("none", comparison.no_verdict or "", "muted")
    if table.obstacle(row, table.baseline):
        return [*[BLANK] * 4, verdict]
    if comparison.verdict:
        needs = f"needs {remedy(comparison.advice)}" if comparison.advice else ""
        verdict = Entry(comparison.verdict, needs, comparison.verdict)
    paired = comparison.seeds_shared > 1 and table.metric.direction
    return [
        Entry(units.delta(comparison.delta)),
        Entry(units.interval(comparison.ci)) if comparison.ci else BLANK,
        BLANK if comparison.p_holm is None else Entry(p_value(comparison.p_holm)),
        Entry(f"{comparison.seeds_won} of {comparison.seeds_shared}") if paired else BLANK,
        verdict,
    ]


def _seed_grid(table: Table) -> Iterator[Grid]:
    units, rows = table.units, table.scored_rows
    seeds = sorted({seed for row in rows for seed in row.steps})
    if len(seeds) < 2 and not any(row.vs_start for row in rows):
        return
    stepped = any(len(set(row.steps.values())) > 1 for row in rows)
    lines = []
    for row in rows:
        values = table.score(row).values
        notes = {seed: f"step {step}" if stepped else "" for seed, step in row.steps.items()}
        scores = [Entry(units.score(values[s]), notes[s]) if s in values else Entry(ABSENT) for s in seeds]
        spread = Entry(units.size(table.score(row).spread)) if row.n > 1 else BLANK
        lines.append([Entry(row.name), *scores, spread, *_gain(row.vs_start, units)])
    gains = [f"over start{units.label}", "95% CI", "relative"]
    header = ["arm", *(f"seed {seed}" for seed in seeds), f"spread{units.label}", *gains]
    grid = Grid(f"{table.metric.name} by seed", header, lines, "l" + "r" * (len(header) - 1))
    yield grid.without_empty_columns([""])


def _gain(gain: Gain | None, units: Units) -> list[Entry]:
    if gain is None:
        return [BLANK] * 3
    note = "questions only" if gain.covers == ["questions"] else ""
    interval = Entry(units.interval(gain.ci), note) if gain.ci else BLANK
    return [Entry(units.delta(gain.delta)), interval, Entry(percent(gain.relative))]


def _metric_grid(table: Table, title: str, columns: dict[str, Metric]) -> Iterator[Grid]:
    present = {name: m for name, m in columns.items() if any(m.name in row.scores for row in table.rows)}
    if not present:
        return
    styled = [(metric, table.units_of(metric), table.best(metric)) for metric in present.values()]
    rows = []
    for name, scores in table.yardsticks.items():
        texts = [units.score(scores[m.name]) if m.name in scores else ABSENT for m, units, _ in styled]
        if set(texts) != {ABSENT}:
            rows.append(list(map(_muted, [name, *texts])))
    rows += [[Entry(row.name), *(_score(row, *column) for column in styled)] for row in table.rows]
    yield Grid(title, ["arm", *present], rows, "l" + "r" * len(present))


def _rescored_grid(table: Table) -> Iterator[Grid]:
    rescoring = table.rescoring
    if not (rescoring and rescoring.scores):
        return
    columns: dict[str, list[Entry]] = {}
    for reward in dict.fromkeys(rescoring.same.values()):
        means = {policy: found[reward].mean for policy, found in rescoring.scores.items() if reward in found}
        top, units = max(means.values(), default=0.0), rescoring.units(reward)
        styles = {policy: "best" for policy, mean in means.items() if same(mean, top)}
        styles[START_POLICY] = "muted"
        name = ", ".join(arm for arm, first in rescoring.same.items() if first == reward)
        columns[name] = [
            Entry(units.score(means[p]) if p in means else ABSENT, style=styles.get(p, ""))
            for p in rescoring.scores
        ]
    names = [_muted(policy) if policy == START_POLICY else Entry(policy) for policy in rescoring.scores]
    rows = [list(row) for row in zip(names, *columns.values(), strict=True)]
    title = "Mean reward of each policy (rows) under each arm's reward (columns); compare within a column"
    yield Grid(title, ["policy", *columns], rows, "l" + "r" * len(columns))


def _sweep_grids(table: Table) -> Iterator[Grid]:
    if not table.keys or not table.scored_rows:
        return
    units, best = table.units, table.best(table.metric)
    down, *across = table.keys
    cells = {(r.arm.swept[down], ", ".join(r.arm.swept[key] for key in across)): r for r in grid_rows(table)}
    columns = list(dict.fromkeys(column for _, column in cells))
    scores = {cell: _score(row, table.metric, units, best) for cell, row in cells.items()}
    values = dict.fromkeys(value for value, _ in cells)
    rows = [[Entry(value), *(scores.get((value, column), BLANK) for column in columns)] for value in values]
    title = f"{table.metric.name} by {down} (rows) and {listed(across)} (columns)"
    yield Grid(title, [down, *columns], rows, "l" + "r" * len(columns))

    rows = [
        [
            *map(Entry, [f"{e.key}={e.value}", e.reference, units.score(e.mean), units.delta(e.delta)]),
            *map(Entry, [units.interval(e.ci), p_value(e.p_holm)]),
            Entry(e.verdict or "none", style=e.verdict or "muted"),
        ]
        for e in table.effects
    ]
    header = ["setting", "against", "mean", f"Δ{units.label}", "95% CI", "p (Holm)", "verdict"]
    if rows:
        grid = Grid("Main effects, averaged over the other keys", header, rows, "llrrrrl")
        yield grid.without_empty_columns([ABSENT])
