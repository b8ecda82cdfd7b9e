"""Seeds in stages: the rule that says, at each look, whether a comparison is over.

Adding seeds until p < 0.05 would give far more than 5% of false verdicts. So the level is split over fixed
looks, and again over the comparisons.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, TypeVar

from ablate.spec.config import LOOKS
from ablate.stats.effects import Difference

# They add up to 0.05 with the last look, so a study can go on to more seeds than it first allowed.
LEVELS = dict(zip(LOOKS, (0.0005, 0.002, 0.005, 0.0125, 0.025, 0.003, 0.002), strict=True))

Ending = Literal[
    "better",
    "worse",
    "equivalent",
    "too few questions",  # no number of seeds would decide it
    "too few seeds",
    "zero variance",  # at the last look
    "lost runs",  # an arm has lost half of its runs, or more
]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Look:
    seeds: int
    level: float
    difference: Difference


@dataclass(frozen=True)
class Course:
    """How far a comparison has come."""

    seeds: int  # that it asks for: those of the look that ended it, or of the look that it waits for
    ending: Ending | None = None
    look: Look | None = None  # the latest that was taken


@dataclass(frozen=True)
class Rule:
    margin: float | None  # without one, only `better` and `worse` end a comparison early
    seeds: Sequence[int]  # all that the study may run, in order
    comparisons: int
    sign: int = 1  # -1 where lower is better

    def level(self, seeds: int) -> float:
        return LEVELS[seeds] / self.comparisons

    def replay(
        self,
        arms: Sequence[Mapping[int, Result | None]],
        measure: Callable[[list[dict[int, Result]]], Difference],
    ) -> Course:
        """Take the looks in turn, as far as the results go. Each has the first seeds of every arm.

        Args:
            arms: Each arm's results by seed. None is a run that was lost, and no other seed takes its place.
                A run that has not ended is left out.
            measure: Returns the difference between the arms, given their results at one look.
        """
        look = None
        for count in (count for count in LOOKS if count <= len(self.seeds)):
            seeds = self.seeds[:count]
            if not all(seed in arm for arm in arms for seed in seeds):
                return Course(count, look=look)
            results = [{seed: arm[seed] for seed in seeds} for arm in arms]
            kept = [{seed: found for seed, found in arm.items() if found is not None} for arm in results]
            if 2 * min(map(len, kept)) <= count:
                return Course(count, "lost runs", look)
            look = Look(count, self.level(count), measure(kept))
            ending = self.ending(look)
            if ending:
                return Course(count, ending, look)
        raise AssertionError("the last look ends every comparison")

    def ending(self, look: Look) -> Ending | None:
        """Return how a comparison ends at this look, or None if it stays open."""
        found, is_last = look.difference, look.seeds == len(self.seeds)
        if not (found.seeds and found.seeds.variance):
            return "zero variance" if is_last else None
        if abs(found.delta) > found.half_width(look.level):
            return "better" if self.sign * found.delta > 0 else "worse"
        if self.margin and found.is_within(self.margin, look.level):
            return "equivalent"
        # The narrowest that an interval could get: with endless seeds, at the most generous level.
        z = NormalDist().inv_cdf(1 - max(LEVELS.values()) / self.comparisons / 2)
        widest_gap = max(self.margin or math.inf, abs(found.delta) + math.sqrt(found.seeds.variance))
        if z * math.sqrt(found.lasting) > widest_gap:
            return "too few questions"
        return "too few seeds" if is_last else None
