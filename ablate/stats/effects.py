"""Effects with their intervals, under two sources of noise: the seeds and the questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit  # scipy.stats takes a second longer to import

from ablate.stats.significance import ALPHA, same

_SMALLEST_P = 1e-100

Sample = Sequence[float]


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


@dataclass(frozen=True)
class Difference:
    """A difference between arms, with its noise."""

    delta: float
    seeds: Term | None  # S; None if an arm has one seed
    questions: Term  # q
    lasting: float = 0.0  # the part of q that only more questions remove

    def half_width(self, level: float) -> float:
        assert self.seeds
        return half_width([self.seeds, self.questions], level)

    def interval(self, level: float) -> tuple[float, float]:
        half = self.half_width(level)
        return self.delta - half, self.delta + half

    def is_within(self, margin: float, level: float) -> bool:
        """Return whether the interval at `level` lies within ± `margin`."""
        return abs(self.delta) + self.half_width(level) <= margin

    def times(self, factor: float) -> "Difference":
        seeds = self.seeds and Term(self.seeds.variance * factor**2, self.seeds.degrees)
        questions = Term(self.questions.variance * factor**2, self.questions.degrees)
        return Difference(self.delta * factor, seeds, questions, self.lasting * factor**2)

    def estimate(self) -> Estimate:
        return _estimate(self.delta, [self.seeds, self.questions] if self.seeds else [])


def difference(
    plus: Sequence[Sample],
    minus: Sequence[Sample],
    questions: Sequence[Term] = (),
    single: float | None = None,
) -> Difference:
    """Return the unweighted mean of the arms in `plus`, minus that of the arms in `minus`.

    Args:
        plus, minus: Each arm's scores by seed.
        questions: The noise of the questions, from `question_terms`.
        single: What that noise comes to between single seeds, on average.
    """
    high, low = fmean(map(fmean, plus)), fmean(map(fmean, minus))
    delta, noise = 0.0 if same(high, low) else high - low, combined(questions)
    sizes = [len(sample) for sample in (*plus, *minus)]
    if min(sizes) < 2:
        return Difference(delta, None, noise)
    parts = [Term(variance(s) / len(s) / len(side) ** 2, len(s) - 1) for side in (plus, minus) for s in side]
    seeds = combined(parts)
    if len(set(sizes)) > 1:  # two seeds that happen to agree would borrow the larger arm's degrees of freedom
        seeds = Term(seeds.variance, min(sizes) - 1)
    n = len(sizes) / math.fsum(1 / size for size in sizes)
    lasting = 0.0 if single is None else max(0.0, (n * noise.variance - single) / (n - 1))
    return Difference(delta, seeds, noise, min(lasting, noise.variance))


def contrast(plus: Sequence[Sample], minus: Sequence[Sample], questions: Sequence[Term] = ()) -> Estimate:
    """Return a `difference` with its 95% interval. For two arms at equal n, this is Welch's test."""
    return difference(plus, minus, questions).estimate()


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


def question_terms(differences: Sequence[ArrayLike]) -> list[Term]:
    """Return the noise of the questions (the term q), from each benchmark's `question_gaps`."""
    count = len(differences)
    gaps = (d for d in map(np.asarray, differences) if len(d) > 1)
    return [Term(float(d.var(ddof=1)) / len(d) / count**2 if np.ptp(d) else 0.0, len(d) - 1) for d in gaps]


def question_gaps(plus: Sequence[ArrayLike], minus: Sequence[ArrayLike]) -> NDArray[np.float64]:
    """Return each question's difference between two sets of arms. An arm is a matrix, seeds by questions."""
    high, low = (np.mean([np.asarray(arm).mean(axis=0) for arm in side], axis=0) for side in (plus, minus))
    gaps: NDArray[np.float64] = high - low
    return gaps[np.isfinite(gaps)].round(12)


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
