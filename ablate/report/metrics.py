"""The scores that a table shows: how metrics are named, and which checkpoint stands for each run."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from ablate.report.results import Checkpoint, Evaluation, Key, RunResults, grouped
from ablate.report.vocabulary import held_out, is_training_score
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Block, Direction


@dataclass(frozen=True)
class View:
    """The choices of `ablate report`. The default is what a launch writes."""

    metric: str | None = None
    baseline: str | None = None
    horizon: int | None = None
    select: Literal["last", "best"] = "last"
    select_on: str | None = None
    rescore: bool = False
    higher_is_better: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()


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


@dataclass(frozen=True)
class Selection:
    horizon: int | None
    own_ends: bool  # the budget was swept, so each arm has its own horizon
    chosen: dict[RunResults, Checkpoint]  # finished runs only
    reached: dict[RunResults, int]  # the last step that each trained run could be judged at


def block_metrics(block: Block, results: Iterable[RunResults], held_back: str | None = None) -> Metrics:
    """Return every metric that is planned or was found. Averages leave out the benchmark `held_back`."""
    found = (name for run in results for e in run.evaluations for name in e.summary.metrics)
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


def select(results: list[RunResults], metric: Metric, judge: Metric, view: View) -> Selection:
    """Choose the checkpoint that stands for each run. A best checkpoint is picked on the metric `judge`."""
    finished = [run for run in results if run.state == "done"]
    steps = {run: set(metric.curve(run.checkpoints)) for run in finished}
    own_ends = view.horizon is None and len({run.run.steps for run in results if run.run.steps}) > 1
    groups = grouped((run.run.arm if own_ends else "", run) for run in finished)

    horizon, chosen, reached = view.horizon, {}, {}
    for group in groups.values():
        horizon = view.horizon if view.horizon is not None else _common_step([steps[run] for run in group])
        for run in group:
            within = [c for c in run.checkpoints if horizon is None or c.step <= horizon]
            scored = [c for c in within if c.step in steps[run]]
            if scored and scored[-1].step:
                reached[run] = scored[-1].step
            if scored and view.select == "best":
                merits = {step: judge.sign * score for step, score in judge.curve(scored).items()}
                candidates = [c for c in scored if c.step in merits]
                if candidates:
                    chosen[run] = max(candidates, key=lambda c: merits[c.step])  # a tie goes to the earlier
            elif scored:
                chosen[run] = scored[-1]
            elif within and horizon in (None, within[-1].step):
                chosen[run] = within[-1]  # it lacks this metric, but its other scores can be shown
    return Selection(None if own_ends else horizon, own_ends, chosen, reached)


def _common_step(runs: list[set[int]]) -> int | None:
    """Return the largest step that all runs were evaluated at. Untrained and unscored runs have no say.

    Without one, return the shortest run's end, if the others have a checkpoint by then.
    """
    trained = [steps - {0} for steps in runs if steps - {0}]
    if not trained:
        return None
    common = set.intersection(*trained)
    if common:
        return max(common)
    shortest = min(map(max, trained))
    return shortest if all(min(steps) <= shortest for steps in trained) else None
