"""What would decide an inconclusive comparison: the seeds, the questions, the hours and the command."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from ablate.report.contrasts import Test
from ablate.report.results import grouped, series
from ablate.report.table import Advice, Row, Table
from ablate.scheduling.needs import Standing
from ablate.spec.plan import Run, Setup, more_seeds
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
        questions = sum(_sizes(table, row, size.growth).values()) if size.growth > 1 else None
        is_fork = row.is_fork or table.baseline.is_fork
        if self._study.plan.standalone or is_fork:  # no command adds their seeds
            return Advice(gap, size.seeds, questions)
        overrides = self._seed_overrides(table, size, bool(in_stages))
        if questions and table.metric.by_harness:
            limits = _higher_limits(row.setups[0], table.metric.datasets[0], questions)
            if limits is None:  # the benchmark has no more
                return Advice(gap, size.seeds, questions)
            more, rows_for = limits, dict[str, int]()
        else:
            more, rows_for = _more_questions(table, row, size.growth) if questions else ({}, {})
        command = self._command(overrides | more)
        then = self._report_command(table, keeps_margin=bool(in_stages)) if command else None
        return Advice(gap, size.seeds, questions, self._hours(size, bool(in_stages)), command, then, rows_for)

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

    def _report_command(self, table: Table, keeps_margin: bool) -> str | None:
        """Return the command that gives this table again, unless a launch ends with it anyway."""
        flags = replace(table.view, margin=None if keeps_margin else table.margin).flags()
        path, project = self._study.path, Path(self._study.plan.project or ".")
        study = path.relative_to(project) if path.is_relative_to(project) else path
        return shlex.join(["ablate", "report", str(study), *flags]) if flags else None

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
    """Return the command lines that go on, cheapest first, each with the rows that it is for."""
    advice = {row: row.vs_baseline.advice for row in table.rows if row.vs_baseline and row.vs_baseline.advice}
    lines = {row: " && ".join(filter(None, [own.command, own.then])) for row, own in advice.items()}
    return grouped((lines[row] or None, row) for row in sorted(advice, key=lambda r: advice[r].hours or 0))


def _sizes(table: Table, row: Row, growth: float) -> dict[str, int]:
    """Return how many questions each benchmark of the verdict needs."""
    cells = row.checkpoints[0].evaluations
    return {name: math.ceil((cells[name][0].summary.n or 0) * growth) for name in table.metric.datasets}


def _more_questions(table: Table, row: Row, growth: float) -> tuple[dict[str, str], dict[str, int]]:
    """Return the overrides that bring more questions, and the files that the user must bring to a size."""
    setup, sizes = row.setups[0], _sizes(table, row, growth)
    task, settings = setup.config.get("task", {}), setup.config.get("eval", {})
    overrides = {"eval.limit": str(max(sizes.values()))} if settings.get("limit") else {}
    rows_for = {}
    for name in (name for name, size in sizes.items() if size > setup.eval_rows.get(name, 0)):
        file = settings.get("benchmarks", {}).get(name) or task.get("eval_data")
        if file:
            rows_for[Path(file).name] = sizes[name]
        elif "eval_size" in task and not task.get("data"):
            overrides["task.eval_size"] = str(max(task["eval_size"], *sizes.values()))
        else:  # more rows in `task.data` would train every run again
            overrides[f"eval.benchmarks.{name}"] = file = f"more_{name}.jsonl"
            rows_for[file] = sizes[name]
    return overrides, rows_for


def _higher_limits(setup: Setup, name: str, questions: int) -> dict[str, str] | None:
    """Return the overrides that give a benchmark of lm-eval so many questions, or None if it has too few."""
    facts, settings = setup.harness[name], setup.config["eval"]
    enough = next((n for n in range(1, max(facts.sizes) + 1) if facts.questions(n) >= questions), None)
    if enough is None:
        return None
    limits = {
        "eval.limit": settings["limit"],
        f"eval.lm_eval.{name}.limit": settings["lm_eval"][name]["limit"],
    }
    return {key: str(enough) for key, limit in limits.items() if limit and limit < enough}


def _spelled(seeds: Sequence[int]) -> str:
    is_range = len(seeds) > 6 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"range({seeds[0]},{seeds[-1] + 1})" if is_range else ",".join(map(str, seeds))
