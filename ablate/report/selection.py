"""The choices of a report, and the checkpoint that stands for each run under them."""

from dataclasses import dataclass, fields
from typing import Literal

from ablate.report.results import RunResults, grouped
from ablate.scores.checkpoints import Checkpoint
from ablate.scores.metrics import Metric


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
    threshold: float | None = None  # for the speed of learning
    margin: float | None = None

    @property
    def ranks_as_planned(self) -> bool:
        """Whether its verdicts are on the study's own metric, baseline and checkpoints."""
        return not (self.metric or self.baseline or self.horizon is not None or self.select == "best")

    def flags(self) -> list[str]:
        """Return the words that ask `ablate report` for it."""
        words = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value is True:
                words.append(f"--{field.name}")
            elif value != field.default:
                words += [f"--{field.name}={one}" for one in (value if isinstance(value, tuple) else [value])]
        return words


@dataclass(frozen=True)
class Selection:
    horizon: int | None
    own_ends: bool  # the budget was swept, so each arm has its own horizon
    chosen: dict[RunResults, Checkpoint]  # finished runs only
    reached: dict[RunResults, int]  # the last step that each trained run could be judged at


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
