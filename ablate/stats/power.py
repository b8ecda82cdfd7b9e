"""Power: how many seeds or questions it would take to detect a gap."""

from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean

from ablate.stats.effects import Sample, Term, combined, half_width, variance
from ablate.stats.significance import ALPHA

POWER = 0.8
MOST_SEEDS = 1000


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
