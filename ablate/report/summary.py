"""`ablation_summary.json`: the tables as plain data. Users' programs read its keys, so only add to them."""

import json
from dataclasses import asdict
from typing import Any

from ablate.report.health import entry_of
from ablate.report.table import Row, Table
from ablate.spec.plan import Notice, Plan
from ablate.spec.version import FORMAT


def summary(plan: Plan, warnings: dict[Table, list[Notice]]) -> dict[str, Any]:
    """Return the summary of a study, given each of its tables with its warnings."""
    head = {"format": FORMAT, "name": plan.name, "quick_test": plan.quick_test}
    records = {table.block.label: _table(table, notices) for table, notices in warnings.items()}
    blocks = json.loads(json.dumps(records, default=asdict))  # as in the file: lists, and seeds as text
    if len(blocks) == 1:
        return {**head, **blocks.popitem()[1]}
    return head | _across(list(blocks.values())) | {"blocks": blocks}


def _across(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the top level of a summary with several blocks: what they agree on, and their lists joined."""
    top = {}
    for key in ("metric", "baseline", "horizon", "select", "start"):
        top[key] = tables[0][key] if all(table[key] == tables[0][key] for table in tables) else None
    for key in ("arms", "runs", "warnings"):
        top[key] = [item for table in tables for item in table[key]]
    return top


def _table(table: Table, warnings: list[Notice]) -> dict[str, Any]:
    best = {name: table.best(metric) for name, metric in table.metrics.items()}
    record: dict[str, Any] = {
        "metric": table.metric.name or None,
        "direction": table.metric.direction,
        "benchmarks": table.metric.datasets,
        "baseline": table.baseline.name,
        "horizon": table.selection.horizon,
        "select": table.view.select,
        "select_on": table.view.select_on,
        "margin": table.margin,
        "max_seeds": len(table.rule.seeds) if table.rule else None,
        "tuning_seeds": table.tuning_seeds,
        "start": table.start or None,
        "references": table.references,
        "arms": [_arm(table, row, best) for row in table.rows],
        "charts": table.charts,
        "main_effects": table.effects,
        "interactions": table.interactions,
        "rank_flips": table.flips,
        "cells": {"scored": table.coverage.scored, **asdict(table.coverage)},
        "runs": [entry_of(results, flags) for results, flags in table.flags.items()],
        "warnings": [notice.model_dump() for notice in warnings],
        "findings": table.findings,
    }
    if table.rollouts:
        for arm in record["arms"]:
            arm["rollouts"] = table.rollouts.get(arm["name"])
    if table.rescoring:
        record["rescored"] = {
            policy: {reward: {"mean": s.mean, "sd": s.sd} for reward, s in scores.items()}
            for policy, scores in table.rescoring.scores.items()
        }
    return record


def _arm(table: Table, row: Row, best: dict[str, list[Row]]) -> dict[str, Any]:
    fork = next((results.run.fork for results in row.runs if results.run.fork), None)
    metrics: dict[str, Any] = {
        name: {"mean": s.mean, "sd": s.sd, "values": s.values, "best": row in best[name]}
        for name, s in row.scores.items()
    }
    if table.metric.name:
        metrics.setdefault(table.metric.name, {"mean": None, "sd": None, "values": {}, "best": False})
    return {
        **({"block": table.block.label} if table.block.label else {}),
        "name": row.name,
        "n": row.n,
        "planned": len(row.runs),
        "steps": row.steps,
        "swept": row.arm.swept,
        "control": row.arm.control,
        "tuning": row.tuning,
        "fork": fork.model_dump() if fork else None,
        "metrics": metrics,
        "vs_baseline": row.vs_baseline,
        "vs_start": row.vs_start,
        "secondary": {
            "metrics": table.secondary.changes.get(row.name, {}),
            "speed": table.secondary.speeds.get(row.name),
        },
    }
