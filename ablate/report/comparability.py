"""Whether two arms' scores are on one scale. Arms whose scores are not get no verdict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ablate.dependencies.records import disagreements
from ablate.report.definitions import ONE_FUNCTION, scoring_differences, without_pass
from ablate.report.results import TRACE_FAULTS, ArmResults, RunResults
from ablate.report.units import listed
from ablate.scores.checkpoints import Evaluation
from ablate.scores.metrics import Metric
from ablate.spec.config import TaskConfig
from ablate.spec.ids import digest
from ablate.stats.significance import same

ONE_SCALE = "Write all scores on one scale, or write percentages with a % sign, and import again."
SCALE_RATIO = 10  # between scores up to 1 and scores above it, from which the latter look like percentages
_TRACES_COMPARED = 500
_EPISODE_KEYS = ("id", "sample", "prompt", "turns", "ending", "ranking")
# The common keys of a task. They change what is generated, or are compared by `scoring_differences`.
_KNOWN_KEYS = {*TaskConfig.model_fields, "_target_"} - {"column_types"}


@dataclass(frozen=True)
class Obstacle:
    code: str  # of its warning
    cause: str  # completes "they are not compared, since ..."
    fix: str


class Comparability:
    """Finds the obstacles between the arms of one table. It reads each evaluation's traces at most once."""

    def __init__(self) -> None:
        self._answers: dict[tuple[ArmResults, ArmResults, Metric], Obstacle | None] = {}
        self._episodes: dict[str, dict[str, dict[str, Any]]] = {}

    def obstacle(self, one: ArmResults, other: ArmResults, metric: Metric) -> Obstacle | None:
        """Return why the two arms cannot be compared on `metric`, or None if they can."""
        if one is not other and (one, other, metric) not in self._answers:
            self._answers[one, other, metric] = (
                _other_definition(one, other, metric)
                or _other_inputs([*one.runs, *other.runs])
                or self._other_scores(one, other, metric)
                or _other_scale(one, other, metric)
            )
        return self._answers.get((one, other, metric))

    def _other_scores(self, one: ArmResults, other: ArmResults, metric: Metric) -> Obstacle | None:
        """Find a key of the task that changes its scoring. It shows where one episode got two scores."""
        if metric.by_harness or not (one.setups and other.setups):
            return None
        ours, theirs = (side.setups[0].config.get("task", {}) for side in (one, other))
        keys = [key for key in ours | theirs if key not in _KNOWN_KEYS and ours.get(key) != theirs.get(key)]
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
                cause = f"the same answers get a different {base} under their {settings}"
                return Obstacle("different_scoring", cause, f"To compare them, {ONE_FUNCTION}.")
        return None

    def _scores_by_episode(self, evaluation: Evaluation) -> dict[str, dict[str, Any]]:
        path = str(evaluation.folder.path)
        if path not in self._episodes:
            scores = self._episodes[path] = {}
            with suppress(*TRACE_FAULTS, KeyError, AttributeError):  # an export may have left them out
                for trace in islice(evaluation.folder.traces(), _TRACES_COMPARED):
                    played = [trace.get(key) for key in _EPISODE_KEYS]
                    scores[digest(played)] = trace["components"] | trace["metrics"]
        return self._episodes[path]


def mixed_scales(runs: Sequence[RunResults], base: str, datasets: Sequence[str]) -> str | None:
    """Return a phrase that says so, if some runs' scores look like fractions and others like percentages."""
    if "%" in base:  # the header says that all are percentages
        return None
    # A run's largest score tells its scale, so one that collapsed from 40 to 0.4 is no fraction.
    tops = [
        max((checkpoint.scores.get(dataset, {}).get(base, 0) for checkpoint in results.history), default=0)
        for results in runs
        for dataset in datasets
    ]
    fraction = max((top for top in tops if 0 < top <= 1), default=None)
    percentage = max((top for top in tops if 1 < top <= 100), default=None)
    if fraction and percentage and percentage >= SCALE_RATIO * fraction:
        return f"seems to mix fractions ({fraction:g}) and percentages ({percentage:g})"
    return None


def _other_definition(one: ArmResults, other: ArmResults, metric: Metric) -> Obstacle | None:
    if metric.by_harness:
        return None
    # Where a config reads the seed, the arms are compared seed by seed.
    pairs = zip(one.setups, other.setups, strict=False)
    keys = dict.fromkeys(key for pair in pairs for key in scoring_differences(*pair, metric.base))
    if not keys:
        return None
    cause = f"their {metric.base} differs in {listed(keys)}"
    return Obstacle("different_scoring", cause, f"To compare them, {ONE_FUNCTION}.")


def _other_inputs(runs: list[RunResults]) -> Obstacle | None:
    """Find files that the user's code reads, and that were edited while the study ran."""
    names = disagreements([entry for results in runs for entry in results.used_in_training])
    names += disagreements([entry for results in runs for entry in results.used_in_evaluation])
    if not names:
        return None
    cause = f"{listed(dict.fromkeys(names))} changed while their runs were made"
    fix = "Run the study's command again, which redoes what is outdated."
    return Obstacle("different_inputs", cause, fix)


def _other_scale(one: ArmResults, other: ArmResults, metric: Metric) -> Obstacle | None:
    if one.setups or other.setups:  # one function made all of their scores
        return None
    for dataset in metric.datasets:
        mixture = mixed_scales([*one.runs, *other.runs], metric.base, [dataset])
        if mixture:
            return Obstacle("different_scales", f"their {metric.base} {mixture}", ONE_SCALE)
    return None


def _untrained(side: ArmResults, metric: Metric) -> Iterator[Evaluation]:
    """Yield the start policy's evaluations, or a probe's own."""
    for results in side.runs[:1]:
        for checkpoint in results.history[:1]:
            yield from metric.evaluations(checkpoint)
