"""From a study to its tables. `build_table` has the steps; `publish.py` writes the result to files."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ablate.report import factors, verdicts
from ablate.report.advice import Adviser
from ablate.report.budget import rollouts_by_arm
from ablate.report.findings import findings
from ablate.report.health import flags_of
from ablate.report.methods import methods
from ablate.report.rescore import gaming, rescore
from ablate.report.results import RunResults, collect_run, evaluations_of, is_number
from ablate.report.secondary import secondary_results
from ablate.report.selection import Selection, View, select
from ablate.report.summary import summary
from ablate.report.table import START_POLICY, Coverage, Missing, Row, Scores, Table, Tuning
from ablate.report.tuning import arms_of_rows
from ablate.report.warnings import UNREADABLE, shown_path, table_warnings
from ablate.scheduling.needs import Standing
from ablate.scheduling.scheduler import needs_of
from ablate.scores.metrics import (
    Metric,
    Metrics,
    block_metrics,
    harness_metric_named,
    planned_metric,
    task_metric,
    with_stated_directions,
)
from ablate.scores.questions import Questions
from ablate.spec.arm_names import full_name
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Arm, Block, Notice
from ablate.stats.effects import exact_mean
from ablate.stats.sequential import Rule
from ablate.store.study import Study

SMOKE_TEST = Notice(
    code="quick_test",
    message="This is a smoke test of a few steps. It shows that the sweep runs, not which arm is better.",
)


@dataclass(frozen=True)
class Report:
    """A study's tables, one for each block of arms. Make it with `Report.of(study, View())`."""

    study: Study
    tables: list[Table]

    @classmethod
    def of(cls, study: Study, view: View) -> "Report":
        """Build the report from what the store holds now. Nothing is written."""
        standing = needs_of(study).standing()
        adviser = Adviser(study, standing)
        return cls(study, [build_table(study, block, view, standing, adviser) for block in study.plan.blocks])

    @property
    def title(self) -> str:
        return self.study.plan.name + (" (smoke test)" if self.study.plan.quick_test else "")

    def warnings(self, table: Table) -> list[Notice]:
        """Return a table's warnings. Those of the first table begin with those about the whole study."""
        if table is not self.tables[0]:
            return table.warnings
        plan = self.study.plan
        planned = [notice for notice in plan.warnings if notice not in table.warnings]
        if plan.quick_test and all(notice.code != SMOKE_TEST.code for notice in planned):
            planned.insert(0, SMOKE_TEST)
        return planned + table.warnings

    @cached_property
    def methods(self) -> dict[Table, str]:
        """Each table's methods paragraph. It names the compute, so the summary leaves it out."""
        return methods(self.study, self.tables)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `ablation_summary.json`."""
        return summary(self.study.plan, {table: self.warnings(table) for table in self.tables})


def build_table(study: Study, block: Block, view: View, standing: Standing, adviser: Adviser) -> Table:
    """Compare the arms of one block."""
    # 1. Read what each run has produced so far. The runs that chose an arm's tuned values do not count.
    plan = study.plan
    runs = [run for run in standing.runs if run.fork or run.seed not in plan.tuning_seeds]
    results = [collect_run(study, run) for run in runs if run.block == block.label]

    # 2. Choose the metric, and the checkpoint that stands for each run.
    evaluations = evaluations_of(results)
    block = with_stated_directions(block, view.higher_is_better, view.lower_is_better, "--", evaluations)
    metrics = block_metrics(block, evaluations, held_back=view.select_on)
    metric = _main_metric(block, metrics, view)
    selection = select(results, metric, _judge(block, metric, view), view)

    # 3. Gather each arm's scores into a row. Note the runs' health, and the scores that are missing.
    rows = {
        name: _row(arm, tuning, results, selection, metric, metrics)
        for name, (arm, tuning) in arms_of_rows(plan, block.label, standing).items()
    }
    baseline = full_name(view.baseline, rows) if view.baseline else plan.baseline_row(block)
    planned = planned_metric(block, metrics)
    is_in_planned_units = (metric.base, metric.by_harness) == (planned.base, planned.by_harness)
    margin = view.margin or (plan.margin if is_in_planned_units else None)
    if baseline not in rows:
        raise UserError(f"--baseline {baseline}: no such arm{_within(block)}; {suggest(baseline, rows)}")
    table = Table(
        block=block,
        view=view,
        metric=metric,
        metrics=metrics,
        selection=selection,
        questions=Questions(metric),
        rows=list(rows.values()),
        baseline=rows[baseline],
        flags={run: flags_of(run, block) for run in results},
        coverage=_coverage(study, results, metric),
        keys=factors.grid_keys([row.arm for row in rows.values()]),
        margin=margin,
        tuning_seeds=plan.tuning_seeds,
    )
    if plan.margin:
        table.rule = Rule(margin, plan.seeds, len(plan.candidates(block.label)) - 1, metric.sign)
    if view.margin and view.margin >= 1 and table.units.rate and table.scored_rows:
        raise UserError(
            f"--margin {view.margin:g} is larger than any possible gap in {metric.name}, which lies between "
            f"0 and 1; for {view.margin:g} points, give {view.margin / 100:g}"
        )

    # 4. Test the differences. The formulas are in `ablate.stats`.
    for row, comparison in verdicts.compare_with_baseline(table, adviser).items():
        row.vs_baseline = comparison
    for row in table.scored_rows:
        row.vs_start = verdicts.compare_with_start(table, row)
    table.effects, table.interactions = factors.main_effects(table), factors.interactions(table)
    table.flips = verdicts.rank_flips(table)
    table.secondary = secondary_results(table)
    table.rollouts = rollouts_by_arm(table)

    # 5. Say why the table may mislead, and what it shows.
    table.warnings = table_warnings(study, table)
    table.rescoring = rescore(table) if view.rescore else None
    table.findings = [*findings(table), *gaming(table)]
    return table


def _main_metric(block: Block, metrics: Metrics, view: View) -> Metric:
    name = view.metric
    if name is None:
        return planned_metric(block, metrics)
    metric = metrics.get(name) or metrics.get(f"avg_{name}") or harness_metric_named(name, metrics)
    if metric is None:
        raise UserError(f"--metric {name}: no such metric{_within(block)}; {suggest(name, metrics)}")
    return metric


def _judge(block: Block, metric: Metric, view: View) -> Metric:
    """Return the metric on which a best checkpoint is picked."""
    if view.select == "best" and metric.datasets and metric.direction is None:
        raise UserError(
            f"--select best: it is not known whether higher or lower is better for {metric.name}; choose "
            "another --metric, or give --higher_is_better or --lower_is_better"
        )
    if view.select_on is None:
        return metric
    if view.select_on in block.harness:
        raise UserError(
            f"--select_on {view.select_on}: lm-eval scores it; choose one of the task's own benchmarks"
        )
    if view.select_on not in block.datasets:
        hint = suggest(view.select_on, block.datasets)
        raise UserError(f"--select_on {view.select_on}: no such benchmark{_within(block)}; {hint}")
    own = task_metric(block, metric)
    return Metric(own.name, own.base, (view.select_on,), own.direction)


def _row(
    arm: Arm,
    tuning: Tuning | None,
    results: list[RunResults],
    selection: Selection,
    main: Metric,
    metrics: Metrics,
) -> Row:
    runs = [run for run in results if run.run.arm == arm.name]
    shown = {run: selection.chosen[run] for run in runs if run in selection.chosen}
    scores, start = {}, {}
    for name, metric in metrics.items():
        by_seed = metric.each((run.run.seed, checkpoint) for run, checkpoint in shown.items())
        if by_seed:
            scores[name] = Scores(by_seed)
        starts = metric.each((run, run.start) for run in runs)
        if starts:
            start[name] = exact_mean(list(starts.values()))
    counted = {run: checkpoint for run, checkpoint in shown.items() if main.of(checkpoint) is not None}
    return Row(arm.model_copy(update={"name": arm.row_name}), runs, counted, scores, start, tuning)


def _coverage(study: Study, results: list[RunResults], metric: Metric) -> Coverage:
    """Count the planned cells, and list those without a score. A cell that runs share counts once."""
    paths, datasets, missing = set(), set(), []
    checkpoints: set[tuple[str, int]] = set()
    for found in results:
        run = found.run
        reasons = [(gap.cell, gap.path, UNREADABLE if gap.damaged else "not evaluated") for gap in found.gaps]
        for e in found.evaluations:
            scored = e.cell.dataset not in metric.datasets or is_number(e.summary.metrics.get(metric.base))
            reasons.append((e.cell, e.folder.path, "" if scored else f"no {metric.base}"))
        for cell, path, reason in reasons:
            if path in paths:
                continue
            paths.add(path)
            datasets.add(cell.dataset)
            checkpoints.add((run.start if cell.step == 0 and run.start else run.path, cell.step))
            if reason:
                owner = START_POLICY if cell in run.start_cells else run.label
                missing.append(Missing(owner, cell.step, cell.dataset, reason, shown_path(study, run, cell)))
    return Coverage(len(paths), len(checkpoints), len(datasets), missing)


def _within(block: Block) -> str:
    return f" in {block.label}" if block.label else ""
