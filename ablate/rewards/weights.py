"""From named components to one reward, with weights that follow the curriculum."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ablate.spec.config import CurriculumConfig, CurriculumPoint, Gate, RewardConfig

Scores = dict[str, float | None]
_SAME_REWARD = 1e-9  # closer rewards differ by rounding alone
CAP = "cap"  # the score by which a task limits the total under `reward.caps`


def total_reward(scores: Scores, weights: Mapping[str, float], reward: RewardConfig) -> float | None:
    """Return the weighted sum of the components that apply, or None if there is nothing to sum.

    >>> total_reward({"a": 1.0, "b": 0.0, "c": None}, {"a": 3, "b": 1, "c": 9}, RewardConfig(normalize=True))
    0.75
    """
    pairs = ((weight, scores[name]) for name, weight in weights.items())
    terms = [(weight, value) for weight, value in pairs if value is not None]
    if not terms or (any(weights.values()) and not any(weight for weight, _ in terms)):
        return None
    total = math.fsum(weight * value for weight, value in terms)  # exact, so the keys' order has no say
    if reward.normalize:
        scale = math.fsum(abs(weight) for weight, _ in terms)
        if not scale:
            return None
        total /= scale
    cap = scores.get(CAP) if reward.caps else None
    return total if cap is None else min(total, cap)


def varies(values: Sequence[float | None]) -> bool:
    """Return whether a group's known rewards or scores differ."""
    known = [value for value in values if value is not None]
    return bool(known) and max(known) - min(known) >= _SAME_REWARD


def gated(scores: Scores, reward: RewardConfig) -> Scores:
    """Return the scores as they are paid. Each gate goes by what was scored, and not by another gate."""

    def is_closed(gate: Gate) -> bool:
        value = scores.get(gate.by)
        return value is None or value < gate.at_least

    closed = (name for name, gate in reward.gates.items() if scores.get(name) is not None and is_closed(gate))
    return scores | dict.fromkeys(closed, 0.0)


def schedule(curriculum: CurriculumConfig) -> list[CurriculumPoint]:
    """Return any curriculum as points, the first of them at step 0."""
    points = curriculum.points
    if curriculum.components and curriculum.steps:
        early = dict.fromkeys(curriculum.components, curriculum.factor)
        points = [CurriculumPoint(step=0, factors=early), CurriculumPoint(step=curriculum.steps)]
    return points if points and points[0].step == 0 else [CurriculumPoint(step=0), *points]


def weights_at(weights: Mapping[str, float], curriculum: CurriculumConfig, finished: int) -> dict[str, float]:
    """Return the weights for the update that follows `finished` updates: step `finished + 1` of the log."""
    points = schedule(curriculum)
    before = [point for point in points if point.step <= finished][-1]
    after = next((point for point in points if point.step > finished), None)

    def factor(name: str) -> float:
        held = before.factors.get(name, 1.0)
        if after is None or curriculum.interpolation == "step":
            return held
        travelled = (finished - before.step) / (after.step - before.step)
        return held + travelled * (after.factors.get(name, 1.0) - held)

    return {name: weight * factor(name) for name, weight in weights.items()}


def phases(curriculum: CurriculumConfig, max_steps: int) -> list[range]:
    """Return the run's stretches from one point of the schedule to the next, in finished updates."""
    starts = [point.step for point in schedule(curriculum) if point.step < max_steps]
    return [range(start, end) for start, end in pairwise([*starts, max_steps])]
