"""Reads what a run has produced so far. What cannot be read becomes a named gap."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from ablate.dependencies.records import Records
from ablate.scheduling.scheduler import run_state
from ablate.spec.plan import Arm, Cell, Run, Setup, State
from ablate.store.cells import CellFolder, CellSummary
from ablate.store.runs import RunFolder
from ablate.store.study import Study

TRACE_FAULTS = (OSError, EOFError, ValueError, TypeError, zlib.error)  # of reading a damaged file of traces


Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Evaluation:
    cell: Cell
    folder: CellFolder
    summary: CellSummary


@dataclass(frozen=True)
class Gap:
    """A planned cell without a result."""

    cell: Cell
    path: Path
    damaged: bool


@dataclass(frozen=True)
class Checkpoint:
    step: int
    evaluations: dict[str, list[Evaluation]]  # by benchmark; several only where imported repeats exist

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each benchmark's metrics."""
        return {dataset: _mean_metrics(repeats) for dataset, repeats in self.evaluations.items()}


@dataclass(frozen=True, eq=False)
class RunResults:
    run: Run
    state: State
    error: str | None
    start: Checkpoint | None
    checkpoints: list[Checkpoint]  # oldest first
    evaluations: list[Evaluation]
    gaps: list[Gap]
    folder: RunFolder
    provenance: dict[str, Any]
    records: Records

    @cached_property
    def training(self) -> list[dict[str, Any]]:
        return [r for r in self.folder.read_metrics() if isinstance(r, dict) and is_number(r.get("step"))]

    @cached_property
    def used_in_training(self) -> list[Any]:
        """The journal of what training read. Empty for a forked or reused run, whose code may differ."""
        return [] if self.run.fork or self.run.reused else self.records.entries(self.run.id)

    @cached_property
    def used_in_evaluation(self) -> list[Any]:
        return [entry for found in self.evaluations for entry in self.records.entries(found.cell.id)]

    @property
    def history(self) -> list[Checkpoint]:
        """The start policy, then the run's own checkpoints."""
        return [self.start, *self.checkpoints] if self.start else self.checkpoints


@dataclass(eq=False)
class ArmResults:
    arm: Arm
    runs: list[RunResults]

    @property
    def setups(self) -> list[Setup]:
        """The runs' own setups, or else the arm's. An imported arm has none."""
        own = [results.run.setup for results in self.runs if results.run.setup]
        return own or ([self.arm.setup] if self.arm.setup else [])


def collect_run(study: Study, run: Run) -> RunResults:
    """Read a run's state and the summaries of its evaluations. Its log and traces are read on demand."""
    folder = study.run_folder(run)
    state, error = run_state(study, run)
    start, start_gaps = _read_cells(study, run, run.start_cells)
    own, gaps = _read_cells(study, run, run.cells)
    return RunResults(
        run=run,
        state=state,
        error=error,
        start=next(iter(_checkpoints(start)), None),
        checkpoints=_checkpoints(own),
        evaluations=start + own,
        gaps=start_gaps + gaps,
        folder=folder,
        provenance=folder.provenance(),
        records=Records(study.store),
    )


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def series(records: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    """Return the steps at which a training metric was logged, each with its value."""
    return [(record["step"], record[key]) for record in records if is_number(record.get(key))]


def grouped(pairs: Iterable[tuple[Key | None, Value]]) -> dict[Key, list[Value]]:
    """Return the values under each key, in their order. Pairs whose key is None are left out."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        if key is not None:
            groups.setdefault(key, []).append(value)
    return groups


def _read_cells(study: Study, run: Run, cells: list[Cell]) -> tuple[list[Evaluation], list[Gap]]:
    evaluations, gaps = [], []
    for cell in cells:
        folder = study.cell_folder(run, cell)
        summary = folder.summary()
        if summary:
            evaluations.append(Evaluation(cell, folder, summary))
        else:
            gaps.append(Gap(cell, folder.path, damaged=folder.summary_file.exists()))
    return evaluations, gaps


def _checkpoints(evaluations: list[Evaluation]) -> list[Checkpoint]:
    steps: dict[int, dict[str, list[Evaluation]]] = defaultdict(dict)
    # Different question sets are never pooled: of a subsample and the whole, the whole counts.
    for evaluation in sorted(evaluations, key=lambda e: -(e.cell.limit or math.inf)):
        repeats = steps[evaluation.cell.step].setdefault(evaluation.cell.dataset, [])
        if not repeats or repeats[0].cell.limit == evaluation.cell.limit:
            repeats.append(evaluation)
    return [Checkpoint(step, steps[step]) for step in sorted(steps)]


def _mean_metrics(repeats: list[Evaluation]) -> dict[str, float]:
    scores = (item for evaluation in repeats for item in evaluation.summary.metrics.items())
    values = grouped((name, value) for name, value in scores if value is not None and math.isfinite(value))
    return {name: fmean(found) for name, found in values.items()}
