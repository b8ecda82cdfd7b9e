"""A study's report: a table for each block, and the same as JSON."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ablate.report.collect import collect_run
from ablate.report.compare import compare
from ablate.report.health import entry_of
from ablate.report.model import Rescoring, Row, Table
from ablate.report.selection import View
from ablate.spec.plan import Notice
from ablate.spec.version import FORMAT
from ablate.store.study import Study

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
