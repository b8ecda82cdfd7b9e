"""Per-question scores of the checkpoints that are compared, and of no others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ablate.report.metrics import Metric
from ablate.report.results import Checkpoint, Evaluation
from ablate.stats.intervals import Term, question_terms


@dataclass(frozen=True)
class Answers:
    """One metric for each question of a cell, ordered by id. NaN where it does not apply."""

    ids: tuple[str, ...]
    values: NDArray[np.float64]


class Questions:
    """Reads each cell at most once, and remembers what stood in the way of pairing."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._read: dict[Path, Answers | None] = {}
        self._id_sets: dict[tuple[str, ...], tuple[str, ...]] = {}  # cells share one copy of their ids
        self.unreadable: list[Path] = []
        self.unpaired: set[str] = set()  # benchmarks on which the arms answered different questions

    def of(self, evaluation: Evaluation) -> Answers | None:
        path = evaluation.folder.scores_file
        if path not in self._read:
            self._read[path] = self._load(evaluation)
        return self._read[path]

    def terms(
        self, plus: Sequence[Sequence[Checkpoint]], minus: Sequence[Sequence[Checkpoint]]
    ) -> list[Term]:
        """The term q between two sets of arms, each given by its seeds' checkpoints.

        It is left out unless every cell has scores for the same questions.
        """
        differences = []
        for dataset in self._metric.datasets:
            arms = [[self.of(e) for c in arm for e in c.evaluations[dataset]] for arm in (*plus, *minus)]
            found = [[answers for answers in arm if answers] for arm in arms]
            if list(map(len, found)) != list(map(len, arms)):
                return []
            if len({id(answers.ids) for arm in found for answers in arm}) > 1:
                self.unpaired.add(dataset)
                return []
            means = [np.mean([answers.values for answers in arm], axis=0) for arm in found]
            gaps = np.mean(means[: len(plus)], axis=0) - np.mean(means[len(plus) :], axis=0)
            differences.append(gaps[np.isfinite(gaps)].round(12).tolist())
        return question_terms(differences)

    def _load(self, evaluation: Evaluation) -> Answers | None:
        folder = evaluation.folder
        scores = folder.scores()
        if scores is None or any(len(values) != len(scores.ids) for values in scores.metrics.values()):
            if folder.scores_file.exists():
                self.unreadable.append(folder.scores_file)
            return None
        if self._metric.base not in scores.metrics:
            return None
        order = sorted(range(len(scores.ids)), key=scores.ids.__getitem__)
        ids = tuple(scores.ids[index] for index in order)
        values = np.array(scores.metrics[self._metric.base], dtype=float)[order]
        return Answers(self._id_sets.setdefault(ids, ids), values)
