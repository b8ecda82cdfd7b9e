"""Reads what a run has produced so far: its state, its scores and its training log."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ablate.dependencies.records import Records
from ablate.scheduling.scheduler import run_state
from ablate.scores.checkpoints import Checkpoint, Evaluation, Gap, checkpoints_of, read_cells
from ablate.spec.plan import Arm, Run, Setup, State
from ablate.store.runs import RunFolder
from ablate.store.study import Study

TRACE_FAULTS = (OSError, EOFError, ValueError, TypeError, zlib.error)  # of reading a damaged file of traces


Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class RunResults:
    run: Run
    state: State
    error: str | None
    start: Checkpoint | None
    checkpoints: list[Checkpoint]  # oldest first
    evaluations: list[Evaluation]
    gaps: list[Gap]
    folder: RunFolder
    provenance: dict[str, Any]
    records: Records
    learns_nothing: bool = False  # by design: it is a control, or has no reward left

    @cached_property
    def training(self) -> list[dict[str, Any]]:
        return [r for r in self.folder.read_metrics() if isinstance(r, dict) and is_number(r.get("step"))]

    @cached_property
    def used_in_training(self) -> list[Any]:
        """The journal of what training read. Empty for a forked or reused run, whose code may differ."""
        return [] if self.run.fork or self.run.reused else self.records.entries(self.run.id)

    @cached_property
    def used_in_evaluation(self) -> list[Any]:
        return [entry for found in self.evaluations for entry in self.records.entries(found.cell.id)]

    @property
    def history(self) -> list[Checkpoint]:
        """The start policy, then the run's own checkpoints."""
        return [self.start, *self.checkpoints] if self.start else self.checkpoints


@dataclass(eq=False)
class ArmResults:
    arm: Arm
    runs: list[RunResults]

    @property
    def setups(self) -> list[Setup]:
        """The runs' own setups, or else the arm's. An imported arm has none."""
        own = [results.run.setup for results in self.runs if results.run.setup]
        return own or ([self.arm.setup] if self.arm.setup else [])


def collect_run(study: Study, run: Run) -> RunResults:
    """Read a run's state and the summaries of its evaluations. Its log and traces are read on demand."""
    folder = study.run_folder(run)
    state, error = run_state(study, run)
    start, start_gaps = read_cells(study, run, run.start_cells)
    own, gaps = read_cells(study, run, run.cells)
    return RunResults(
        run=run,
        state=state,
        error=error,
        start=next(iter(checkpoints_of(start)), None),
        checkpoints=checkpoints_of(own),
        evaluations=start + own,
        gaps=start_gaps + gaps,
        folder=folder,
        provenance=folder.provenance(),
        records=Records(study.store),
        learns_nothing=_learns_nothing(study.plan.arm_of(run)),
    )


def _learns_nothing(arm: Arm) -> bool:
    weights = arm.setup.config.get("reward", {}).get("weights") if arm.setup else None
    return bool(arm.control or (weights and not any(weights.values())))


def evaluations_of(runs: Iterable[RunResults]) -> list[Evaluation]:
    return [evaluation for results in runs for evaluation in results.evaluations]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def series(records: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    """Return the steps at which a training metric was logged, each with its value."""
    return [(record["step"], record[key]) for record in records if is_number(record.get(key))]


def grouped(pairs: Iterable[tuple[Key | None, Value]]) -> dict[Key, list[Value]]:
    """Return the values under each key, in their order. Pairs whose key is None are left out."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        if key is not None:
            groups.setdefault(key, []).append(value)
    return groups
