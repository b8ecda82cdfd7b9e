"""Intervals, tests and power. `docs/reading-the-table.md` gives the formulas."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtr, stdtrit  # scipy.stats takes a second longer to import

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
_SMALLEST_P = 1e-100
_ROUNDING = 1e-12  # relative; scores closer than this differ only by the order of a sum

Sample = Sequence[float]


class Term(NamedTuple):
    """One independent part of a difference's variance."""

    variance: float
    degrees: float


@dataclass(frozen=True)
class Estimate:
    delta: float
    ci: tuple[float, float] | None = None
    p: float | None = None


def same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=1e-15)


def variance(values: Sample) -> float:
    if same(min(values), max(values)):
        return 0.0
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def difference(arm: Sample, baseline: Sample, questions: Sequence[Term] = ()) -> Estimate:
    """Arm minus baseline, from their scores by seed. At equal n and no `questions`, Welch's test."""
    return contrast([arm], [baseline], questions)


def contrast(plus: Sequence[Sample], minus: Sequence[Sample], questions: Sequence[Term] = ()) -> Estimate:
    """The unweighted mean of the arms in `plus`, minus that of the arms in `minus`."""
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
    """The mean of each seed's change from its start policy. With one seed, only the questions count."""
    sources = [combined(questions)]
    if len(changes) > 1:
        sources.append(Term(variance(changes) / len(changes), len(changes) - 1))
    return _estimate(fmean(changes), sources)


def half_width(sources: Sequence[Term], level: float) -> float:
    """Half of the interval at `level`, which is 0.05 for 95%. Each source of noise has its own quantile."""
    return math.hypot(*(stdtrit(s.degrees, level / 2) * math.sqrt(s.variance) for s in sources if s.variance))


def _estimate(delta: float, sources: Sequence[Term]) -> Estimate:
    sources = [source for source in sources if source.variance]
    if not sources:
        return Estimate(delta)
    margin = half_width(sources, ALPHA)
    return Estimate(delta, (delta - margin, delta + margin), _p_value(abs(delta), sources))


def _p_value(gap: float, sources: Sequence[Term]) -> float:
    """The level at which the interval just reaches 0."""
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


def combined(terms: Sequence[Term]) -> Term:
    """Their sum, with Satterthwaite's degrees of freedom."""
    total = math.fsum(term.variance for term in terms)
    if not total:
        return Term(0.0, math.inf)
    return Term(total, 1 / math.fsum((term.variance / total) ** 2 / term.degrees for term in terms))


def question_terms(differences: Sequence[Sample]) -> list[Term]:
    """The term q, from each benchmark's per-question differences between two arms' seed means."""
    count = len(differences)
    return [Term(variance(d) / len(d) / count**2, len(d) - 1) for d in differences if len(d) > 1]


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction over the tests that could be made."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        highest = corrected[index] = min(1.0, max(highest, (len(ranked) - rank) * p))
    return corrected


def seeds_needed(arm: Sample, baseline: Sample, questions: Sequence[Term], tests: int) -> int | None:
    """Seeds an arm that would detect the observed gap at 80% power, as one of `tests` comparisons.

    None if `MOST_SEEDS` would not.
    """
    gap, spreads = abs(fmean(arm) - fmean(baseline)), (variance(arm), variance(baseline))

    def enough(n: int) -> bool:
        seeds = combined([Term(spread / n, n - 1) for spread in spreads])
        return _detectable(gap, [seeds, combined(questions)], tests)

    counts = range(min(len(arm), len(baseline)) + 1, MOST_SEEDS + 1)
    index = bisect_left(counts, True, key=enough)
    return counts[index] if index < len(counts) else None


def questions_too_few(gap: float, questions: Sequence[Term], tests: int) -> bool:
    """Whether the questions alone hide a gap, however many seeds are run."""
    return bool(gap and combined(questions).variance) and not _detectable(
        abs(gap), [combined(questions)], tests
    )


def _detectable(gap: float, sources: Sequence[Term], tests: int) -> bool:
    """Whether the estimate of a true `gap` would lie beyond the interval's half in `POWER` of all studies."""
    return gap >= half_width(sources, ALPHA / tests) + half_width(sources, 2 * (1 - POWER))
