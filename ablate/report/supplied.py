"""What a task adds to the report, from data stored with its evaluations: reference rows and charts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from ablate.report.metrics import Metric
from ablate.report.results import Checkpoint
from ablate.report.units import listed
from ablate.store.cells import Chart, Point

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


def references(arms: Policies, metrics: Iterable[Metric]) -> list[Reference]:
    values: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    metrics = list(metrics)
    for arm, checkpoints in arms.items():
        for checkpoint in checkpoints:
            for name, scores in _reference_scores(checkpoint).items():
                for metric in metrics:
                    if (value := metric.within(scores)) is not None:
                        values[name][arm].setdefault(metric.name, []).append(value)
    return [
        Reference(name, scores, owners)
        for name, by_arm in values.items()
        for scores, owners in _variants(by_arm, lambda seeds: {m: _mean(v) for m, v in seeds.items()})
    ]


def charts(policies: Policies, datasets: Iterable[str]) -> list[MergedChart]:
    merged = []
    for dataset in datasets:
        found: dict[str, dict[str, list[Chart]]] = defaultdict(lambda: defaultdict(list))
        for policy, checkpoints in policies.items():
            for evaluation in (e for c in checkpoints for e in c.evaluations.get(dataset, [])):
                for name, chart in evaluation.summary.charts.items():
                    found[name][policy].append(chart)
        merged += [_merge(name, dataset, by_policy) for name, by_policy in found.items()]
    return merged


def _reference_scores(checkpoint: Checkpoint) -> dict[str, dict[str, dict[str, float]]]:
    """By reference and benchmark."""
    scores: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for dataset, (evaluation, *_) in checkpoint.evaluations.items():
        for name, values in evaluation.summary.references.items():
            scores[name][dataset] = {metric: value for metric, value in values.items() if value is not None}
    return scores


def _merge(name: str, dataset: str, by_policy: Mapping[str, list[Chart]]) -> MergedChart:
    first = next(iter(by_policy.values()))[0]
    seeds = {policy: [chart.points for chart in found] for policy, found in by_policy.items()}
    lines: dict[str, dict[str, list[list[Point]]]] = defaultdict(lambda: defaultdict(list))
    for policy, found in by_policy.items():
        for chart in found:
            for reference, points in chart.references.items():
                lines[reference][policy].append(points)
    shared = {
        _label(reference, owners): points
        for reference, by_owner in lines.items()
        for points, owners in _variants(by_owner, _mean_line)
    }
    means = {policy: _mean_line(found) for policy, found in seeds.items()}
    return MergedChart(name, dataset, first.title, first.x, first.y, means, seeds, shared)


def _mean_line(seeds: list[list[Point]]) -> list[Point]:
    """Single points are averaged in both directions, and lines at each x that some seed has."""
    if all(len(points) == 1 for points in seeds):
        return [(_mean([x for ((x, _),) in seeds]), _mean([y for ((_, y),) in seeds]))]
    heights = defaultdict(list)
    for x, y in (point for points in seeds for point in points):
        heights[x].append(y)
    return [(x, _mean(heights[x])) for x in sorted(heights)]


def _variants(by_arm: Mapping[str, T], over_seeds: Callable[[T], U]) -> list[tuple[U, list[str]]]:
    """The distinct values, each with the arms that have it. One that all share names none."""
    groups: list[tuple[U, list[str]]] = []
    for arm, seeds in by_arm.items():
        value = over_seeds(seeds)
        if group := next((group for group in groups if group[0] == value), None):
            group[1].append(arm)
        else:
            groups.append((value, [arm]))
    return groups if len(groups) > 1 else [(groups[0][0], [])]


def _mean(values: list[float]) -> float:
    """Exact where the seeds agree, so that arms with different numbers of them still do."""
    return values[0] if len(set(values)) == 1 else fmean(values)


def _label(name: str, arms: list[str]) -> str:
    return f"{name} (for {listed(arms, most=2)})" if arms else name
