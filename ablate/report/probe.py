"""A probe's trajectories as flat records: the rows of `summary.csv`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ablate.report.build import Report
from ablate.report.results import TRACE_FAULTS, RunResults
from ablate.report.table import Table
from ablate.spec.plan import Cell

MISSING = "missing"  # the ending of a trajectory that was planned, and has not been played or cannot be read
_LONGEST_TEXT = 200

Record = dict[str, Any]


def is_probe(report: Report) -> bool:
    plan = report.study.plan
    return all(run.steps == 0 for run in plan.runs) and all(arm.setup for arm in plan.arms)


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
