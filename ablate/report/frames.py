"""`Results`: a study as tidy pandas frames. Its docstrings are part of the manual."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import pandas as pd

from ablate.report.build import Report
from ablate.report.results import TRACE_FAULTS, RunResults, collect_run
from ablate.report.selection import View
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.arm_names import full_name
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Run
from ablate.store.study import Study

_RUN = ["block", "arm", "seed"]


class Results:
    """The results of a study, as `ablate.load` and `ablate.run` return them.

    Each frame is a pandas `DataFrame`, read on first use. Its first columns name the run: `block` (empty
    unless the sweep has `by` keys), `arm` and `seed`. Step 0 is the start policy.

    Example:
        results = ablate.load("reward_weights")
    """

    def __init__(self, study: Study) -> None:
        self.study = study

    def __repr__(self) -> str:
        plan = self.study.plan
        return f"<Results of {plan.name}: {len(plan.arms)} arms, {len(needed_runs(self.study))} runs>"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Return the default table as a dict, with the content of `ablation_summary.json`.

        Its main keys are `metric`, `baseline`, `arms`, `runs` and `warnings`. Each arm has `name`, `n`,
        `metrics`, `vs_baseline` and `vs_start`. With several blocks, `blocks` holds the table of each.

        Example:
            {arm["name"]: arm["vs_baseline"] for arm in results.summary["arms"]}
        """
        return Report.of(self.study, View()).summary

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Return the held-out scores, with a row for each run, checkpoint, benchmark and metric.

        Columns: `block`, `arm`, `seed`, `state` (`done` if the run finished), `step`, `dataset`, `metric`,
        `value`, and `questions` (how many were scored).

        Example:
            results.scores.query("state == 'done'").pivot_table("value", ["metric", "step"], "arm")
        """
        rows = [
            (*_key(results), results.state, checkpoint.step, dataset, metric, value, first.summary.n)
            for results in self._runs
            for checkpoint in results.history
            for dataset, (first, *_) in checkpoint.evaluations.items()
            for metric, value in checkpoint.scores[dataset].items()
        ]
        return pd.DataFrame(rows, columns=[*_RUN, "state", "step", "dataset", "metric", "value", "questions"])

    @cached_property
    def training(self) -> pd.DataFrame:
        """Return the training logs, with a row for each run, step and logged number.

        Columns: `block`, `arm`, `seed`, `step`, `metric` and `value`.

        Example:
            results.training.query("metric == 'reward_mean'").pivot_table("value", "step", "arm")
        """
        rows = [
            (*_key(results), record["step"], metric, float(value))
            for results in self._runs
            for record in results.training
            for metric, value in record.items()
            if metric != "step" and isinstance(value, int | float)
        ]
        return pd.DataFrame(rows, columns=[*_RUN, "step", "metric", "value"])

    def traces(
        self,
        *,
        arm: str | None = None,
        seed: int | None = None,
        step: int | None = None,
        dataset: str | None = None,
    ) -> pd.DataFrame:
        """Return the episodes of the evaluations, with a row for each question and sample.

        The arguments narrow down what is read. Without `step`, it is each run's last evaluated checkpoint.

        Columns: `block`, `arm`, `seed`, `step`, `dataset`, `id`, `sample`, `prompt`, `turns`, `ending`,
        `metrics.<name>`, `components.<name>`, the data's `columns.<name>`, and any that the task adds.

        Example:
            results.traces(seed=42).groupby("arm")["ending"].value_counts()
        """
        traces = self.iter_traces(arm=arm, seed=seed, step=step, dataset=dataset)
        return _frame(traces, ["step", "dataset", "id", "sample"])

    def iter_traces(
        self,
        *,
        arm: str | None = None,
        seed: int | None = None,
        step: int | None = None,
        dataset: str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of `traces()` one at a time, as dicts in which `metrics` and `components` are dicts.

        Example:
            longest = max(len(trace["turns"]) for trace in results.iter_traces())
        """
        blocks = self.study.plan.blocks
        _require_known("dataset", dataset, [name for b in blocks for name in (*b.datasets, *b.harness)])
        for results in self._picked(arm, seed):
            chosen = [c for c in results.history if c.step == step]
            if step is None:
                chosen = results.checkpoints[-1:]
            for evaluation in (e for c in chosen for repeats in c.evaluations.values() for e in repeats):
                cell, folder = evaluation.cell, evaluation.folder
                if dataset in (None, cell.dataset) and folder.traces_file.exists():
                    where = _where(results) | {"step": cell.step, "dataset": cell.dataset}
                    try:
                        yield from (where | trace | where for trace in folder.traces())
                    except TRACE_FAULTS:
                        message = f"{folder.traces_file} is damaged; its later traces are missing"
                        warnings.warn(message, stacklevel=2)

    def trajectories(
        self, *, arm: str | None = None, seed: int | None = None, step: int | None = None
    ) -> pd.DataFrame:
        """Return the training episodes, with a row for each. They need `train.keep_trajectories=true`.

        The arguments narrow down what is read. Without `step`, it is every step.

        Columns: those of `traces()` without `dataset`, and `group`, `reward` and `advantage`.

        Example:
            results.trajectories(seed=42).groupby(["arm", "step"])["reward"].mean()
        """
        traces = self.iter_trajectories(arm=arm, seed=seed, step=step)
        return _frame(traces, ["step", "id", "group", "sample", "reward", "advantage"])

    def iter_trajectories(
        self, *, arm: str | None = None, seed: int | None = None, step: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of `trajectories()` one at a time, as dicts like those of `iter_traces()`.

        Example:
            best = max(results.iter_trajectories(), key=lambda episode: episode["advantage"])
        """
        picked = self._picked(arm, seed)
        if not any(results.folder.trajectories.steps() for results in self._runs):
            raise UserError("the study has no training trajectories; train with train.keep_trajectories=true")
        for results in picked:
            kept = results.folder.trajectories
            for number in (number for number in kept.steps() if step in (None, number)):
                where = _where(results) | {"step": number}
                try:
                    yield from (where | trace | where for trace in kept.read(number))
                except TRACE_FAULTS:
                    warnings.warn(f"{kept.file(number)} is damaged; episodes are missing", stacklevel=2)

    def _picked(self, arm: str | None, seed: int | None) -> list[RunResults]:
        plan = self.study.plan
        names = [name for known in plan.arms for name in (known.row_name, known.name)]
        arm = arm and full_name(arm, names)
        _require_known("arm", arm, names)

        def is_of_arm(run: Run) -> bool:
            """A tuned arm's name in the table stands for the runs that the table counts."""
            return arm in (None, run.arm) or (
                run.seed not in plan.tuning_seeds and plan.arm_of(run).candidate_for == arm
            )

        return [r for r in self._runs if is_of_arm(r.run) and seed in (None, r.run.seed)]

    @cached_property
    def _runs(self) -> list[RunResults]:
        return [collect_run(self.study, run) for run in needed_runs(self.study)]


def _require_known(noun: str, name: str | None, known: list[str]) -> None:
    if name is not None and name not in known:
        raise UserError(f"no {noun} {name}; {suggest(name, known)}")


def _key(results: RunResults) -> tuple[str, str, int]:
    return results.run.block, results.run.arm, results.run.seed


def _where(results: RunResults) -> dict[str, Any]:
    return dict(zip(_RUN, _key(results), strict=True))


def _frame(traces: Iterator[dict[str, Any]], columns_if_empty: list[str]) -> pd.DataFrame:
    rows = list(traces)
    for row, group in product(rows, ("metrics", "components")):
        row |= {f"{group}.{name}": value for name, value in (row.pop(group, None) or {}).items()}
    for row in rows:
        if isinstance(row.get("columns"), dict):  # a task may use the key for something else
            row |= {f"columns.{name}": value for name, value in row.pop("columns").items()}
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*_RUN, *columns_if_empty])
