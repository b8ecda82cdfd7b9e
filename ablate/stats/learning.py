"""How fast a run learns, as numbers from its curve: its score at each evaluated step."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ablate.stats.significance import same

Curve = Mapping[int, float]


def mean_score(curve: Curve) -> float:
    """Return the area under a curve of two points or more, by trapezoids, divided by the steps it spans."""
    steps = sorted(curve)
    area = math.fsum((curve[a] + curve[b]) / 2 * (b - a) for a, b in pairwise(steps))
    return area / (steps[-1] - steps[0])


def first_step_at(curve: Curve, threshold: float, sign: int) -> int | None:
    """Return the first step with a score of `threshold` or more (less if `sign` is -1), or None."""
    reached = (step for step, y in curve.items() if sign * (y - threshold) > 0 or same(y, threshold))
    return min(reached, default=None)


def restricted(steps: Sequence[int | None], end: int) -> list[float]:
    """Return the steps to a threshold, with `end` for each run that has not reached it by then.

    All runs are watched until `end`. The mean of these values is then the restricted mean, the area under
    Kaplan and Meier's curve, and they are independent, so two arms compare as any scores do.
    """
    return [float(end if step is None else step) for step in steps]
