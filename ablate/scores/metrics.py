"""How metrics are named over several benchmarks, and a checkpoint's score on each."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.vocabulary import held_out, is_training_score, words
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Block, Direction

Key = TypeVar("Key")


@dataclass(frozen=True)
class Metric:
    name: str
    base: str  # its name within one benchmark
    datasets: tuple[str, ...]
    direction: Direction | None
    by_harness: bool = False  # lm-eval computes it, whatever the task and its components are

    @property
    def sign(self) -> int:
        return -1 if self.direction == "lower" else 1

    @property
    def on_training_data(self) -> bool:
        """Whether it is an imported `train_acc`, or a score on a benchmark that is called `train`."""
        if self.by_harness:
            return False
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
    evaluations = list(evaluations)
    found = (name for e in evaluations if e.cell.dataset not in block.harness for name in e.summary.metrics)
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
    return metrics | {n: m for n, m in harness_metrics(block, evaluations).items() if n not in metrics}


def harness_metrics(block: Block, evaluations: Iterable[Evaluation] = ()) -> Metrics:
    """Return the metrics of the benchmarks of lm-eval, each named `<benchmark>_<metric>`."""
    known = {dataset: dict(directions) for dataset, directions in block.harness.items()}
    for evaluation in (e for e in evaluations if e.cell.dataset in known):
        for base in evaluation.summary.metrics:  # some apply to none of the questions that planning tries
            known[evaluation.cell.dataset].setdefault(base, None)
    return {
        f"{dataset}_{base}": Metric(f"{dataset}_{base}", base, (dataset,), direction, by_harness=True)
        for dataset, directions in known.items()
        for base, direction in directions.items()
    }


def harness_metric_named(name: str, metrics: Metrics) -> Metric | None:
    """Return the metric of lm-eval that `name` spells with any punctuation, or a benchmark's first."""
    own = [metric for metric in metrics.values() if metric.by_harness]
    exact = (metric for metric in own if name in (metric.name, *metric.datasets))
    return next(exact, None) or next((metric for metric in own if words(metric.name) == words(name)), None)


def task_metric(block: Block, main: Metric, held_back: str | None = None) -> Metric:
    """Return `main`, or where that is lm-eval's, the metric that the task itself would be ranked on."""
    if not main.by_harness:
        return main
    base = block.columns[0]
    return Metric(base, base, tuple(averaged(block, held_back)), block.directions.get(base))


def planned_metric(block: Block, metrics: Metrics) -> Metric:
    """Return the block's own metric. For logs imported without scores, it is one that scores nothing."""
    return metrics.get(block.metric) or Metric(block.metric, block.metric, (), None)


def choosing_metric(block: Block) -> Metric:
    """Return the block's metric on its development benchmarks. There may be none of those."""
    main = task_metric(block, planned_metric(block, block_metrics(block)))
    others = (name for name in block.datasets if name not in averaged(block))
    datasets = tuple(name for name in others if not is_training_score(name))
    return Metric(main.base, main.base, datasets, main.direction)


def averaged(block: Block, held_back: str | None = None) -> list[str]:
    """Return the benchmarks of an `avg_` metric: not `held_back`, nor those for training or choosing."""
    return held_out([name for name in block.datasets if name != held_back], block.used_for_choosing)


def with_stated_directions(
    block: Block,
    higher: Iterable[str],
    lower: Iterable[str],
    prefix: str,
    evaluations: Iterable[Evaluation] = (),
) -> Block:
    """Return `block` with the directions that the user gave. A metric of lm-eval goes by its full name."""
    metrics = block_metrics(block, evaluations)
    of_task = dict.fromkeys(metric.base for metric in metrics.values() if not metric.by_harness)
    of_harness = {name: metric for name, metric in metrics.items() if metric.by_harness}

    def in_full(name: str) -> str:
        metric = None if name in of_task else harness_metric_named(name, of_harness)
        return metric.name if metric else name

    stated = stated_directions(map(in_full, higher), map(in_full, lower), [*of_task, *of_harness], prefix)
    block = block.model_copy(deep=True)
    for name, direction in stated.items():
        if name in of_task:
            block.directions[name] = direction
        else:
            block.harness[of_harness[name].datasets[0]][of_harness[name].base] = direction
    return block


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
