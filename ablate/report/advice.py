"""What would decide an inconclusive comparison: the seeds, the questions, the hours and the command."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from ablate.report.contrasts import Test
from ablate.report.results import grouped, series
from ablate.report.table import Advice, Row, Table
from ablate.scheduling.needs import Standing
from ablate.spec.plan import Run, more_seeds
from ablate.stats.power import Pilot, Size, fixed_levels, size_to_decide
from ablate.stats.sequential import LEVELS
from ablate.store.study import Study, policy_of

_ONCE_ONLY = ("--dry_run", "--dry-run", "--retrain", "--reuse")


@dataclass(frozen=True)
class _Cost:
    """An arm's runs so far, and the mean seconds of one."""

    runs: int
    training: float
    evaluation: float


class Adviser:
    """Gives the advice for the tables of one study."""

    def __init__(self, study: Study, standing: Standing) -> None:
        self._study, self._standing = study, standing

    def advice(self, table: Table, row: Row, test: Test, tests: int) -> Advice | None:
        """Return the advice for a row that is one of `tests` comparisons. None if there is no gap to name."""
        gap = table.margin or abs(test.difference.delta)
        if not gap:
            return None
        ours, theirs = (list(table.scores_at(side, test.look).values()) for side in (row, table.baseline))
        pilot, rule = Pilot(ours, theirs, test.difference), table.rule
        in_stages = None
        if rule and test.look and table.view.ranks_as_planned:  # the scheduler goes by the plan alone
            in_stages = size_to_decide(gap, pilot, {seeds: rule.level(seeds) for seeds in LEVELS})
        size = in_stages or size_to_decide(gap, pilot, fixed_levels(tests))
        if size is None:
            return Advice(gap, None)
        counts = [row.checkpoints[0].evaluations[name][0].summary.n or 0 for name in table.metric.datasets]
        questions = math.ceil(sum(counts) * size.growth) if size.growth > 1 else None
        is_fork = row.is_fork or table.baseline.is_fork
        if self._study.plan.standalone or is_fork:  # no command adds their seeds
            return Advice(gap, size.seeds, questions, needs_rows=bool(questions))
        overrides = self._seed_overrides(table, size, bool(in_stages))
        more = _question_overrides(table, row, math.ceil(max(counts) * size.growth)) if questions else {}
        hours, command = self._hours(size, bool(in_stages)), self._command(overrides | more)
        return Advice(gap, size.seeds, questions, hours, command, needs_rows=bool(questions and not more))

    def _seed_overrides(self, table: Table, size: Size, in_stages: bool) -> dict[str, str]:
        plan = self._study.plan
        count = max(size.seeds, len(plan.seeds))
        if in_stages:
            return {"decide.margin": str(table.margin), "decide.max_seeds": str(count)}
        if plan.margin:
            seeds = more_seeds(plan.seeds, size.seeds, plan.tuning_seeds)
            return {"seed": _spelled(seeds), "decide.margin": "null"}
        return {"seed": _spelled(more_seeds(plan.seeds, count, plan.tuning_seeds))}

    def _command(self, overrides: dict[str, str]) -> str | None:
        """Return the study's own command, with these overrides in place of what it said on their keys."""
        command = self._study.plan.command
        if not command:
            return None
        replaced = {*_ONCE_ONLY, *overrides, *(["seeds"] if "seed" in overrides else [])}
        words, retrains = [], False
        for word in command:
            is_arm = retrains and not (word.startswith("-") or self._is_override(word))
            retrains = is_arm or word == "--retrain"
            if not (is_arm or word.partition("=")[0].lstrip("+") in replaced):
                words.append(word)
        if "seed" in overrides and not {"-m", "--multirun"} & set(words):
            words.insert(2 if words[1:2] == ["eval"] else 1, "-m")
        return shlex.join([*words, *(f"{key}={value}" for key, value in overrides.items())])

    def _is_override(self, word: str) -> bool:
        names = {name for arm in self._study.plan.arms for name in (arm.name, f"{arm.block}/{arm.name}")}
        return "=" in word and word not in names

    def _hours(self, size: Size, in_stages: bool) -> float | None:
        """Return the time of the jobs that going on to `size` adds, at the pace of the study's own."""
        seconds = 0.0
        for (block, row), cost in self._costs.items():
            course = self._standing.courses.get((block, row))
            is_closed = in_stages and course and course.ending in ("better", "worse", "equivalent")
            new = 0 if is_closed else max(0, size.seeds - cost.runs)
            evaluated = new + (cost.runs if size.growth > 1 else 0)
            seconds += new * cost.training + evaluated * cost.evaluation * size.growth
        return seconds / 3600 or None

    @cached_property
    def _costs(self) -> dict[tuple[str, str], _Cost]:
        """By block and row."""
        plan = self._study.plan
        rows = {(arm.block, arm.name): (arm.block, arm.row_name) for arm in plan.arms}
        runs = (run for run in self._standing.runs if not run.fork and run.seed not in plan.tuning_seeds)
        costs = {}
        for row, own in grouped((rows[run.block, run.arm], run) for run in runs).items():
            timed = [seconds for seconds in map(self._seconds, own) if seconds[1]] or [(0.0, 0.0)]
            costs[row] = _Cost(len(own), fmean(t for t, _ in timed), fmean(e for _, e in timed))
        return costs

    def _seconds(self, run: Run) -> tuple[float, float]:
        """Return how long a run took to train, and to evaluate."""
        steps = {cell.step for cell in run.cells}
        folder, store = self._study.run_folder(run), self._study.store
        record = folder.record()
        training = record.seconds
        if record.attempts > 1:  # the record is of the last attempt alone
            training = max(training, sum(time for _, time in series(folder.read_metrics(), "step_time")))
        return training, sum(store.evaluation(policy_of(run, step), step).record().seconds for step in steps)


def commands(table: Table) -> dict[str, list[Row]]:
    """Return the commands that go on, cheapest first, each with the rows that it is for."""
    advice = {row: row.vs_baseline.advice for row in table.rows if row.vs_baseline and row.vs_baseline.advice}
    return grouped((advice[row].command, row) for row in sorted(advice, key=lambda r: advice[r].hours or 0))


def _question_overrides(table: Table, row: Row, count: int) -> dict[str, str]:
    """Return the override that gives each benchmark `count` questions, if there is one."""
    config = row.setups[0].config
    task, settings = config.get("task", {}), config.get("eval", {})
    has_files = task.get("eval_data") or any(map(settings.get("benchmarks", {}).get, table.metric.datasets))
    overrides = {"eval.limit": str(count)} if settings.get("limit") else {}
    if "eval_size" in task and not has_files:
        return overrides | ({"task.eval_size": str(count)} if count > task["eval_size"] else {})
    is_subsample = all(e.cell.limit for e in table.metric.evaluations(row.checkpoints[0]))
    return overrides if is_subsample else {}


def _spelled(seeds: Sequence[int]) -> str:
    is_range = len(seeds) > 6 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"range({seeds[0]},{seeds[-1] + 1})" if is_range else ",".join(map(str, seeds))
