"""The steps at which the weights of several runs part."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import groupby, pairwise

from ablate.rewards.weights import schedule, weights_at
from ablate.spec.config import CurriculumConfig


@dataclass(frozen=True)
class Weighting:
    """A run's weights from its first step to its last."""

    weights: Mapping[str, float]
    curriculum: CurriculumConfig
    steps: int


@dataclass(frozen=True)
class Parting:
    """The runs at these places have the same weights for `step` updates, and not all for longer."""

    step: int
    places: list[int]


def partings(runs: Sequence[Weighting], updates_per_batch: int = 1) -> list[Parting]:
    """Return where each group of runs parts, earliest first. A run that ends parts from all others.

    A batch is weighted once for all of its updates, so runs part only where a batch begins.

    >>> late = CurriculumConfig(points=[{"step": 6, "factors": {"a": 2}}])
    >>> partings([Weighting({"a": 1}, CurriculumConfig(), 10), Weighting({"a": 1}, late, 10)])
    [Parting(step=6, places=[0, 1])]
    """
    found, together = [], [list(range(len(runs)))]
    ends = [run.steps - run.steps % updates_per_batch for run in runs]
    turns = merge(sorted(ends), *(_turns(run.curriculum, updates_per_batch) for run in runs))
    for step, _ in groupby(turns):
        groups, together = together, []
        for group in groups:
            alike: dict[Hashable, list[int]] = defaultdict(list)
            for place in group:
                run = runs[place]
                # As text, since 0.0 equals -0.0, and the log tells them apart.
                weights = repr(weights_at(run.weights, run.curriculum, step))
                alike[place if step >= ends[place] else weights].append(place)
            if step and len(alike) > 1:
                found.append(Parting(step, group))
            together += [places for places in alike.values() if len(places) > 1]
        if not together:
            break
    return found


def _turns(curriculum: CurriculumConfig, updates_per_batch: int) -> Iterator[int]:
    """Yield in order the steps that begin a batch whose weights may differ from those of the one before."""
    points = schedule(curriculum)
    for point, following in pairwise([*points, points[-1]]):
        first = point.step + -point.step % updates_per_batch
        yield first
        if curriculum.interpolation == "linear" and point.factors != following.factors:
            yield from range(first, following.step, updates_per_batch)
