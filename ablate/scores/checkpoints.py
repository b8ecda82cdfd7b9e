"""A run's evaluations, by checkpoint and benchmark. What cannot be read becomes a named gap."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from ablate.spec.plan import Cell, Run
from ablate.store.cells import CellFolder, CellSummary
from ablate.store.study import Study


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


def read_cells(study: Study, run: Run, cells: list[Cell]) -> tuple[list[Evaluation], list[Gap]]:
    """Return the cells that have a result, and those that have none."""
    evaluations, gaps = [], []
    for cell in cells:
        folder = study.cell_folder(run, cell)
        summary = folder.summary()
        if summary:
            evaluations.append(Evaluation(cell, folder, summary))
        else:
            gaps.append(Gap(cell, folder.path, damaged=folder.summary_file.exists()))
    return evaluations, gaps


def checkpoints_of(evaluations: list[Evaluation]) -> list[Checkpoint]:
    """Return the evaluations by checkpoint, oldest first."""
    steps: dict[int, dict[str, list[Evaluation]]] = defaultdict(dict)
    # Different question sets are never pooled: of a subsample and the whole, the whole counts.
    for evaluation in sorted(evaluations, key=lambda e: -(e.cell.limit or math.inf)):
        repeats = steps[evaluation.cell.step].setdefault(evaluation.cell.dataset, [])
        if not repeats or repeats[0].cell.limit == evaluation.cell.limit:
            repeats.append(evaluation)
    return [Checkpoint(step, steps[step]) for step in sorted(steps)]


def _mean_metrics(repeats: list[Evaluation]) -> dict[str, float]:
    values = defaultdict(list)
    for evaluation in repeats:
        for name, value in evaluation.summary.metrics.items():
            if value is not None and math.isfinite(value):
                values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}
