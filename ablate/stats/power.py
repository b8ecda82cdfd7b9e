"""How many seeds and questions it would take to decide a gap."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ablate.stats.effects import Difference, Sample, Term, combined, half_width, variance
from ablate.stats.significance import ALPHA, POWER

MOST_SEEDS = 1000
_FEW_SEEDS = 32  # up to here, seeds are taken to be easier to get than questions
_GROWTH = (1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)  # of the questions


@dataclass(frozen=True)
class Size:
    seeds: int  # for each arm
    growth: float = 1  # how many times as many questions as now


@dataclass(frozen=True)
class Pilot:
    """A comparison so far, from which one of another size is foreseen."""

    arm: Sample
    baseline: Sample
    found: Difference

    @property
    def seeds(self) -> int:
        return min(len(self.arm), len(self.baseline))

    def decides(self, gap: float, size: Size, level: float) -> bool:
        """Return whether going on to `size` gives a true `gap` its verdict in `POWER` of all studies."""
        found, kept = self.found, self.seeds / size.seeds
        seeds = combined([Term(spread / size.seeds, size.seeds - 1) for spread in self._spreads])
        noise = found.lasting + (found.questions.variance - found.lasting) * kept
        questions = Term(noise / size.growth, found.questions.degrees * size.growth)
        # The seeds so far stay in the mean, also where they fell short of the gap.
        expected = gap - kept * max(0.0, gap - abs(found.delta))
        to_come = Term(seeds.variance * (1 - kept), seeds.degrees)
        return expected >= half_width([seeds, questions], level) + half_width(
            [to_come, questions], 2 * (1 - POWER)
        )

    @cached_property
    def _spreads(self) -> list[float]:
        return [variance(self.arm), variance(self.baseline)]


def fixed_levels(tests: int) -> dict[int, float]:
    """Return the level at each number of seeds, for a study that tests once."""
    return dict.fromkeys(range(2, MOST_SEEDS + 1), ALPHA / tests)


def size_to_decide(gap: float, pilot: Pilot, levels: Mapping[int, float]) -> Size | None:
    """Return the smallest size at which a true `gap` gets its verdict in `POWER` of all studies.

    It asks for more questions only where seeds alone would be many, and over twice as many as with endless
    questions. It is None if no size would do.

    Args:
        levels: The numbers of seeds to choose from, in order, each with the level of its test.
    """

    def smallest(growth: float, most: float) -> Size | None:
        least = pilot.seeds + 1 if growth == 1 else pilot.seeds
        sizes = (Size(seeds, growth) for seeds in levels if least <= seeds <= most)
        return next((size for size in sizes if pilot.decides(gap, size, levels[size.seeds])), None)

    ideal = smallest(math.inf, math.inf)
    if ideal is None:
        return None
    with_more_questions = (smallest(growth, 2 * ideal.seeds) for growth in _GROWTH)
    return smallest(1, max(_FEW_SEEDS, 2 * ideal.seeds)) or next(filter(None, with_more_questions), None)
