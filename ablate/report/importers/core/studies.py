"""A study as one of an import's sources: an earlier import, an export, or one that was trained here."""

from functools import partial
from pathlib import Path
from typing import Any

from ablate.report.build import Report
from ablate.report.importers import Found, FoundCell, FoundRun
from ablate.report.results import TRACE_FAULTS, RunResults, is_number
from ablate.report.selection import View
from ablate.spec.errors import UserError
from ablate.store.cells import CellFolder
from ablate.store.study import Study

# These rest on the arms' configs, which an import does not hold.
_OBSTACLES = ("different_scoring", "different_inputs")
_KEPT_WARNINGS = (
    "quick_test",
    "reused",
    "identical_weights",
    "different_start",
    "grouped_runs",
    "non_finite",
)


def read_study(found: Found, path: Path) -> None:
    """Read the runs that stand in the study's table."""
    report = Report.of(Study.open(path), View())
    if len(report.tables) > 1:
        raise UserError(f"{path} has several blocks, which may not be compared; give a study with one")
    [table] = report.tables
    for notice in report.warnings(table):
        if notice.code in _OBSTACLES:
            raise UserError(f"{path} cannot join an import: {notice.message}")
        if notice.code in _KEPT_WARNINGS or (
            notice.code == "unreadable" and notice in report.study.plan.warnings
        ):
            found.warnings.append((notice.code, f"In {path.name}: {notice.message}"))
    if table.rule:
        cause = f"{path.name} added seeds until it was decided, and this table does not allow for that"
        found.warnings.append(("different_evaluation", f"{cause}. For its own arms, read its own table."))
    found.directions |= {name: way for name, way in table.block.directions.items() if way}
    found.used_for_choosing = table.block.used_for_choosing
    found.is_trained = any(row.setups for row in table.rows)
    for row in table.rows:
        for results in row.runs:
            run = found.runs[row.name, results.run.seed] = _run(results)
            run.cells = {key: cell for key, cell in run.cells.items() if key[1] not in table.block.harness}
    for name in table.block.harness:
        found.skipped.append(f"{path}: {name}, which lm-eval scored, since it would enter the averages")


def _run(results: RunResults) -> FoundRun:
    run = FoundRun(state=results.state)
    run.training = {record["step"]: _numbers(record) for record in results.training}
    for gap in results.gaps:
        run.cells[gap.cell.step, gap.cell.dataset, gap.cell.repeat] = FoundCell(damaged=gap.damaged)
    for checkpoint in results.history:
        for dataset, repeats in checkpoint.evaluations.items():
            for evaluation in repeats:
                run.cells[checkpoint.step, dataset, evaluation.cell.repeat] = FoundCell(
                    metrics=_numbers(evaluation.summary.metrics),
                    questions=evaluation.summary.n,
                    settings=evaluation.summary.settings,
                    environment=evaluation.summary.environment,
                    read_traces=partial(_traces, evaluation.folder),
                    read_scores=evaluation.folder.scores,
                )
    return run


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in record.items() if key != "step" and is_number(value)}


def _traces(folder: CellFolder) -> list[dict[str, Any]]:
    try:
        return list(folder.traces()) if folder.traces_file.exists() else []
    except TRACE_FAULTS:
        raise UserError(f"{folder.traces_file}: damaged, so its traces are left out") from None
