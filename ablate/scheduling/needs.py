"""Which of a plan's runs are needed, going by the results so far.

With `decide.margin` or `tune`, a plan holds every run that the study might come to need. Which of them it
does need is never stored. It is worked out from the scores each time, so neither the order in which runs end
nor a restart can change it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from ablate.scores.checkpoints import Checkpoint, checkpoints_of, read_cells
from ablate.scores.metrics import Metric, block_metrics, choosing_metric, planned_metric
from ablate.spec.config import LOOKS
from ablate.spec.plan import Arm, Block, Plan, Run, State
from ablate.stats.significance import same
from ablate.store.study import Study

if TYPE_CHECKING:
    from ablate.scores.questions import Questions
    from ablate.stats.sequential import Course

# An arm's last checkpoint at each seed, or None where the run was lost. A run that has not ended is left out.
Outcomes = dict[int, Checkpoint | None]
LOST: tuple[State, ...] = ("failed", "diverged")  # a cancelled run is waited for


@dataclass(frozen=True)
class Choice:
    """The tuning of one row of the table."""

    scores: dict[str, dict[int, float]]  # of each candidate on the development benchmarks, by seed
    is_made: bool  # whether all of its tuning runs have ended
    chosen: Arm | None = None  # also None if no candidate has a score


@dataclass
class Standing:
    """Where a study stands. Choices and courses go by block and row."""

    runs: list[Run]  # those that are needed, finished or not
    choices: dict[tuple[str, str], Choice] = field(default_factory=dict)
    courses: dict[tuple[str, str], "Course"] = field(default_factory=dict)


def run_range(plan: Plan) -> tuple[int, int]:
    """Return the fewest and the most runs that a study can come to."""
    if not plan.is_adaptive:
        return len(plan.runs), len(plan.runs)
    sure = sum(bool(run.fork) or run.seed in plan.tuning_seeds for run in plan.runs)
    rows = sum(len(plan.candidates(block.label)) for block in plan.blocks)
    return sure + rows * (LOOKS[0] if plan.margin else len(plan.seeds)), sure + rows * len(plan.seeds)


class Needs:
    """Follows one study over time. It reads a finished run once, and takes a look once."""

    def __init__(self, study: Study, state_of: Callable[[Run], State]) -> None:
        self._study, self._state_of = study, state_of
        self._runs = {(run.block, run.arm, run.seed): run for run in study.plan.runs}
        self._finished: dict[str, Checkpoint] = {}
        self._questions: dict[Metric, Questions] = {}
        self._courses: dict[object, Course] = {}

    def standing(self) -> Standing:
        """Return where the study stands, as the store shows it now."""
        plan = self._study.plan
        if not plan.is_adaptive:
            return Standing(plan.runs)
        standing, wanted = Standing([]), set()
        for block in plan.blocks:
            arms = self._choose(block, standing)
            counts = self._compare(block, arms, standing) if plan.margin else {}
            for row, arm in arms.items():
                if arm:
                    wanted |= {(block.label, arm.name, seed) for seed in plan.seeds[: counts.get(row)]}
        sure = {key for key, run in self._runs.items() if run.fork or run.seed in plan.tuning_seeds}
        standing.runs = [run for key, run in self._runs.items() if key in wanted or key in sure]
        return standing

    def _choose(self, block: Block, standing: Standing) -> dict[str, Arm | None]:
        """Return the arm that stands for each row, where that is known."""
        arms: dict[str, Arm | None] = {}
        for row, candidates in self._study.plan.candidates(block.label).items():
            arms[row] = candidates[0]
            if candidates[0].tuned:
                choice = standing.choices[block.label, row] = self._choice(block, candidates)
                arms[row] = choice.chosen
        return arms

    def _choice(self, block: Block, candidates: list[Arm]) -> Choice:
        seeds, metric = self._study.plan.tuning_seeds, choosing_metric(block)
        outcomes = {arm.name: self._outcomes(arm, seeds, metric) for arm in candidates}
        scores = {name: metric.each(found.items()) for name, found in outcomes.items()}
        if any(len(found) < len(seeds) for found in outcomes.values()):
            return Choice(scores, is_made=False)
        # A value that diverges at some seed must not win by its survivors.
        diverged = {arm.name: self._count_diverged(arm, seeds) for arm in candidates if scores[arm.name]}
        merits = {
            name: metric.sign * fmean(scores[name].values())
            for name, count in diverged.items()
            if count == min(diverged.values())
        }
        top = max(merits.values(), default=0.0)
        best = [arm for arm in candidates if arm.name in merits and same(merits[arm.name], top)]
        return Choice(scores, is_made=True, chosen=best[(len(best) - 1) // 2] if best else None)

    def _count_diverged(self, arm: Arm, seeds: Iterable[int]) -> int:
        runs = (self._runs[arm.block, arm.name, seed] for seed in seeds)
        return sum(run.path not in self._finished and self._state_of(run) == "diverged" for run in runs)

    def _compare(self, block: Block, arms: dict[str, Arm | None], standing: Standing) -> dict[str, int]:
        """Replay each comparison, and return how many seeds each row needs."""
        from ablate.scores.questions import Questions  # only now, since these import NumPy and SciPy
        from ablate.stats.sequential import Rule

        plan, metric = self._study.plan, planned_metric(block, block_metrics(block))
        assert plan.margin
        rule = Rule(plan.margin, plan.seeds, len(arms) - 1, metric.sign)
        questions = self._questions.setdefault(metric, Questions(metric))
        outcomes: dict[str, Outcomes] = {}
        for row, arm in arms.items():
            if arm:
                outcomes[row] = self._outcomes(arm, plan.seeds, metric)
            elif standing.choices[block.label, row].is_made:  # and no value has a score
                outcomes[row] = dict.fromkeys(plan.seeds)
            else:
                outcomes[row] = {}
        baseline, counts = plan.baseline_row(block), {}
        for row in (row for row in arms if row != baseline):
            sides = [outcomes[row], outcomes[baseline]]
            names = tuple(arm and arm.name for arm in (arms[row], arms[baseline]))
            known = (block.label, row, names, *(tuple(map(bool, side.values())) for side in sides))
            if known not in self._courses:
                self._courses[known] = rule.replay(sides, lambda at: questions.difference(at[:1], at[1:]))
            course = standing.courses[block.label, row] = self._courses[known]
            counts[row] = course.seeds
        return counts | {baseline: max(counts.values(), default=LOOKS[0])}

    def _outcomes(self, arm: Arm, seeds: Iterable[int], metric: Metric) -> Outcomes:
        """Return the arm's outcomes up to its first run that has not ended."""
        outcomes: Outcomes = {}
        for seed in seeds:
            run = self._runs.get((arm.block, arm.name, seed))  # an export has only the needed ones
            state = self._read(run) if run else "pending"
            if run and state == "done":
                last = self._finished[run.path]
                outcomes[seed] = None if metric.of(last) is None else last
            elif state in LOST:
                outcomes[seed] = None
            else:
                break
        return outcomes

    def _read(self, run: Run) -> State:
        """Return a run's state, and keep the last checkpoint of one that is done."""
        if run.path in self._finished:
            return "done"
        state = self._state_of(run)
        if state != "done":
            return state
        last = max(cell.step for cell in run.cells)
        evaluations, gaps = read_cells(self._study, run, [cell for cell in run.cells if cell.step == last])
        if gaps:  # a damaged evaluation is made again
            return "pending"
        self._finished[run.path] = checkpoints_of(evaluations)[0]
        return state
