"""`ablation_table.csv`, `csv/<run>.csv` and a probe's `summary.csv`, with numbers at full precision."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from ablate.report.build import Report
from ablate.report.changes import Change
from ablate.report.render.grid import printable
from ablate.report.results import TRACE_FAULTS, RunResults
from ablate.report.table import Row, Table
from ablate.scores.metrics import Metric
from ablate.spec.plan import Cell

MISSING = "missing"  # the ending of a trajectory that was planned, and has not been played or cannot be read
_LONGEST_TEXT = 200

Record = dict[str, Any]


def table_csv(report: Report) -> str:
    records = []
    for table in report.tables:
        shared: Record = {"block": table.block.label} if table.block.label else {}
        marks: Record = {"quick_test": True} if report.study.plan.quick_test else {}
        arms = [shared | _arm(table, row) | marks for row in table.rows]
        if table.rollouts:
            for arm in arms:
                arm["rollouts"] = table.rollouts.get(arm["arm"])
        for label, scores in table.yardsticks.items():
            means = {f"{name}_mean": value for name, value in scores.items()}
            records.append(dict.fromkeys(arms[0]) | shared | {"arm": label} | means | marks)
        records += arms
    columns = sorted(columns_of(records), key=lambda name: name.startswith("secondary_"))
    return as_csv([{name: record.get(name) for name in columns} for record in records])


def curve_csv(results: RunResults, metrics: list[Metric]) -> str:
    """Return a line for each evaluated checkpoint. `n_complete` counts the benchmarks with a score."""
    records = []
    for checkpoint in results.history:
        scores = {metric.name: metric.of(checkpoint) for metric in metrics}
        complete = sum(map(bool, checkpoint.scores.values()))
        records.append({"step": checkpoint.step, **scores, "n_complete": complete})
    return as_csv(records)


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
    if table.margin or table.rule:
        record |= {"margin": table.margin, "look": comparison and comparison.look}
    record["flags"] = " ".join(dict.fromkeys(flag.code for r in row.runs for flag in table.flags[r]))
    for name in sorted(row.scores, key=lambda name: name != table.metric.name):
        record |= {f"{name}_mean": row.scores[name].mean, f"{name}_sd": row.scores[name].sd}
    return record | _secondary(table, row)


def _secondary(table: Table, row: Row) -> Record:
    record: Record = {}
    for name, change in table.secondary.changes.get(row.name, {}).items():
        record |= _change(name, change)
    speed = table.secondary.speeds.get(row.name)
    if speed:
        record |= {"area": speed.area, "first_step": speed.steps[0], "last_step": speed.steps[-1]}
        record |= _change("area", speed.area_change)
    if speed and speed.threshold is not None:
        record |= {"threshold": speed.threshold, "reached": speed.reached, "watched": len(speed.reached_at)}
        record |= {"steps_to_reach": speed.steps_to_reach} | _change("steps_to_reach", speed.steps_change)
    return {f"secondary_{name}": value for name, value in record.items()}


def _change(name: str, change: Change | None) -> Record:
    if change is None:
        return {}
    low, high = change.ci or (None, None)
    return {f"{name}_delta": change.delta, f"{name}_ci_low": low, f"{name}_ci_high": high}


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


def probe_columns(report: Report) -> list[str]:
    """Return the columns of `summary.csv`, or none if the study is no probe."""
    plan = report.study.plan
    is_probe = all(run.steps == 0 for run in plan.runs) and all(arm.setup for arm in plan.arms)
    return columns_of(trajectory_records(report)) if is_probe else []


def trajectory_records(report: Report) -> Iterator[Record]:
    """Yield a record for each question and sample that any run of the block has played, in every run."""
    for table in report.tables:
        for row in table.rows:
            head = {"block": table.block.label} if table.block.label else {}
            head |= {"arm": row.name, **row.arm.swept}
            for results in row.runs:
                for cell in results.run.cells:
                    where = head | {"seed": results.run.seed, "dataset": cell.dataset}
                    yield from (where | record for record in _with_missing(report, table, results, cell))


def _with_missing(report: Report, table: Table, results: RunResults, cell: Cell) -> Iterator[Record]:
    """Yield a cell's records, then those that it lacks. Cells play their questions in the same order."""
    count = 0
    for record in _played(report, results, cell):
        count += 1
        yield record
    summary = report.study.cell_folder(results.run, cell).summary()
    if summary and count >= (summary.n or 0) * summary.settings.get("samples", 1):
        return
    questions = _questions(report, results, cell.dataset)
    for other in table.runs:
        for own in (c for c in other.run.cells if _questions(report, other, c.dataset) == questions):
            for record in islice(_played(report, other, own), count, None):
                count += 1
                yield {"id": str(record["id"]), "sample": record["sample"], "ending": MISSING}


def _questions(report: Report, results: RunResults, dataset: str) -> str:
    """Return what decides which questions and samples a cell has."""
    config = report.study.plan.setup_of(results.run).config
    task, settings = config.get("task", {}), config.get("eval", {})
    sources = [task.get("eval_data"), settings.get("benchmarks", {}).get(dataset)]
    if dataset in settings.get("lm_eval", {}):
        return repr([dataset, settings["lm_eval"][dataset]["limit"], settings.get("limit")])
    return repr([dataset, sources, settings.get("limit"), settings.get("samples")])


def _played(report: Report, results: RunResults, cell: Cell) -> Iterator[Record]:
    """Yield the records that a cell has so far."""
    folder = report.study.cell_folder(results.run, cell)
    with suppress(*TRACE_FAULTS, KeyError, AttributeError):
        yield from map(_flat, folder.traces() if folder.traces_file.exists() else folder.appended())


def _flat(trace: dict[str, Any]) -> Record:
    own = {
        name: value[:_LONGEST_TEXT] if isinstance(value, str) else value
        for name, value in trace.items()
        if name != "prompt" and not isinstance(value, list | dict)
    }
    return {
        "id": trace["id"],
        "sample": trace["sample"],
        **own,
        "turns": len(trace["turns"]),
        **trace["metrics"],
        **trace["components"],
    }
