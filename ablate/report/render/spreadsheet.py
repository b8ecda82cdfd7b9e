"""`ablation_table.csv` and `csv/<run>.csv`, with numbers at full precision."""

import csv
import io
from collections.abc import Iterable
from itertools import chain
from typing import Any, TextIO

from ablate.report.build import Report
from ablate.report.metrics import Metric
from ablate.report.render.grid import printable
from ablate.report.results import RunResults
from ablate.report.table import Row, Table

Record = dict[str, Any]


def table_csv(report: Report) -> str:
    records = []
    for table in report.tables:
        shared: Record = {"block": table.block.label} if table.block.label else {}
        marks: Record = {"quick_test": True} if report.study.plan.quick_test else {}
        arms = [shared | _arm(table, row) | marks for row in table.rows]
        for label, scores in table.yardsticks.items():
            means = {f"{name}_mean": value for name, value in scores.items()}
            records.append(dict.fromkeys(arms[0]) | shared | {"arm": label} | means | marks)
        records += arms
    return as_csv(records)


def curve_csv(results: RunResults, metrics: list[Metric]) -> str:
    """Return a line for each evaluated checkpoint. `n_complete` counts the benchmarks with a score."""
    return as_csv(
        [
            {"step": checkpoint.step}
            | {metric.name: metric.of(checkpoint) for metric in metrics}
            | {"n_complete": sum(map(bool, checkpoint.scores.values()))}
            for checkpoint in results.history
        ]
    )


def _arm(table: Table, row: Row) -> Record:
    record: Record = {"arm": row.name, "n": row.n, "planned": len(row.runs), "metric": table.metric.name}
    record |= {"select": table.view.select, "horizon": table.selection.horizon}
    comparison = row.vs_baseline
    if comparison:
        low, high = comparison.ci or (None, None)
        delta = None if table.obstacle(row, table.baseline) else comparison.delta
        values = [delta, low, high, comparison.p, comparison.p_holm, comparison.verdict]
    else:
        values = [None] * 6
    record |= zip(["delta", "ci_low", "ci_high", "p", "p_holm", "verdict"], values, strict=True)
    record["flags"] = " ".join(dict.fromkeys(flag.code for r in row.runs for flag in table.flags[r]))
    for name in sorted(row.scores, key=lambda name: name != table.metric.name):
        record |= {f"{name}_mean": row.scores[name].mean, f"{name}_sd": row.scores[name].sd}
    return record


def as_csv(records: list[Record]) -> str:
    text = io.StringIO()
    write_csv(text, columns_of(records), records)
    return text.getvalue()


def columns_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def write_csv(text: TextIO, columns: list[str], records: Iterable[Record]) -> None:
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(record.get(column)) for column in columns] for record in records)


def _inert(value: Any) -> Any:
    """Quote text that begins like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
