"""Per-question scores of the checkpoints that are compared, and of no others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.metrics import Metric
from ablate.stats.effects import Term, question_gaps, question_terms

Seeds = Sequence[Checkpoint]  # an arm's checkpoint at each seed


@dataclass(frozen=True)
class Answers:
    """One metric for each question of a cell, ordered by id. NaN where it does not apply."""

    ids: tuple[str, ...]
    values: NDArray[np.float64]


class Questions:
    """Reads each cell's per-question scores at most once, and notes what kept cells from being paired."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._read: dict[Path, Answers | None] = {}
        self._id_sets: dict[tuple[str, ...], tuple[str, ...]] = {}  # cells share one copy of their ids
        self.unreadable: set[Path] = set()
        self.unpaired: set[str] = set()  # benchmarks on which the arms answered different questions

    def of(self, evaluation: Evaluation) -> Answers | None:
        path = evaluation.folder.scores_file
        if path not in self._read:
            self._read[path] = self._load(evaluation)
        return self._read[path]

    def terms(self, plus: Sequence[Seeds], minus: Sequence[Seeds]) -> list[Term]:
        """Return the noise of the questions (the term q) between two sets of arms.

        There is none unless every cell has scores for the same questions.
        """
        differences = []
        for dataset in self._metric.datasets:
            arms = [[self.of(e) for c in arm for e in c.evaluations[dataset]] for arm in (*plus, *minus)]
            if not all(map(all, arms)):
                return []
            if len({id(answers.ids) for arm in arms for answers in arm if answers}) > 1:
                self.unpaired.add(dataset)
                return []
            values = [[answers.values for answers in arm if answers] for arm in arms]
            differences.append(question_gaps(values[: len(plus)], values[len(plus) :]))
        return question_terms(differences)

    def _load(self, evaluation: Evaluation) -> Answers | None:
        folder = evaluation.folder
        scores = folder.scores()
        if scores is None or any(len(values) != len(scores.ids) for values in scores.metrics.values()):
            if folder.scores_file.exists():
                self.unreadable.add(folder.scores_file)
            return None
        if self._metric.base not in scores.metrics:
            return None
        order = sorted(range(len(scores.ids)), key=scores.ids.__getitem__)
        ids = tuple(scores.ids[index] for index in order)
        values = np.array(scores.metrics[self._metric.base], dtype=float)[order]
        return Answers(self._id_sets.setdefault(ids, ids), values)
