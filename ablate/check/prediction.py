"""The rewards and advantages that an arm would give to sampled groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ablate.check.records import Groups
from ablate.rewards.advantage import EPSILON, advantages
from ablate.rewards.controls import paid_scores
from ablate.rewards.weights import CAP, Scores, total_reward, weights_at
from ablate.spec.config import Config

Table = NDArray[np.float64]  # a row for each group, and a column for each of its episodes
SAME = 1e-9  # closer values differ by rounding alone


@dataclass(frozen=True, eq=False)
class Prediction:
    config: Config
    groups: Groups
    step: int  # the updates that are finished

    @cached_property
    def weights(self) -> Mapping[str, float]:
        return weights_at(self.config.reward.weights, self.config.curriculum, self.step)

    @cached_property
    def advantages(self) -> Table:
        """Each episode's advantage, by the trainer's own function, on batches of the trainer's size."""
        scores, tokens = self.groups.scores_at(self.step), [e.tokens for e in self.groups.episodes]
        config, weights = self.config, self.weights
        found = (
            advantages(config, scores[batch], weights, tokens[batch], at) for at, batch in self._batches()
        )
        return self._table([value for batch in found for value in batch.values])

    @cached_property
    def rewards(self) -> Table:
        """Each episode's total reward, or NaN if it has none."""
        scores, weights = self._paid
        return self._table([total_reward(score, weights, self.config.reward) for score in scores])

    @cached_property
    def terms(self) -> dict[str, Table]:
        """What each weighted component adds to what is compared within a group, and what a cap takes off."""
        _, paid_weights = self._paid
        weights = {name: weight for name, weight in paid_weights.items() if weight}
        values = {name: self.paid(name) for name in weights}
        if self.config.train.scales_each_component:
            return {name: weights[name] * _standardized(values[name]) for name in weights}
        scale = sum(abs(weights[name]) * ~np.isnan(values[name]) for name in weights)
        divisor = np.where(scale, scale, 1.0) if self.config.reward.normalize else 1.0
        terms = {name: weights[name] * np.nan_to_num(values[name]) / divisor for name in weights}
        if self.config.reward.caps:
            terms[CAP] = np.nan_to_num(self.rewards) - sum(terms.values())
        return terms

    @cached_property
    def contrasts(self) -> dict[str, Table]:
        """Each term less its group's mean. Episodes without a reward take no part."""
        left_out = np.isnan(self.rewards)
        return {name: _centred(np.where(left_out, np.nan, term)) for name, term in self.terms.items()}

    @cached_property
    def total(self) -> Table:
        """Each episode's reward less its group's mean, or what stands for that if components are scaled."""
        return sum(self.contrasts.values(), np.zeros_like(self.rewards))

    def values(self, name: str) -> Table:
        return self._table([score.get(name) for score in self.groups.scores_at(self.step)])

    def paid(self, name: str) -> Table:
        return self._table([score.get(name) for score in self._paid[0]])

    @cached_property
    def _paid(self) -> tuple[list[Scores], Mapping[str, float]]:
        """The scores that the episodes are paid for, and their weights. A control replaces their own."""
        scores = self.groups.scores_at(self.step)
        paid = [paid_scores(self.config, scores[batch], self.weights, at) for at, batch in self._batches()]
        return [score for batch, _ in paid for score in batch], paid[0][1] if paid else self.weights

    def _batches(self) -> Iterator[tuple[int, slice]]:
        """Yield batches of the trainer's size, each with the step at which a run would come to it."""
        size, updates = self.config.train.completions_per_step, self.config.train.updates_per_batch
        for number, first in enumerate(range(0, len(self.groups.episodes), size)):
            yield self.step + number * updates, slice(first, first + size)

    def _table(self, values: Sequence[float | None]) -> Table:
        return np.array(values, dtype=np.float64).reshape(-1, self.config.train.num_generations)


def _centred(table: Table) -> Table:
    """Subtract each row's mean. NaN is left out of the mean, and becomes 0."""
    known = (~np.isnan(table)).sum(axis=1, keepdims=True)
    centred = np.nan_to_num(table - np.nansum(table, axis=1, keepdims=True) / np.maximum(known, 1))
    return np.where(abs(centred) < SAME, 0.0, centred)


def _standardized(table: Table) -> Table:
    centred, known = _centred(table), (~np.isnan(table)).sum(axis=1, keepdims=True)
    sd = np.sqrt((centred**2).sum(axis=1, keepdims=True) / np.maximum(known - 1, 1))
    scaled: Table = centred / (sd + EPSILON)
    return scaled
