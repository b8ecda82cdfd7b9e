"""Whether two arms' scores are on one scale. Arms whose scores are not get no verdict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ablate.dependencies.records import disagreements
from ablate.report.collect import TRACE_FAULTS, Evaluation, RunResults
from ablate.report.definitions import ONE_FUNCTION, scoring_differences, without_pass
from ablate.report.metrics import Metric
from ablate.report.statistics import same
from ablate.report.units import listed
from ablate.spec.config import TaskConfig
from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Setup

SCALE_RATIO = 10  # between scores up to 1 and scores above it, from which the latter look like percentages
_TRACES_COMPARED = 500
# The common keys of a task. They change what is generated, or are compared by `scoring_differences`.
_KNOWN_KEYS = {*TaskConfig.model_fields, "_target_"} - {"column_types"}


@dataclass(frozen=True)
class Obstacle:
    code: str  # of its warning
    cause: str  # completes "they are not compared, since ..."
    fix: str

    @property
    def label(self) -> str:
        return self.code.replace("_", " ")


@dataclass(frozen=True)
class Side:
    arm: Arm
    runs: Sequence[RunResults]

    @property
    def setups(self) -> list[Setup]:
        """None where the arm was imported."""
        own = [results.run.setup for results in self.runs if results.run.setup]
        return own or ([self.arm.setup] if self.arm.setup else [])


class Comparability:
    """Answers for the arms of one table, and reads each evaluation's traces at most once."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = {side.arm.name: side for side in sides}
        self._answers: dict[tuple[str, str, Metric], Obstacle | None] = {}
        self._episodes: dict[str, dict[str, dict[str, Any]]] = {}

    def obstacle(self, arm: str, other: str, metric: Metric) -> Obstacle | None:
        """Why the two arms cannot be compared on `metric`, if they cannot."""
        if arm == other:
            return None
        if (arm, other, metric) not in self._answers:
            causes = (_other_definition, _other_inputs, self._other_scores, _other_scale)
            found = (cause(self._sides[arm], self._sides[other], metric) for cause in causes)
            self._answers[arm, other, metric] = next(filter(None, found), None)
        return self._answers[arm, other, metric]

    def _other_scores(self, one: Side, other: Side, metric: Metric) -> Obstacle | None:
        """A task's own key may change its scoring. That shows where one episode got two scores."""
        if not (one.setups and other.setups):
            return None
        ours, theirs = (side.setups[0].config.get("task", {}) for side in (one, other))
        keys = [
            key for key in {**ours, **theirs} if key not in _KNOWN_KEYS and ours.get(key) != theirs.get(key)
        ]
        if not keys:
            return None
        base = without_pass(metric.base)
        for first, second in zip(_untrained(one, metric), _untrained(other, metric), strict=False):
            if first.summary.metrics.get(base) == second.summary.metrics.get(base):
                continue
            scores, rivals = self._scores_by_episode(first), self._scores_by_episode(second)
            pairs = ((scores[key].get(base), rivals[key].get(base)) for key in scores.keys() & rivals.keys())
            if any(a != b and (a is None or b is None or not same(a, b)) for a, b in pairs):
                settings = listed(f"task.{key}" for key in keys)
                cause = f"the same answers get another {base} under their {settings}"
                return Obstacle("different_scoring", cause, f"To compare them, {ONE_FUNCTION}.")
        return None

    def _scores_by_episode(self, evaluation: Evaluation) -> dict[str, dict[str, Any]]:
        path = str(evaluation.folder.path)
        if path not in self._episodes:
            scores = self._episodes[path] = {}
            with suppress(*TRACE_FAULTS, KeyError, AttributeError):  # an export may have left them out
                for trace in islice(evaluation.folder.traces(), _TRACES_COMPARED):
                    played = [
                        trace.get(key) for key in ("id", "sample", "prompt", "turns", "ending", "ranking")
                    ]
                    scores[digest(played)] = trace["components"] | trace["metrics"]
        return self._episodes[path]


def mixed_scales(runs: Sequence[RunResults], metric: Metric) -> tuple[float, float] | None:
    """A score that looks like a fraction and one that looks like a percentage, if the runs have both."""
    if "%" in metric.base:  # the header says that all are percentages
        return None
    # A run's largest score tells its scale, so one that collapsed from 40 to 0.4 is no fraction.
    tops = [
        max(scores)
        for results in runs
        for dataset in metric.datasets
        if (scores := [v for c in results.history if (v := c.scores.get(dataset, {}).get(metric.base))])
    ]
    fraction = max((top for top in tops if 0 < top <= 1), default=None)
    percentage = max((top for top in tops if 1 < top <= 100), default=None)
    if fraction and percentage and percentage >= SCALE_RATIO * fraction:
        return fraction, percentage
    return None


def _other_definition(one: Side, other: Side, metric: Metric) -> Obstacle | None:
    # Where a config reads the seed, the arms are compared seed by seed.
    pairs = zip(one.setups, other.setups, strict=False)
    keys = dict.fromkeys(key for pair in pairs for key in scoring_differences(*pair, metric.base))
    if not keys:
        return None
    return Obstacle(
        "different_scoring",
        f"their {metric.base} differs in {listed(keys)}",
        f"To compare them, {ONE_FUNCTION}.",
    )


def _other_inputs(one: Side, other: Side, metric: Metric) -> Obstacle | None:
    """A file that the user's code reads may be edited while the study runs."""
    runs = [*one.runs, *other.runs]
    names = disagreements([entry for results in runs for entry in results.used_in_training])
    names += disagreements([entry for results in runs for entry in results.used_in_evaluation])
    if not names:
        return None
    cause = f"{listed(dict.fromkeys(names))} changed while their runs were made"
    return Obstacle(
        "different_inputs", cause, "Run the study's command again, which redoes what is outdated."
    )


def _other_scale(one: Side, other: Side, metric: Metric) -> Obstacle | None:
    if one.setups or other.setups:  # one function made all of their scores
        return None
    for dataset in metric.datasets:
        single = Metric(metric.name, metric.base, (dataset,), metric.direction)
        if found := mixed_scales([*one.runs, *other.runs], single):
            cause = (
                f"their {metric.base} seems to mix fractions ({found[0]:g}) and percentages ({found[1]:g})"
            )
            fix = "Write all on one scale, or percentages with a % sign, and import again."
            return Obstacle("different_scales", cause, fix)
    return None


def _untrained(side: Side, metric: Metric) -> Iterator[Evaluation]:
    """The start policy's evaluations, or a probe's own."""
    for results in side.runs[:1]:
        for checkpoint in results.history[:1]:
            yield from metric.evaluations(checkpoint)
