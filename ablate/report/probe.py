"""A probe's trajectories as flat records: the rows of `summary.csv`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ablate.report.collect import RunResults
from ablate.report.report import Report
from ablate.report.traces import TRACE_FAULTS
from ablate.spec.plan import Cell

MISSING = "missing"  # the ending of a trajectory that was planned, and has not been played or cannot be read
_LONGEST_TEXT = 200

Record = dict[str, Any]


def is_probe(report: Report) -> bool:
    plan = report.study.plan
    return all(run.steps == 0 for run in plan.runs) and all(arm.setup for arm in plan.arms)


def trajectory_records(report: Report) -> Iterator[Record]:
    """One for each question and sample that any run of the block has played, in every run."""
    for table in report.tables:
        played = {(r, cell.dataset): _played(report, r, cell) for r in table.runs for cell in r.run.cells}
        planned: dict[str, dict[tuple[str, int, int], None]] = {}
        for (results, dataset), records in played.items():
            planned.setdefault(_questions(report, results, dataset), {}).update(dict.fromkeys(records))
        for row in table.rows:
            for results in row.runs:
                head = {"block": table.block.label} if table.block.label else {}
                head |= {"arm": row.name, **row.arm.swept}
                for dataset in (cell.dataset for cell in results.run.cells):
                    for key in planned[_questions(report, results, dataset)]:
                        absent = {"id": key[0], "sample": key[1], "ending": MISSING}
                        record = played[results, dataset].get(key, absent)
                        yield head | {"seed": results.run.seed, "dataset": dataset} | record


def _questions(report: Report, results: RunResults, dataset: str) -> str:
    """What decides which questions and samples a cell has."""
    config = report.study.plan.setup_of(results.run).config
    task, settings = config.get("task", {}), config.get("eval", {})
    sources = [task.get("eval_data"), settings.get("benchmarks", {}).get(dataset)]
    return repr([dataset, sources, settings.get("limit"), settings.get("samples")])


def _played(report: Report, results: RunResults, cell: Cell) -> dict[tuple[str, int, int], Record]:
    """By id, sample and repeat of the id. An unfinished cell gives those that it has so far."""
    folder = report.study.cell_folder(results.run, cell)
    records: dict[tuple[str, int, int], Record] = {}
    repeats: dict[tuple[str, int], int] = {}
    with suppress(*TRACE_FAULTS, KeyError):
        for trace in folder.traces() if folder.traces_file.exists() else folder.appended():
            key = (str(trace["id"]), trace["sample"])
            repeats[key] = repeats.get(key, 0) + 1
            records[*key, repeats[key]] = _flat(trace)
    return records


def _flat(trace: dict[str, Any]) -> Record:
    own = {
        name: value[:_LONGEST_TEXT] if isinstance(value, str) else value
        for name, value in trace.items()
        if name != "prompt" and not isinstance(value, list | dict)
    }
    return {**own, "turns": len(trace["turns"]), **trace["metrics"], **trace["components"]}
