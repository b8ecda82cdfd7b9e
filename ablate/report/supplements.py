"""What a task adds to the report, from data stored with its evaluations: reference rows and charts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.scores.checkpoints import Checkpoint
from ablate.scores.metrics import Metric
from ablate.stats.effects import exact_mean
from ablate.store.cells import CellSummary, Chart, Point

T = TypeVar("T")
U = TypeVar("U")

Policies = Mapping[str, Sequence[Checkpoint]]  # each one's checkpoint at every seed


@dataclass(frozen=True)
class Reference:
    """The scores of a method that is no model, such as a majority vote. It is shown, and never tested."""

    name: str
    scores: dict[str, float]  # by the table's names of metrics
    arms: list[str]  # empty, unless the arms differ in it

    @property
    def label(self) -> str:
        return _label(self.name, self.arms)


@dataclass(frozen=True)
class MergedChart:
    """One of a task's charts on one benchmark, for all policies."""

    name: str
    dataset: str
    title: str
    x: str
    y: str
    policies: dict[str, list[Point]]  # means over seeds
    seeds: dict[str, list[list[Point]]]
    references: dict[str, list[Point]]


def references(arms: Policies, metrics: Collection[Metric]) -> list[Reference]:
    """Return the task's reference rows, averaged over seeds. Arms that disagree on one each get a row."""
    values: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    for arm, checkpoints in arms.items():
        for checkpoint in checkpoints:
            for name, scores in _reference_scores(checkpoint).items():
                for metric in metrics:
                    value = metric.within(scores)
                    if value is not None:
                        values[name][arm].setdefault(metric.name, []).append(value)
    return [
        Reference(name, scores, owners)
        for name, by_arm in values.items()
        for scores, owners in _variants(by_arm, lambda seeds: {m: exact_mean(v) for m, v in seeds.items()})
    ]


def charts(policies: Policies, datasets: Iterable[str]) -> list[MergedChart]:
    """Return each of the task's charts on each benchmark, with all policies in it."""
    merged = []
    for dataset in datasets:
        found = grouped(
            (name, (policy, chart))
            for policy, checkpoints in policies.items()
            for summary in summaries(checkpoints, dataset)
            for name, chart in summary.charts.items()
        )
        merged += [_merge(name, dataset, drawn) for name, drawn in found.items()]
    return merged


def summaries(checkpoints: Iterable[Checkpoint], dataset: str) -> list[CellSummary]:
    return [e.summary for checkpoint in checkpoints for e in checkpoint.evaluations.get(dataset, [])]


def _reference_scores(checkpoint: Checkpoint) -> dict[str, dict[str, dict[str, float]]]:
    """Return a checkpoint's reference scores, by reference and then by benchmark."""
    scores: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for dataset, (evaluation, *_) in checkpoint.evaluations.items():
        for name, values in evaluation.summary.references.items():
            scores[name][dataset] = {metric: value for metric, value in values.items() if value is not None}
    return scores


def _merge(name: str, dataset: str, drawn: list[tuple[str, Chart]]) -> MergedChart:
    _, first = drawn[0]
    seeds = grouped((policy, chart.points) for policy, chart in drawn)
    lines = grouped((key, (policy, line)) for policy, c in drawn for key, line in c.references.items())
    shared = {
        _label(reference, owners): points
        for reference, owned in lines.items()
        for points, owners in _variants(grouped(owned), _mean_line)
    }
    means = {policy: _mean_line(found) for policy, found in seeds.items()}
    return MergedChart(name, dataset, first.title, first.x, first.y, means, seeds, shared)


def _mean_line(seeds: list[list[Point]]) -> list[Point]:
    """Average the seeds' lines at each x that some seed has. Single points are averaged in x too."""
    if all(len(points) == 1 for points in seeds):
        return [(exact_mean([x for ((x, _),) in seeds]), exact_mean([y for ((_, y),) in seeds]))]
    heights = grouped(point for points in seeds for point in points)
    return [(x, exact_mean(heights[x])) for x in sorted(heights)]


def _variants(by_arm: Mapping[str, T], over_seeds: Callable[[T], U]) -> list[tuple[U, list[str]]]:
    """Return the distinct values, each with the arms that have it. A value that all share names no arm."""
    values = {arm: over_seeds(seeds) for arm, seeds in by_arm.items()}
    found = list(values.values())
    groups = grouped((found.index(value), arm) for arm, value in values.items())
    return [(found[first], arms if len(groups) > 1 else []) for first, arms in groups.items()]


def _label(name: str, arms: list[str]) -> str:
    return f"{name} (for {listed(arms, most=2)})" if arms else name
