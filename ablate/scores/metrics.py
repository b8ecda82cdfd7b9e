"""How metrics are named over several benchmarks, and a checkpoint's score on each."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.vocabulary import held_out, is_training_score
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Block, Direction

Key = TypeVar("Key")


@dataclass(frozen=True)
class Metric:
    name: str
    base: str  # its name within one benchmark
    datasets: tuple[str, ...]
    direction: Direction | None

    @property
    def sign(self) -> int:
        return -1 if self.direction == "lower" else 1

    @property
    def on_training_data(self) -> bool:
        """Whether it is an imported `train_acc`, or a score on a benchmark that is called `train`."""
        return self.direction is None and any(map(is_training_score, (self.base, *self.datasets)))

    def of(self, checkpoint: Checkpoint | None) -> float | None:
        return self.within(checkpoint.scores) if checkpoint else None

    def within(self, scores: Mapping[str, Mapping[str, float]]) -> float | None:
        """Return the unweighted mean over the benchmarks, or None unless all of them have a score."""
        if not self.datasets:
            return None
        try:
            return fmean([scores[dataset][self.base] for dataset in self.datasets])
        except KeyError:
            return None

    def each(self, checkpoints: Iterable[tuple[Key, Checkpoint | None]]) -> dict[Key, float]:
        """Return the score of each checkpoint that has one, under the key that it came with."""
        scores = ((key, self.of(checkpoint)) for key, checkpoint in checkpoints)
        return {key: score for key, score in scores if score is not None}

    def curve(self, checkpoints: Iterable[Checkpoint]) -> dict[int, float]:
        return self.each((checkpoint.step, checkpoint) for checkpoint in checkpoints)

    def evaluations(self, checkpoint: Checkpoint) -> list[Evaluation]:
        return [e for dataset in self.datasets for e in checkpoint.evaluations.get(dataset, [])]


Metrics = dict[str, Metric]  # by name


def block_metrics(
    block: Block, evaluations: Iterable[Evaluation] = (), held_back: str | None = None
) -> Metrics:
    """Return every metric that is planned or was found. Averages leave out the benchmark `held_back`."""
    found = (name for evaluation in evaluations for name in evaluation.summary.metrics)
    bases = list(dict.fromkeys([*block.columns, *block.directions, *found]))
    scopes = {"": tuple(block.datasets)}
    if len(block.datasets) > 1:
        scopes = {f"{dataset}_": (dataset,) for dataset in block.datasets}
        scopes["avg_"] = tuple(averaged(block, held_back))
    metrics = {}
    for prefix, datasets in scopes.items():
        # No arm is better for fitting its training data.
        trained_on = block.used_for_choosing != [] and any(map(is_training_score, datasets))
        for base in bases:
            direction = None if trained_on else block.directions.get(base)
            metrics[prefix + base] = Metric(prefix + base, base, datasets, direction)
    return metrics


def planned_metric(block: Block, metrics: Metrics) -> Metric:
    """Return the block's own metric. For logs imported without scores, it is one that scores nothing."""
    return metrics.get(block.metric) or Metric(block.metric, block.metric, (), None)


def choosing_metric(block: Block) -> Metric:
    """Return the block's metric on its development benchmarks. There may be none of those."""
    main = planned_metric(block, block_metrics(block))
    others = (name for name in block.datasets if name not in averaged(block))
    datasets = tuple(name for name in others if not is_training_score(name))
    return Metric(main.base, main.base, datasets, main.direction)


def averaged(block: Block, held_back: str | None = None) -> list[str]:
    """Return the benchmarks of an `avg_` metric: not `held_back`, nor those for training or choosing."""
    return held_out([name for name in block.datasets if name != held_back], block.used_for_choosing)


def stated_directions(
    higher: Iterable[str], lower: Iterable[str], known: Collection[str], prefix: str
) -> dict[str, Direction | None]:
    """Check and return the directions that the user gave, under keys or flags that begin with `prefix`."""
    stated: dict[str, Direction | None] = {}
    lists: dict[Direction, Iterable[str]] = {"higher": higher, "lower": lower}
    for direction, names in lists.items():
        for name in names:
            key = f"{prefix}{direction}_is_better"
            if name not in known:
                raise UserError(f"{key}: no metric {name}; {suggest(name, known)}")
            if stated.setdefault(name, direction) != direction:
                raise UserError(f"{key}: {name} is in {prefix}higher_is_better too; take it out of one")
    return stated
