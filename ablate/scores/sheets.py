"""A cell's `scores.json` as arrays. Each file is parsed once, however many metrics are asked of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ablate.scores.checkpoints import Evaluation

Ids = tuple[str, ...]


@dataclass(frozen=True)
class Sheet:
    """Every metric for each question of a cell, ordered by id. NaN where one does not apply."""

    ids: Ids  # cells with the same questions share one object
    order: NDArray[np.intp]  # each question's place in the files
    columns: dict[str, NDArray[np.float64]]

    def add(self, metric: str, values: Sequence[float | None] | NDArray[np.float64]) -> None:
        """Add a column, whose values come in the order of the files."""
        self.columns[metric] = np.array(values, dtype=float)[self.order]

    def mean_on(self, metric: str, ids: Ids) -> float | None:
        """Return a metric's mean on some of the questions, or None if one of them is not here."""
        wanted = set(ids)
        if metric not in self.columns or not wanted.issubset(self.ids):
            return None
        values = self.columns[metric][[question in wanted for question in self.ids]]
        known = values[np.isfinite(values)]
        return float(known.mean()) if known.size else None


class Sheets:
    """Reads sheets on demand, and keeps them."""

    def __init__(self) -> None:
        self._read: dict[Path, Sheet | None] = {}
        self._orders: dict[Ids, tuple[Ids, NDArray[np.intp]]] = {}  # by the ids as they are stored
        self._id_sets: dict[Ids, Ids] = {}
        self.unreadable: set[Path] = set()

    def of(self, evaluation: Evaluation) -> Sheet | None:
        """Return the cell's sheet, or None if it has none or the file is damaged."""
        path = evaluation.folder.scores_file
        if path not in self._read:
            self._read[path] = self._load(evaluation)
        return self._read[path]

    def _load(self, evaluation: Evaluation) -> Sheet | None:
        folder = evaluation.folder
        scores = folder.scores()
        if scores is None or any(len(values) != len(scores.ids) for values in scores.metrics.values()):
            if folder.scores_file.exists():
                self.unreadable.add(folder.scores_file)
            return None
        sheet = Sheet(*self._sorted(tuple(scores.ids)), columns={})
        summary = evaluation.summary
        is_imported = "ablate" not in (summary.environment.get("versions") or ())
        for metric, values in scores.metrics.items():
            sheet.add(metric, values)
            if is_imported:
                sheet.columns[metric] *= _scale(sheet.columns[metric], summary.metrics.get(metric))
        return sheet

    def _sorted(self, stored: Ids) -> tuple[Ids, NDArray[np.intp]]:
        if stored not in self._orders:
            order = sorted(range(len(stored)), key=stored.__getitem__)
            ids = tuple(stored[index] for index in order)
            self._orders[stored] = self._id_sets.setdefault(ids, ids), np.array(order, dtype=np.intp)
        return self._orders[stored]


def _scale(values: NDArray[np.float64], score: float | None) -> float:
    """Return the factor from a cell's questions to its score. An import may have either in percent."""
    known = values[np.isfinite(values)]
    mean = known.mean() if known.size else 0
    ratio = score / mean if score and mean else 1
    return next((factor for factor in (100, 0.01) if 0.5 < ratio / factor < 2), 1)
