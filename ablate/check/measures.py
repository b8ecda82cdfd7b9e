"""What one arm's reward does to the sampled groups, in one phase of its curriculum."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ablate.check.prediction import SAME, Prediction, Table
from ablate.check.records import Sample
from ablate.planning.lint.design import Member
from ablate.rewards.weights import CAP, phases
from ablate.spec.config import Config
from ablate.spec.plan import Direction

MANY = 0.1  # of the groups, or of the episodes
SMALL = 0.2  # a term is small if it usually moves the reward by less than this share of what another can

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Inversion:
    """A failed episode ranked above a solved one of its group, each by its place among all episodes."""

    failed: int
    solved: int


@dataclass(frozen=True)
class Earnings:
    """What one shortcut earns on the rows where it fails."""

    reward: float | None  # the median
    favoured: float  # the share of all groups in which its advantage is positive
    unpunished: float | None  # the share of failed attempts beside it that earn no more than it does
    paid_by: str | None  # the component that lifts it most; None if the rewards do not favour it


@dataclass(frozen=True, eq=False)
class Phase:
    """The measures of one arm's sample, under the weights of one stretch of its steps."""

    config: Config
    sample: Sample
    directions: Mapping[str, Direction | None]
    steps: range  # in finished updates; the weights are those of its first

    def reweighted(self, name: str, weight: float) -> "Phase":
        weights = self.config.reward.weights | {name: weight}
        reward = self.config.reward.model_copy(update={"weights": weights})
        return replace(self, config=self.config.model_copy(update={"reward": reward}))

    @property
    def is_judged(self) -> bool:
        """Whether the reward is meant to teach. That of a control is not, so it has no flaws."""
        return not self.config.reward.teaches_nothing

    @cached_property
    def honest(self) -> Prediction:
        return Prediction(self.config, self.sample.honest, self.steps.start)

    @cached_property
    def scripted(self) -> dict[str, Prediction]:
        shortcuts = self.sample.shortcuts if self.is_judged else {}
        return {name: replace(self.honest, groups=groups) for name, groups in shortcuts.items()}

    @cached_property
    def no_signal(self) -> float:
        """The share of groups whose rewards are all equal."""
        return float(np.mean(~_varies(self.honest.total)))

    @cached_property
    def shares(self) -> dict[str, float]:
        """Each term's covariance with the reward in a group, as a share of the reward's variance there.

        Groups count by the size of their advantages. The shares sum to 1; a term that opposes is negative.
        """
        if not self.is_judged:
            return {}
        total, live = self.honest.total, _varies(self.honest.total)
        mass = abs(self.honest.advantages[live]).sum(axis=1)
        if not mass.any():
            return dict.fromkeys(self.honest.contrasts, 0.0)
        return {
            name: float(np.average((part * total)[live].sum(1) / (total[live] ** 2).sum(1), weights=mass))
            for name, part in self.honest.contrasts.items()
        }

    @cached_property
    def flat(self) -> list[str]:
        """The weighted components that vary within no group."""
        return [name for name in self._components if not _varies(self._own(self.honest, name)).any()]

    def only_punishes_shortcuts(self, name: str) -> bool:
        lifts = np.array([lift for p in self.scripted.values() for lift in self._own(p, name)[:, -1]])
        return bool((lifts < 0).any() and not (lifts > 0).any())

    @cached_property
    def amplified(self) -> dict[str, float]:
        """For each small term, the share of groups it decides while success and large terms are level."""
        advantage = self.config.advantage
        scaled = advantage.scale == "group" or (advantage.kind == "sibling" and advantage.alpha < 1)
        if not scaled or advantage.function or self.config.train.scales_each_component:
            return {}
        varies = {name: _varies(self._own(self.honest, name)) for name in self._components}
        small = [name for name in varies if varies[name].any() and self.size(name) < SMALL * self.rival(name)]
        quiet = _varies(self.honest.total) & ~self._mixed
        for name in varies.keys() - small:
            quiet &= ~varies[name]
        return {name: float(np.mean(varies[name] & quiet)) for name in small if name != self.sample.success}

    def size(self, name: str) -> float:
        """Return how far a term usually spreads a group's rewards, where it does at all."""
        spreads = np.ptp(self._own(self.honest, name), axis=1)
        return float(np.median(spreads[spreads > SAME]))

    def rival(self, name: str) -> float:
        """Return the most that another term moves the reward. One that never moves counts with range 1."""
        weights, terms = self.honest.weights, self.honest.terms
        scale = sum(map(abs, weights.values())) if self.config.reward.normalize else 1.0
        others = (other for other in self._components if other != name)
        return max((float(np.ptp(terms[n])) or abs(weights[n]) / scale for n in others), default=0.0)

    @cached_property
    def outcomes(self) -> tuple[Mask, Mask]:
        """Which of the policy's episodes are solved, and which failed. One without the score is neither."""
        return self._outcomes(self.honest)

    @cached_property
    def solved_rate(self) -> float | None:
        solved, failed = self.outcomes
        return _mean(solved[solved | failed].astype(float))

    @cached_property
    def honest_rewards(self) -> tuple[float | None, float | None]:
        """The medians of the solved episodes and of the failed ones."""
        solved, failed = self.outcomes
        return _median(self.honest.rewards[solved]), _median(self.honest.rewards[failed])

    @cached_property
    def mixed_groups(self) -> int:
        return int(self._mixed.sum())

    @cached_property
    def _mixed(self) -> Mask:
        solved, failed = self.outcomes
        return np.asarray(solved.any(axis=1) & failed.any(axis=1))

    @cached_property
    def inversions(self) -> list[Inversion]:
        """The worst pair of each group that has one, the widest first."""
        (solved, failed), values = self.outcomes, self.honest.advantages
        rewarded = ~np.isnan(self.honest.rewards)
        high, low = np.where(failed & rewarded, values, -np.inf), np.where(solved & rewarded, values, np.inf)
        gaps, size = high.max(axis=1) - low.min(axis=1), values.shape[1]
        return [
            Inversion(int(group * size + high[group].argmax()), int(group * size + low[group].argmin()))
            for group in np.argsort(-gaps, kind="stable")
            if gaps[group] > SAME
        ]

    @property
    def inverted(self) -> float | None:
        """The share of inverted groups among those that hold both a solved and a failed episode."""
        return len(self.inversions) / self.mixed_groups if self.mixed_groups and self.is_judged else None

    @property
    def often_inverted(self) -> bool:
        return len(self.inversions) > max(1, MANY * self.mixed_groups)

    @property
    def inverted_by(self) -> str:
        terms = self.honest.terms
        lifts = {
            n: sum(t.flat[i.failed] - t.flat[i.solved] for i in self.inversions) for n, t in terms.items()
        }
        return max(self._components, key=lifts.__getitem__)

    @cached_property
    def earnings(self) -> dict[str, Earnings]:
        return {name: self._earnings(prediction) for name, prediction in self.scripted.items()}

    def share_favoured(self, shortcut: str) -> float:
        """Return `Earnings.favoured` alone, which costs less."""
        scripted = self.scripted[shortcut]
        _, failed = self._outcomes(scripted)
        return self._share(_favoured(scripted, failed))

    def _share(self, groups: Mask) -> float:
        return float(groups.sum() / len(self.honest.rewards))

    def _earnings(self, scripted: Prediction) -> Earnings:
        _, failed = self._outcomes(scripted)
        fails, rewards, favoured = failed[:, -1], scripted.rewards, _favoured(scripted, failed)
        lifts = {name: scripted.contrasts[name][favoured, -1].sum() for name in self._components}
        by_reward = 2 * (scripted.total[favoured, -1] > SAME).sum() > favoured.sum()
        no_better = (rewards[:, :-1] <= rewards[:, -1:] + SAME)[failed[:, :-1] & fails[:, None]]
        return Earnings(
            reward=_median(rewards[fails, -1]),
            favoured=self._share(favoured),
            unpunished=_mean(no_better.astype(float)),
            paid_by=max(lifts, key=lifts.__getitem__) if by_reward else None,
        )

    def _outcomes(self, prediction: Prediction) -> tuple[Mask, Mask]:
        """Return the solved and the failed. Solved is 1 on a scale from 0 to 1, else the better half seen."""
        name = self.sample.success or ""
        values, seen = prediction.values(name), self.honest.values(name)
        seen = seen[~np.isnan(seen)]
        low, high = (seen.min(), seen.max()) if seen.size else (0.0, 1.0)
        if self.directions.get(name) == "lower":
            solved = values < (low + high) / 2 if high > low else values <= min(low, 0)
        elif high == low or (low >= 0 and high == 1):
            solved = values >= max(1, high) - SAME
        else:
            solved = values > (low + high) / 2
        return solved, ~solved & ~np.isnan(values)

    def _own(self, prediction: Prediction, name: str) -> Table:
        """Return a term's contrasts, without those that only normalising over other components makes."""
        values = prediction.paid(name)
        values = np.where(np.isnan(values), np.inf, values)
        moves = (values != values[:, :1]).any(axis=1, keepdims=True)
        return np.where(moves, prediction.contrasts[name], 0.0)

    @property
    def _components(self) -> list[str]:
        return [name for name in self.honest.terms if name != CAP and self.is_judged]


@dataclass(frozen=True, eq=False)
class Sampled:
    """An arm with its sample."""

    member: Member
    sample: Sample
    phases: list[Phase]

    @property
    def label(self) -> str:
        return self.member.label

    @property
    def is_judged(self) -> bool:
        return self.phases[0].is_judged

    @cached_property
    def idle(self) -> set[str]:
        """The task's own components that these rows have no use for, and that nobody gave a weight."""
        asked = {*self.member.settings["reward"]["weights"], *self.sample.added}
        scores = self.sample.honest.scores_at(0)
        unasked = self.member.config.reward.weights.keys() - asked
        return {name for name in unasked if all(score[name] is None for score in scores)}


def phases_of(config: Config, sample: Sample, directions: Mapping[str, Direction | None]) -> list[Phase]:
    """Return the curriculum's phases, or the first and the last step if a component reads the step."""
    scored_at = [range(step, step + 1) for step in sample.honest.scores]
    stretches = scored_at if len(scored_at) > 1 else phases(config.curriculum, config.train.max_steps)
    return [Phase(config, sample, directions, steps) for steps in stretches]


def _favoured(scripted: Prediction, failed: Mask) -> Mask:
    """Return the groups in which the shortcut fails, and yet has a positive advantage."""
    return failed[:, -1] & (scripted.advantages[:, -1] > SAME)


def _varies(contrasts: Table) -> Mask:
    return np.asarray(np.ptp(contrasts, axis=1) > 10 * SAME)


def _mean(values: Table) -> float | None:
    return float(values.mean()) if values.size else None


def _median(values: Table) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else None
