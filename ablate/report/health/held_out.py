"""What a run's held-out scores show."""

import math
from dataclasses import dataclass

from ablate.report.collect import RunResults
from ablate.report.health.flag import Flag
from ablate.report.health.training import LASTING, clearly_above, steady_rewards
from ablate.report.metrics import Metric

SMALLEST_FALL = 0.05  # where the number of questions cannot say what noise is


@dataclass(frozen=True)
class _Point:
    step: int
    score: float
    merit: float  # the score, turned so that higher is better
    questions: int | None


def held_out_flags(results: RunResults, metric: Metric) -> list[Flag]:
    points = _points(results, metric)
    if len(points) < 2 or metric.direction is None:
        return []
    flags = [_collapse(points, metric.name), _reward_hacking(points, results, metric.name)]
    return [flag for flag in flags if flag]


def _points(results: RunResults, metric: Metric) -> list[_Point]:
    curve = metric.curve(results.history)
    ceiling = 1 if metric.sign < 0 and all(0 <= score <= 1 for score in curve.values()) else 0
    points = []
    for checkpoint in results.history:
        if (score := curve.get(checkpoint.step)) is not None:
            questions = sum(e.summary.n or 0 for e in metric.evaluations(checkpoint))
            points.append(_Point(checkpoint.step, score, ceiling + metric.sign * score, questions or None))
    return points


def _fell(peak: _Point, later: _Point) -> bool:
    """Whether `later` is worse by more than the choice of questions explains."""
    fall = peak.merit - later.merit
    if peak.questions and later.questions and 0 <= later.merit <= peak.merit <= 1:
        spread = (
            peak.merit * (1 - peak.merit) / peak.questions + later.merit * (1 - later.merit) / later.questions
        )
        return fall > max(3 * math.sqrt(spread), 0.01)
    return fall > max(SMALLEST_FALL, 0.1 * abs(peak.merit))


def _collapse(points: list[_Point], name: str) -> Flag | None:
    """Half of the best score so far is lost, for two checkpoints in a row or at the end."""
    peak = points[0]
    for index, point in enumerate(points):
        peak = max(point, peak, key=lambda p: p.merit)
        if peak.merit > 0 and all(
            p.merit < peak.merit / 2 and _fell(peak, p) for p in points[index : index + 2]
        ):
            return Flag("collapse", point.step, _decline(peak, point, name))
    return None


def _reward_hacking(points: list[_Point], results: RunResults, name: str) -> Flag | None:
    peak, last = max(reversed(points), key=lambda p: p.merit), points[-1]
    if not _fell(peak, last):
        return None
    rewards = [reward for step, reward in steady_rewards(results.training) if peak.step <= step <= last.step]
    size = min(len(rewards) // 2, max(LASTING, len(rewards) // 4))
    if not size or not clearly_above(rewards[-size:], rewards[:size], errors=3):
        return None
    return Flag("reward_hacking", peak.step, f"{_decline(peak, last, name)} while its training reward rose")


def _decline(peak: _Point, low: _Point, name: str) -> str:
    verb = "fell" if low.score < peak.score else "rose"
    return f"{verb} from {name} {peak.score:.3f} at step {peak.step} to {low.score:.3f} at step {low.step}"
