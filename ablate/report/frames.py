"""A study as tidy pandas frames: what `ablate.load` returns."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from ablate.report.build import Report
from ablate.report.metrics import View
from ablate.report.results import TRACE_FAULTS, RunResults, collect_run
from ablate.spec.errors import UserError, suggest
from ablate.store.study import Study

_RUN = ["block", "arm", "seed"]


class Results:
    """Each frame is read when it is first asked for. Step 0 is the start policy.

    >>> results = ablate.load("reward_weights")
    >>> results.scores.query("metric == 'em'").pivot_table("value", "step", "arm")
    """

    def __init__(self, study: Study) -> None:
        self.study = study

    def __repr__(self) -> str:
        plan = self.study.plan
        return f"<Results of {plan.name}: {len(plan.arms)} arms, {len(plan.runs)} runs>"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The default table, as in `ablation_summary.json`."""
        return Report.of(self.study, View()).summary

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each run, checkpoint, benchmark and metric. `state` tells unfinished runs apart."""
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
        """A row for each run, step and logged quantity."""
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
        """A row for each trace, with `metrics.<name>` and `components.<name>` columns.

        Without `step`, each run's last evaluated checkpoint. Only the cells asked for are read.
        """
        rows = [_flat(trace) for trace in self.iter_traces(arm=arm, seed=seed, step=step, dataset=dataset)]
        return (
            pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*_RUN, "step", "dataset", "id", "sample"])
        )

    def iter_traces(
        self,
        *,
        arm: str | None = None,
        seed: int | None = None,
        step: int | None = None,
        dataset: str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The same traces one at a time, for a study too large for memory."""
        _require_known("dataset", dataset, [name for b in self.study.plan.blocks for name in b.datasets])
        for results in self._picked(arm, seed):
            wanted = (
                results.checkpoints[-1:] if step is None else [c for c in results.history if c.step == step]
            )
            for evaluation in (e for c in wanted for repeats in c.evaluations.values() for e in repeats):
                cell, folder = evaluation.cell, evaluation.folder
                if dataset in (None, cell.dataset) and folder.traces_file.exists():
                    where = dict(
                        zip(
                            [*_RUN, "step", "dataset"], [*_key(results), cell.step, cell.dataset], strict=True
                        )
                    )
                    try:
                        yield from (where | trace | where for trace in folder.traces())
                    except TRACE_FAULTS:
                        warnings.warn(
                            f"{folder.traces_file} is damaged; its later traces are missing", stacklevel=2
                        )

    def trajectories(
        self, *, arm: str | None = None, seed: int | None = None, step: int | None = None
    ) -> pd.DataFrame:
        """A row for each training episode that `train.keep_trajectories` kept, at every step or at one.

        The columns are those of `traces()`, with `group`, `reward` and `advantage`.
        """
        rows = [_flat(trace) for trace in self.iter_trajectories(arm=arm, seed=seed, step=step)]
        columns = [*_RUN, "step", "id", "group", "sample", "reward", "advantage"]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns)

    def iter_trajectories(
        self, *, arm: str | None = None, seed: int | None = None, step: int | None = None
    ) -> Iterator[dict[str, Any]]:
        picked = self._picked(arm, seed)
        if not any(results.trajectories.steps() for results in self._runs):
            raise UserError("the study has no training trajectories; train with train.keep_trajectories=true")
        for results in picked:
            kept = results.trajectories
            for number in (number for number in kept.steps() if step in (None, number)):
                where = dict(zip([*_RUN, "step"], [*_key(results), number], strict=True))
                try:
                    yield from (where | trace | where for trace in kept.read(number))
                except TRACE_FAULTS:
                    warnings.warn(f"{kept.file(number)} is damaged; episodes are missing", stacklevel=2)

    def _picked(self, arm: str | None, seed: int | None) -> list[RunResults]:
        _require_known("arm", arm, [known.name for known in self.study.plan.arms])
        return [r for r in self._runs if arm in (None, r.run.arm) and seed in (None, r.run.seed)]

    @cached_property
    def _runs(self) -> list[RunResults]:
        return [collect_run(self.study, run) for run in self.study.plan.runs]


def _require_known(noun: str, name: str | None, known: list[str]) -> None:
    if name is not None and name not in known:
        raise UserError(f"no {noun} {name}; {suggest(name, known)}")


def _key(results: RunResults) -> tuple[str, str, int]:
    return results.run.block, results.run.arm, results.run.seed


def _flat(trace: dict[str, Any]) -> dict[str, Any]:
    for group in ("metrics", "components"):
        trace |= {f"{group}.{name}": value for name, value in (trace.pop(group, None) or {}).items()}
    return trace
