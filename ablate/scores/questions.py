"""Per-question scores of the checkpoints that are compared, and of no others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.metrics import Metric
from ablate.scores.sheets import Sheets
from ablate.stats.effects import Difference, Term, combined, difference, question_gaps, question_terms

Seeds = Sequence[Checkpoint]  # an arm's checkpoint at each seed
BySeed = Mapping[int, Checkpoint]


@dataclass(frozen=True)
class Answers:
    """One metric for each question of a cell, ordered by id. NaN where it does not apply."""

    ids: tuple[str, ...]
    values: NDArray[np.float64]


class Questions:
    """One metric's per-question scores. It notes what kept cells from being paired."""

    def __init__(self, metric: Metric, sheets: Sheets | None = None) -> None:
        self._metric = metric
        self.sheets = sheets or Sheets()
        self.unreadable = self.sheets.unreadable
        self.unpaired: set[str] = set()  # benchmarks on which the arms answered different questions

    def of(self, evaluation: Evaluation) -> Answers | None:
        sheet, name = self.sheets.of(evaluation), self._metric.base
        return Answers(sheet.ids, sheet.columns[name]) if sheet and name in sheet.columns else None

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

    def difference(self, plus: Sequence[BySeed], minus: Sequence[BySeed]) -> Difference:
        """Return the difference between two sets of arms, with the noise of their seeds and questions."""
        high, low = (
            [list(self._metric.each(arm.items()).values()) for arm in side] for side in (plus, minus)
        )
        terms = self.terms([list(arm.values()) for arm in plus], [list(arm.values()) for arm in minus])
        is_pair = len(plus) == len(minus) == 1
        return difference(high, low, terms, self._single(plus[0], minus[0]) if terms and is_pair else None)

    def _single(self, arm: BySeed, other: BySeed) -> float:
        """Return the mean of q over pairs of single runs. Runs are paired by seed, as far as that goes."""
        shared = [seed for seed in arm if seed in other]
        ours, theirs = ([side[seed] for seed in dict.fromkeys([*shared, *side])] for side in (arm, other))
        return fmean(combined(self.terms([[a]], [[b]])).variance for a, b in zip(ours, theirs, strict=False))
