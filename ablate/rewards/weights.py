"""From named components to one reward."""

import math
from collections.abc import Mapping

from ablate.spec.config import RewardConfig

Scores = dict[str, float | None]

CAP = "cap"  # the score by which a task limits the total under `reward.caps`


def total_reward(scores: Scores, weights: Mapping[str, float], reward: RewardConfig) -> float | None:
    """Σ w·c over the components that apply, or None if there is nothing to sum.

    >>> total_reward({"a": 1.0, "b": 0.0, "c": None}, {"a": 3, "b": 1, "c": 9}, RewardConfig(normalize=True))
    0.75
    """
    terms = [(weight, value) for name, weight in weights.items() if (value := scores[name]) is not None]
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
