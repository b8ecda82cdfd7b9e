"""Builds a study's report: a table for each block, and the same as JSON."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from ablate.report.comparability import Comparability, Side
from ablate.report.findings import findings
from ablate.report.health import entry_of, flags_of
from ablate.report.metrics import Metric, View, block_metrics, planned_metric, select, stated_directions
from ablate.report.model import Rescoring, Row, Scores, Table
from ablate.report.questions import Questions
from ablate.report.rescore import gaming, rescore
from ablate.report.results import Checkpoint, RunResults, collect_run
from ablate.report.verdicts import (
    compare_with_baseline,
    compare_with_start,
    grid_keys,
    main_effects,
    rank_flips,
)
from ablate.report.warnings import caveats, coverage
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Arm, Block, Notice
from ablate.spec.version import FORMAT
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


SMOKE_TEST = Notice(
    code="quick_test",
    message="This is a smoke test of a few steps. It shows that the sweep runs, not which arm is better.",
)


@dataclass(frozen=True)
class Report:
    study: Study
    tables: list[Table]

    @classmethod
    def of(cls, study: Study, view: View) -> "Report":
        tables = []
        for block in study.plan.blocks:
            results = [collect_run(study, run) for run in study.plan.runs if run.block == block.label]
            tables.append(compare(study, block, results, view))
        return cls(study, tables)

    @property
    def title(self) -> str:
        return self.study.plan.name + (" (smoke test)" if self.study.plan.quick_test else "")

    def warnings(self, table: Table) -> list[Notice]:
        """A table's own warnings. The first table's follow those about the whole study."""
        if table is not self.tables[0]:
            return table.warnings
        plan = self.study.plan
        planned = [notice for notice in plan.warnings if notice not in table.warnings]
        smoke = plan.quick_test and all(notice.code != SMOKE_TEST.code for notice in planned)
        return [SMOKE_TEST] * smoke + planned + table.warnings

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `ablation_summary.json`."""
        head = {"format": FORMAT, "name": self.study.plan.name, "quick_test": self.study.plan.quick_test}
        blocks = {table.block.label: _table(table, self.warnings(table)) for table in self.tables}
        if len(blocks) == 1:
            return head | blocks.popitem()[1]
        return head | _across(list(blocks.values())) | {"blocks": blocks}


def _across(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """The top level of a summary with several blocks: what they agree on, and their lists joined."""
    shared = {
        key: tables[0][key] if all(table[key] == tables[0][key] for table in tables) else None
        for key in ("metric", "baseline", "horizon", "select", "start")
    }
    return shared | {
        key: [item for table in tables for item in table[key]] for key in ("arms", "runs", "warnings")
    }


def _table(table: Table, warnings: list[Notice]) -> dict[str, Any]:
    cells = table.coverage
    best = {name: table.best(metric) for name, metric in table.metrics.items()}
    return {
        "metric": table.metric.name or None,
        "direction": table.metric.direction,
        "benchmarks": list(table.metric.datasets),
        "baseline": table.baseline.name,
        "horizon": table.selection.horizon,
        "select": table.view.select,
        "select_on": table.view.select_on,
        "start": table.start or None,
        "references": [asdict(reference) for reference in table.references],
        "arms": [_arm(table, row, best) for row in table.rows],
        "charts": [json.loads(json.dumps(asdict(chart))) for chart in table.charts],  # its points as lists
        "main_effects": [_plain(effect) for effect in table.effects],
        "rank_flips": [asdict(flip) for flip in table.flips],
        "cells": {"scored": cells.scored, **asdict(cells)},
        "runs": [entry_of(results, flags) for results, flags in table.flags.items()],
        "warnings": [notice.model_dump() for notice in warnings],
        "findings": table.findings,
        **({"rescored": _rescored(table.rescoring)} if table.rescoring else {}),
    }


def _rescored(rescoring: Rescoring) -> dict[str, Any]:
    return {
        policy: {reward: {"mean": s.mean, "sd": s.sd} for reward, s in scores.items()}
        for policy, scores in rescoring.scores.items()
    }


def _arm(table: Table, row: Row, best: dict[str, list[Row]]) -> dict[str, Any]:
    fork = next((results.run.fork for results in row.runs if results.run.fork), None)
    metrics: dict[str, Any] = {
        name: {"mean": s.mean, "sd": s.sd, "values": _by_seed(s.values), "best": row in best[name]}
        for name, s in row.scores.items()
    }
    if table.metric.name:
        metrics.setdefault(table.metric.name, {"mean": None, "sd": None, "values": {}, "best": False})
    return {
        **({"block": table.block.label} if table.block.label else {}),
        "name": row.name,
        "n": row.n,
        "planned": len(row.runs),
        "steps": _by_seed(row.steps),
        "swept": row.arm.swept,
        "fork": fork.model_dump() if fork else None,
        "metrics": metrics,
        "vs_baseline": _plain(row.vs_baseline) if row.vs_baseline else None,
        "vs_start": _plain(row.vs_start) if row.vs_start else None,
    }


def _plain(record: Any) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(record).items()}


def _by_seed(values: dict[int, Any]) -> dict[str, Any]:
    return {str(seed): value for seed, value in values.items()}
