"""Tests of whether a difference counts. They import no NumPy or SciPy, since `ablate status` uses them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Literal

ALPHA, POWER = 0.05, 0.8
_ROUNDING = 1e-12  # relative; scores closer than this differ only by the order of a sum

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]


def verdict(improvement: float, p: float | None) -> Verdict | None:
    """Return the verdict on a difference that is positive where the arm is ahead. None without a p-value."""
    if p is None:
        return None
    if p >= ALPHA:
        return "inconclusive"
    return "better" if improvement > 0 else "worse"


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return the p-values after Holm's step-down correction. A None is no test, and stays None."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        highest = corrected[index] = min(1.0, max(highest, (len(ranked) - rank) * p))
    return corrected


def seeds_won(ours: Mapping[int, float], theirs: Mapping[int, float], sign: int) -> list[int]:
    """Return the shared seeds at which our score is higher, or lower if `sign` is -1. A tie is no win."""
    shared = [seed for seed in ours if seed in theirs and not same(ours[seed], theirs[seed])]
    return [seed for seed in shared if sign * (ours[seed] - theirs[seed]) > 0]


def clearly_above(high: Sequence[float], low: Sequence[float], errors: float) -> bool:
    """Return whether the mean of `high` is more than `errors` standard errors above that of `low`."""
    if min(len(high), len(low)) < 3:
        return False
    error = math.sqrt(variance(high) / len(high) + variance(low) / len(low))
    return fmean(high) - fmean(low) > errors * error + 1e-9


def rate_error(*rates: tuple[float, int]) -> float:
    """Return the standard error of a difference between rates, each given with its number of questions."""
    return math.sqrt(sum(rate * (1 - rate) / questions for rate, questions in rates))


def same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=1e-15)
