"""Effects with their intervals and power, under two sources of noise: the seeds and the questions."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit  # scipy.stats takes a second longer to import

from ablate.stats.significance import ALPHA, POWER, same

_SMALLEST_P = 1e-100

Sample = Sequence[float]
MOST_SEEDS = 1000


class Term(NamedTuple):
    """One independent part of a difference's variance."""

    variance: float
    degrees: float


@dataclass(frozen=True)
class Estimate:
    """A difference. Its 95% interval and p-value are None where the noise cannot be estimated."""

    delta: float
    ci: tuple[float, float] | None = None
    p: float | None = None


def contrast(plus: Sequence[Sample], minus: Sequence[Sample], questions: Sequence[Term] = ()) -> Estimate:
    """Estimate the unweighted mean of the arms in `plus`, minus that of the arms in `minus`.

    An arm is its scores by seed. `contrast([arm], [baseline])` at equal n is Welch's test.
    """
    high, low = fmean(map(fmean, plus)), fmean(map(fmean, minus))
    delta = 0.0 if same(high, low) else high - low
    if any(len(sample) < 2 for sample in (*plus, *minus)):
        return Estimate(delta)
    parts = [Term(variance(s) / len(s) / len(side) ** 2, len(s) - 1) for side in (plus, minus) for s in side]
    seeds = combined(parts)
    sizes = {len(sample) for sample in (*plus, *minus)}
    if len(sizes) > 1:  # two seeds that happen to agree would borrow the larger arm's degrees of freedom
        seeds = Term(seeds.variance, min(sizes) - 1)
    return _estimate(delta, [seeds, combined(questions)])


def gain(changes: Sample, questions: Sequence[Term] = ()) -> Estimate:
    """Estimate the mean of the seeds' changes from their start. With one seed, only the questions count."""
    sources = [combined(questions)]
    if len(changes) > 1:
        sources.append(Term(variance(changes) / len(changes), len(changes) - 1))
    return _estimate(fmean(changes), sources)


def relative(delta: float, reference: float) -> float | None:
    return delta / reference if reference > 0 else None


def exact_mean(values: Sample) -> float:
    """Return the mean. Equal values give exactly that value, however many there are."""
    return values[0] if len(set(values)) == 1 else fmean(values)


def variance(values: Sample) -> float:
    if same(min(values), max(values)):
        return 0.0
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def half_width(sources: Sequence[Term], level: float) -> float:
    """Return half of the interval at `level` (0.05 for 95%). Each source of noise has its own quantile."""
    return math.hypot(*(stdtrit(s.degrees, level / 2) * math.sqrt(s.variance) for s in sources if s.variance))


def combined(terms: Sequence[Term]) -> Term:
    """Return the sum of the terms, with Satterthwaite's degrees of freedom."""
    total = math.fsum(term.variance for term in terms)
    if not total:
        return Term(0.0, math.inf)
    return Term(total, 1 / math.fsum((term.variance / total) ** 2 / term.degrees for term in terms))


def question_terms(differences: Sequence[Sample]) -> list[Term]:
    """Return the noise of the questions (the term q), from each benchmark's `question_gaps`."""
    count = len(differences)
    return [Term(variance(d) / len(d) / count**2, len(d) - 1) for d in differences if len(d) > 1]


def question_gaps(plus: Sequence[ArrayLike], minus: Sequence[ArrayLike]) -> list[float]:
    """Return each question's difference between two sets of arms. An arm is a matrix, seeds by questions."""
    high, low = (np.mean([np.asarray(arm).mean(axis=0) for arm in side], axis=0) for side in (plus, minus))
    gaps = high - low
    return list(map(float, gaps[np.isfinite(gaps)].round(12)))


def _estimate(delta: float, sources: Sequence[Term]) -> Estimate:
    sources = [source for source in sources if source.variance]
    if not sources:
        return Estimate(delta)
    margin = half_width(sources, ALPHA)
    return Estimate(delta, (delta - margin, delta + margin), _p_value(abs(delta), sources))


def _p_value(gap: float, sources: Sequence[Term]) -> float:
    """Return the level at which the interval just reaches 0."""
    # It lies between the levels that the sources' degrees of freedom would each give to the whole variance.
    t = gap / math.sqrt(math.fsum(source.variance for source in sources))
    bounds = [max(2 * float(stdtr(source.degrees, -t)), _SMALLEST_P) for source in sources]
    low, high = min(bounds), max(bounds)
    while not math.isclose(low, high, rel_tol=1e-9):
        middle = math.sqrt(low * high)
        if half_width(sources, middle) > gap:
            low = middle
        else:
            high = middle
    return high


def seeds_needed(arm: Sample, baseline: Sample, questions: Sequence[Term], tests: int) -> int | None:
    """Return how many seeds per arm would detect the observed gap, as one of `tests` comparisons.

    Return None if `MOST_SEEDS` would not.
    """
    gap, spreads = abs(fmean(arm) - fmean(baseline)), (variance(arm), variance(baseline))

    def enough(n: int) -> bool:
        seeds = combined([Term(spread / n, n - 1) for spread in spreads])
        return _detectable(gap, [seeds, combined(questions)], tests)

    counts = range(min(len(arm), len(baseline)) + 1, MOST_SEEDS + 1)
    index = bisect_left(counts, True, key=enough)
    return counts[index] if index < len(counts) else None


def questions_too_few(gap: float, questions: Sequence[Term], tests: int) -> bool:
    """Return whether the noise of the questions alone hides a gap, however many seeds are run."""
    noise = combined(questions)
    return bool(gap and noise.variance) and not _detectable(abs(gap), [noise], tests)


def _detectable(gap: float, sources: Sequence[Term], tests: int) -> bool:
    """Return whether a true `gap` would be significant in `POWER` of all studies."""
    return gap >= half_width(sources, ALPHA / tests) + half_width(sources, 2 * (1 - POWER))
