"""From a block's results to its table."""

from statistics import fmean

from ablate.report.caveats import caveats
from ablate.report.collect import Checkpoint, RunResults
from ablate.report.comparability import Comparability, Side
from ablate.report.coverage import coverage
from ablate.report.effects import grid_keys, main_effects
from ablate.report.findings import findings
from ablate.report.health import flags_of
from ablate.report.metrics import Metric, block_metrics, planned_metric, stated_directions
from ablate.report.model import Row, Scores, Table
from ablate.report.questions import Questions
from ablate.report.rescore import gaming, rescore
from ablate.report.selection import View, select
from ablate.report.verdicts import compare_with_baseline, compare_with_start, rank_flips
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Arm, Block
from ablate.store.study import Study


def compare(study: Study, block: Block, results: list[RunResults], view: View) -> Table:
    block = _with_directions(block, view)
    metrics = block_metrics(block, results, held_back=view.select_on)
    metric = _main_metric(block, metrics, view)
    selection = select(results, metric, _judge(block, metric, view), view)
    arms = [arm for arm in study.plan.arms if arm.block == block.label]
    runs: dict[str, list[RunResults]] = {arm.name: [] for arm in arms}
    for run in results:
        runs[run.run.arm].append(run)
    rows = {arm.name: _row(arm, runs[arm.name], selection.chosen, metric, metrics) for arm in arms}
    baseline = view.baseline or block.baseline
    if baseline not in rows:
        raise UserError(f"--baseline {baseline}: no such arm{_within(block)}; {suggest(baseline, rows)}")

    table = Table(
        block=block,
        view=view,
        metric=metric,
        metrics=metrics,
        selection=selection,
        questions=Questions(metric),
        comparability=Comparability([Side(arm, runs[arm.name]) for arm in arms]),
        rows=list(rows.values()),
        baseline=rows[baseline],
        flags={run: flags_of(run, block) for run in results},
        coverage=coverage(study, results, metric),
        keys=grid_keys(arms),
    )
    for row, comparison in compare_with_baseline(table).items():
        row.vs_baseline = comparison
    for row in table.scored_rows:
        row.vs_start = compare_with_start(table, row)
    table.effects = main_effects(table)
    table.flips = rank_flips(table)
    table.warnings = caveats(study, table)
    table.rescoring = rescore(table) if view.rescore else None
    table.findings = [*findings(table), *gaming(table)]
    return table


def _with_directions(block: Block, view: View) -> Block:
    directions = stated_directions(view.higher_is_better, view.lower_is_better, block.directions, "--")
    return block.model_copy(update={"directions": block.directions | directions})


def _main_metric(block: Block, metrics: dict[str, Metric], view: View) -> Metric:
    if view.metric is None:
        return planned_metric(block, metrics)
    if metric := metrics.get(view.metric) or metrics.get(f"avg_{view.metric}"):
        return metric
    raise UserError(
        f"--metric {view.metric}: no such metric{_within(block)}; {suggest(view.metric, metrics)}"
    )


def _judge(block: Block, metric: Metric, view: View) -> Metric:
    if view.select == "best" and metric.datasets and metric.direction is None:
        raise UserError(
            f"--select best: neither way is better for {metric.name}; "
            "choose another --metric, or give --higher_is_better or --lower_is_better"
        )
    if view.select_on is None:
        return metric
    if view.select_on not in block.datasets:
        hint = suggest(view.select_on, block.datasets)
        raise UserError(f"--select_on {view.select_on}: no such benchmark{_within(block)}; {hint}")
    return Metric(metric.name, metric.base, (view.select_on,), metric.direction)


def _row(
    arm: Arm,
    runs: list[RunResults],
    chosen: dict[RunResults, Checkpoint],
    main: Metric,
    metrics: dict[str, Metric],
) -> Row:
    shown = {run: chosen[run] for run in runs if run in chosen}
    scores, start = {}, {}
    for name, metric in metrics.items():
        if values := {r.run.seed: v for r, c in shown.items() if (v := metric.of(c)) is not None}:
            scores[name] = Scores(values)
        if starts := [value for run in runs if (value := metric.of(run.start)) is not None]:
            start[name] = starts[0] if len(set(starts)) == 1 else fmean(starts)
    counted = {run: checkpoint for run, checkpoint in shown.items() if main.of(checkpoint) is not None}
    return Row(arm, runs, counted, scores, start)


def _within(block: Block) -> str:
    return f" in {block.label}" if block.label else ""
