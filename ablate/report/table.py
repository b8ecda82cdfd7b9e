"""A table as data: the arms of one block, their scores, and how they compare. Every output shows it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

from ablate.report.changes import Secondary
from ablate.report.comparability import Comparability, Obstacle
from ablate.report.definitions import config_differences
from ablate.report.health import Flag
from ablate.report.results import ArmResults, RunResults
from ablate.report.selection import Selection, View
from ablate.report.supplements import MergedChart, Reference, charts, references
from ablate.report.units import Units
from ablate.scheduling.needs import LOST
from ablate.scores.checkpoints import Checkpoint
from ablate.scores.metrics import Metric, task_metric
from ablate.scores.questions import Questions
from ablate.scores.vocabulary import is_loss
from ablate.spec.plan import Block, Notice
from ablate.stats.effects import variance
from ablate.stats.sequential import Rule
from ablate.stats.significance import Verdict, same

START_POLICY = "start policy"


@dataclass(frozen=True)
class Scores:
    """One metric of one arm, by seed."""

    values: dict[int, float]

    @property
    def sample(self) -> list[float]:
        return list(self.values.values())

    @property
    def mean(self) -> float:
        return fmean(self.sample)

    @property
    def sd(self) -> float | None:
        return math.sqrt(variance(self.sample)) if len(self.values) > 1 else None

    @property
    def spread(self) -> float:
        return max(self.sample) - min(self.sample)


@dataclass(frozen=True)
class Advice:
    """What it would take to decide a true gap of a named size, in 80% of studies."""

    gap: float  # the margin, or else the observed gap
    seeds: int | None  # for each arm; None if no number would do
    questions: int | None = None  # None if there are enough
    hours: float | None = None  # of all the jobs that the command adds
    command: str | None = None
    then: str | None = None  # the `ablate report` that follows it, for another view than the launch's own
    rows_for: dict[str, int] = field(default_factory=dict)  # the rows that files need before the command


@dataclass(frozen=True)
class Comparison:
    delta: float
    relative: float | None
    ci: tuple[float, float] | None
    p: float | None
    p_holm: float | None
    verdict: Verdict | None
    no_verdict: str | None  # why there is none
    seeds_won: int
    seeds_lost: int
    seeds_shared: int
    seeds_needed: int | None  # with the questions that there are
    needs_questions: bool
    question_variance: float
    look: int | None = None  # in a staged study, the number of seeds that Δ and the interval rest on
    advice: Advice | None = None


@dataclass(frozen=True)
class Gain:
    """An arm's change from its own start policy."""

    delta: float
    relative: float | None
    ci: tuple[float, float] | None
    covers: list[str]  # the noise that the interval allows for: `seeds`, `questions`, both or none
    p: float | None = None


@dataclass(frozen=True)
class Tuning:
    """How an arm's values of the tuned keys were chosen."""

    chosen: dict[str, str]  # by key; empty until a choice is made
    at_edge: list[str]  # the keys whose value is the smallest or the largest that was tried
    scores: dict[str, float | None]  # each candidate's mean on the development benchmarks, by its values
    is_made: bool


@dataclass(eq=False)
class Row(ArmResults):
    counted: dict[RunResults, Checkpoint]  # the finished runs that have the main metric
    scores: dict[str, Scores]  # by metric; only those that some run has
    start: dict[str, float]  # the scores of this arm's own start policy
    tuning: Tuning | None = None
    vs_baseline: Comparison | None = None
    vs_start: Gain | None = None

    @property
    def name(self) -> str:
        return self.arm.name

    @property
    def n(self) -> int:
        return len(self.counted)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return list(self.counted.values())

    @property
    def by_seed(self) -> dict[int, Checkpoint]:
        return {results.run.seed: checkpoint for results, checkpoint in self.counted.items()}

    @property
    def is_fork(self) -> bool:
        return any(results.run.fork for results in self.runs)

    @property
    def is_lost(self) -> bool:
        """Whether half of its runs, or more, have failed or diverged."""
        return 2 * sum(results.state in LOST for results in self.runs) >= max(1, len(self.runs))

    @property
    def steps(self) -> dict[int, int]:
        return {results.run.seed: checkpoint.step for results, checkpoint in self.counted.items()}


@dataclass(frozen=True)
class Effect:
    """One value of a swept key against its reference value, averaged over the other keys."""

    key: str
    value: str
    reference: str
    mean: float
    delta: float
    ci: tuple[float, float] | None
    p: float | None
    p_holm: float | None
    verdict: Verdict | None


@dataclass(frozen=True)
class Interaction:
    """How much the effect of one setting changes with another."""

    settings: tuple[str, str]  # each as `key=value`
    delta: float  # the effect of both, less the sum of their single effects
    ci: tuple[float, float] | None
    p: float | None
    p_holm: float | None
    verdict: Literal["interact", "additive", "inconclusive"] | None


@dataclass(frozen=True)
class RankFlip:
    leader: str  # the arm that is ahead at most seeds
    other: str
    seeds: list[int]  # where `other` is ahead


@dataclass(frozen=True)
class Missing:
    run: str
    step: int
    dataset: str
    reason: str
    path: str  # below the study's folder


@dataclass(frozen=True)
class Coverage:
    planned: int
    checkpoints: int
    datasets: int
    missing: list[Missing]

    @property
    def scored(self) -> int:
        return self.planned - len(self.missing)


@dataclass(frozen=True)
class Rescoring:
    scores: dict[str, dict[str, Scores]]  # by policy, then by the arm whose reward it is
    same: dict[str, str]  # for each arm, the first with the same reward

    def units(self, reward: str) -> Units:
        values = [found[reward].mean for found in self.scores.values() if reward in found]
        return Units.fitting(values, may_be_rate=False)


@dataclass(eq=False)
class Table:
    """The comparison of one block's arms."""

    block: Block
    view: View
    metric: Metric
    metrics: dict[str, Metric]
    selection: Selection
    questions: Questions
    rows: list[Row]
    baseline: Row
    flags: dict[RunResults, list[Flag]]
    coverage: Coverage
    keys: list[str]  # swept as a grid, if there are several
    margin: float | None = None
    rule: Rule | None = None  # where seeds were added in stages
    tuning_seeds: Sequence[int] = ()
    comparability: Comparability = field(default_factory=Comparability)
    effects: list[Effect] = field(default_factory=list)
    interactions: list[Interaction] = field(default_factory=list)
    flips: list[RankFlip] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    rescoring: Rescoring | None = None
    secondary: Secondary = field(default_factory=Secondary)
    rollouts: dict[str, float] = field(default_factory=dict)  # by arm; empty unless an arm refills its groups

    @property
    def runs(self) -> list[RunResults]:
        return [results for row in self.rows for results in row.runs]

    @property
    def task_metric(self) -> Metric:
        """The main metric, or the task's first where lm-eval gives the main one."""
        return task_metric(self.block, self.metric, self.view.select_on)

    @property
    def scored_rows(self) -> list[Row]:
        return [row for row in self.rows if row.n]

    @cached_property
    def has_one_step(self) -> bool:
        """Whether all compared checkpoints are at the same step."""
        return len({step for row in self.rows for step in row.steps.values()}) <= 1

    @property
    def checkpoint_in_words(self) -> str:
        """Which checkpoint stands for a run, such as `at step 100`. Empty where nothing was trained."""
        view, selection = self.view, self.selection
        limit = f" up to step {selection.horizon}" if selection.horizon is not None else ""
        steps = set(selection.reached.values())
        if view.select == "best":
            picked = f", picked on {view.select_on}" if view.select_on else ""
            return f"at each run's best checkpoint{limit}{picked}"
        if selection.own_ends:
            return "at each arm's own end"
        if len(steps) == 1:
            return f"at step {steps.pop()}"
        return f"at each run's last checkpoint{limit}" if steps else ""

    @property
    def start(self) -> dict[str, float]:
        return self.baseline.start

    @property
    def policies(self) -> dict[str, list[Checkpoint]]:
        """The checkpoints that stand for the start policy and for each arm."""
        arms = {row.name: row.checkpoints for row in self.rows}
        start = next((results.start for results in self.baseline.runs if results.start), None)
        return {START_POLICY: [start]} | arms if start else arms

    @cached_property
    def references(self) -> list[Reference]:
        arms = {row.name: row.checkpoints for row in self.scored_rows}
        return references(arms or self.policies, self.metrics.values())

    @cached_property
    def charts(self) -> list[MergedChart]:
        return charts(self.policies, self.block.datasets)

    @property
    def yardsticks(self) -> dict[str, dict[str, float]]:
        """The rows above the arms, with their scores: the start policy, then the task's references."""
        start = {START_POLICY: self.start} if self.start else {}
        return start | {reference.label: reference.scores for reference in self.references}

    @cached_property
    def differences(self) -> dict[str, dict[str, str]]:
        return config_differences(row.arm for row in self.rows)

    @cached_property
    def units(self) -> Units:
        return self.units_of(self.metric)

    def units_of(self, metric: Metric) -> Units:
        values = [v for row in self.rows if metric.name in row.scores for v in row.scores[metric.name].sample]
        values += [scores[metric.name] for scores in self.yardsticks.values() if metric.name in scores]
        is_no_rate = is_loss(metric.base) or (metric.by_harness and metric.direction == "lower")
        return Units.fitting(values, may_be_rate=metric.direction is not None and not is_no_rate)

    def parent_of(self, results: RunResults) -> RunResults | None:
        """Return the run that a fork branches off, if that is in the table."""
        fork = results.run.fork
        if not fork:
            return None
        runs = self.runs
        earlier = runs[: runs.index(results)]  # a fork stands after its parent
        return next((other for other in earlier if other.run.id == fork.run), None)

    def score(self, row: Row) -> Scores:
        return row.scores[self.metric.name]

    def compared(self, row: Row) -> tuple[dict[RunResults, Checkpoint], dict[RunResults, Checkpoint]]:
        """Return the checkpoints that a row's verdict rests on: its own, and the baseline's."""
        look = row.vs_baseline.look if row.vs_baseline else None
        return self.at_look(row, look), self.at_look(self.baseline, look)

    def at_look(self, row: Row, look: int | None) -> dict[RunResults, Checkpoint]:
        """Return a row's checkpoints at the first `look` seeds of a staged study, or else all."""
        if not (self.rule and look):
            return row.counted
        return {
            r: checkpoint for r, checkpoint in row.counted.items() if r.run.seed in self.rule.seeds[:look]
        }

    def scores_at(self, row: Row, look: int | None) -> dict[int, float]:
        return self.metric.each((r.run.seed, checkpoint) for r, checkpoint in self.at_look(row, look).items())

    def flagged_runs(self, row: Row) -> dict[str, int]:
        """Return how many of the arm's runs have each health flag."""
        return Counter(code for r in row.runs for code in dict.fromkeys(f.code for f in self.flags[r]))

    def has_only_lost_runs(self, row: Row) -> bool:
        """Return whether an arm has no score to compare with the baseline's, since its runs were lost."""
        return row.is_lost and not row.n and row is not self.baseline

    def obstacle(self, row: Row, other: Row, metric: Metric | None = None) -> Obstacle | None:
        """Return why two arms cannot be compared, by default on the main metric."""
        return self.comparability.obstacle(row, other, metric or self.metric)

    def best(self, metric: Metric) -> list[Row]:
        """Return the arms with the best mean: several in a tie, and none without comparable rivals."""
        merits = {r: metric.sign * r.scores[metric.name].mean for r in self.rows if metric.name in r.scores}
        if metric.direction is None or len(merits) < 2:
            return []
        first, *others = merits
        if any(self.obstacle(row, first, metric) for row in others):
            return []
        top = max(merits.values())
        return [row for row, merit in merits.items() if same(merit, top)]
