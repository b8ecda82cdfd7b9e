"""How the weights change with the number of finished updates."""

from collections.abc import Mapping
from itertools import pairwise

from ablate.spec.config import CurriculumConfig, CurriculumPoint


def schedule(curriculum: CurriculumConfig) -> list[CurriculumPoint]:
    """Any curriculum as points, the first of them at step 0."""
    points = curriculum.points
    if curriculum.components and curriculum.steps:
        early = dict.fromkeys(curriculum.components, curriculum.factor)
        points = [CurriculumPoint(step=0, factors=early), CurriculumPoint(step=curriculum.steps)]
    return points if points and points[0].step == 0 else [CurriculumPoint(step=0), *points]


def weights_at(weights: Mapping[str, float], curriculum: CurriculumConfig, finished: int) -> dict[str, float]:
    """The weights for the update that follows `finished` updates: step `finished + 1` of the log."""
    points = schedule(curriculum)
    before = [point for point in points if point.step <= finished][-1]
    after = next((point for point in points if point.step > finished), None)

    def factor(name: str) -> float:
        held = before.factors.get(name, 1.0)
        if after is None or curriculum.interpolation == "step":
            return held
        travelled = (finished - before.step) / (after.step - before.step)
        return held + travelled * (after.factors.get(name, 1.0) - held)

    return {name: weight * factor(name) for name, weight in weights.items()}


def phases(curriculum: CurriculumConfig, max_steps: int) -> list[range]:
    """The run's stretches from one point of the schedule to the next, in finished updates."""
    starts = [point.step for point in schedule(curriculum) if point.step < max_steps]
    return [range(start, end) for start, end in pairwise([*starts, max_steps])]
