"""Metrics as the table names them: `em` on one benchmark, else `nq_em` and `avg_em`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from ablate.report.collect import Checkpoint, Evaluation, RunResults
from ablate.spec.plan import Block, Direction


@dataclass(frozen=True)
class Metric:
    name: str
    base: str  # its name within one benchmark
    datasets: tuple[str, ...]
    direction: Direction | None

    @property
    def sign(self) -> int:
        return -1 if self.direction == "lower" else 1

    def of(self, checkpoint: Checkpoint | None) -> float | None:
        return self.within(checkpoint.scores) if checkpoint else None

    def within(self, scores: Mapping[str, Mapping[str, float]]) -> float | None:
        """The unweighted mean over the benchmarks, and only where all of them have a score."""
        if not self.datasets:
            return None
        try:
            return fmean([scores[dataset][self.base] for dataset in self.datasets])
        except KeyError:
            return None

    def curve(self, checkpoints: Iterable[Checkpoint]) -> dict[int, float]:
        return {c.step: score for c in checkpoints if (score := self.of(c)) is not None}

    def evaluations(self, checkpoint: Checkpoint) -> list[Evaluation]:
        return [e for dataset in self.datasets for e in checkpoint.evaluations.get(dataset, [])]


def block_metrics(
    block: Block, results: Iterable[RunResults], held_back: str | None = None
) -> dict[str, Metric]:
    """Every metric that is planned or was found. The averages leave out the benchmark `held_back`."""
    found = (name for run in results for e in run.evaluations for name in e.summary.metrics)
    bases = list(dict.fromkeys([*block.columns, *block.directions, *found]))
    scopes = {"": tuple(block.datasets)}
    if len(block.datasets) > 1:
        scopes = {f"{dataset}_": (dataset,) for dataset in block.datasets}
        scopes["avg_"] = tuple(dataset for dataset in block.datasets if dataset != held_back)
    return {
        prefix + base: Metric(prefix + base, base, datasets, block.directions.get(base))
        for prefix, datasets in scopes.items()
        for base in bases
    }


def planned_metric(block: Block, metrics: dict[str, Metric]) -> Metric:
    """The block's own metric. Training logs imported without scores have none, and it scores nothing."""
    return metrics.get(block.metric) or Metric(block.metric, block.metric, (), None)
