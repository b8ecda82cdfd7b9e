"""How alike the advantages of arms are, on the same episodes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ablate.check.measures import Sampled
from ablate.check.prediction import Table
from ablate.planning.lint import equivalence
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.rewards.weights import phases
from ablate.spec.plan import Finding

NEAR_DUPLICATE = 0.995
_SEEN_IN_ADVANTAGES = ("reward", "curriculum", "advantage", "task")


@dataclass(frozen=True)
class Similarity:
    arms: Sequence[Sampled]
    cosines: Table  # NaN where two arms have different episodes, or one has no advantages


def similarity(arms: Sequence[Sampled]) -> Similarity:
    """Return the cosine between the advantages of each two arms that play the same episodes."""
    cosines = np.full((len(arms), len(arms)), np.nan)
    places = grouped((arm.sample.fingerprint, place) for place, arm in enumerate(arms))
    for members in places.values():
        cosines[np.ix_(members, members)] = _cosines([arms[place] for place in members])
    return Similarity(arms, cosines)


def _cosines(arms: Sequence[Sampled]) -> Table:
    """Return the mean cosines over the shortest run, taken between the points of the curricula."""
    configs = [arm.member.config for arm in arms]
    end = min(config.train.max_steps for config in configs)
    starts = {phase.start for config in configs for phase in phases(config.curriculum, end)}
    starts |= {end // 2 for arm in arms if len(arm.sample.honest.scores) > 1}
    total, counted = np.zeros((len(arms), len(arms))), np.zeros((len(arms), len(arms)))
    for first, last in pairwise([*sorted(starts), end]):
        vectors = np.array([_advantages_at(arm, (first + last - 1) // 2).ravel() for arm in arms])
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        units, moving = vectors / np.where(norms, norms, 1.0), norms > 0
        total += (last - first) * units @ units.T
        counted += (last - first) * (moving | moving.T)
    moves = counted.diagonal() > 0
    return np.where(np.outer(moves, moves), total / np.maximum(counted, 1), np.nan)


def _advantages_at(arm: Sampled, step: int) -> Table:
    wanted = replace(arm.phases[0].honest, step=step)
    for known in (phase.honest for phase in arm.phases):
        same_scores = known.groups.scores_at(known.step) is known.groups.scores_at(step)
        if known.weights == wanted.weights and same_scores:
            return known.advantages
    return wanted.advantages


def near_duplicates(alike: Similarity) -> Iterator[Finding]:
    """Find sets of arms whose advantages are all alike, and that differ in nothing else."""
    sets: dict[str, list[list[int]]] = defaultdict(list)
    distinct = {arm.member.training_key: place for place, arm in reversed(list(enumerate(alike.arms)))}
    for place in sorted(place for place in distinct.values() if alike.arms[place].is_judged):
        rivals = sets[_all_else(alike.arms[place])]
        joined = next((s for s in rivals if (alike.cosines[place, s] >= NEAR_DUPLICATE).all()), None)
        if joined is None:
            rivals.append([place])
        else:
            joined.append(place)
    for members in (members for rivals in sets.values() for members in rivals if len(members) > 1):
        labels = [alike.arms[place].label for place in members]
        least = rounded_down(alike.cosines[np.ix_(members, members)].min())
        or_more = " or more" if len(members) > 2 else ""
        yield Finding(
            code="near_duplicate_arms",
            arms=labels,
            message=f"at the start policy {listed(labels)} give almost the same advantages (cosine "
            f"{least:.3f}{or_more}), so the seeds may differ more than these arms do; keep one arm, or "
            "make their rewards differ more",
        )


def rounded_down(cosine: float) -> float:
    """Round down to three places, so that 1 stands for arms that really are the same."""
    return math.floor(1000 * cosine + 1e-6) / 1000


def _all_else(arm: Sampled) -> str:
    config, choices = arm.member.config, equivalence.choices(arm.member.frozen)
    others = {name: key for name, key in choices.items() if name.partition(".")[0] not in _SEEN_IN_ADVANTAGES}
    return repr([sorted(others.items()), config.curriculum.order_by, config.eval])
