"""Importers read the results of other tools. Each file in this folder is one, and is found by itself.

An importer defines `claims(file) -> bool` and `read(found, file)`; `docs/importing.md` has an example.
One that must see its files side by side defines `read_together(found, files)` in place of `read`.
One that sets `FALLBACK = True` is asked after the others.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.scores.vocabulary import bookkeeping, is_share
from ablate.spec.errors import UserError
from ablate.spec.plan import Direction, State
from ablate.spec.reader import read_json
from ablate.spec.reader.cells import Ambiguous, plain_name
from ablate.store.cells import QuestionScores

DEFAULT_DATASET = "eval"
CUT_ADVICE = "seems cut short; if it is complete, end it with a newline"


class NotScores(UserError):
    """The file is whole, but of another kind. It is skipped, where any other `UserError` counts as damage."""


@dataclass(frozen=True)
class Place:
    """Whose result something is. None where it is not known."""

    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    dataset: str | None = None
    repeat: int | None = None

    def over(self, fallback: "Place") -> "Place":
        known = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
        return replace(fallback, **known)


@dataclass(frozen=True)
class File:
    """A file of the source, with what its path says."""

    path: Path
    root: Path  # the source's folder
    place: Place  # from `--pattern`, and then from the names in the path; it always has an arm
    given: Place  # from `--pattern` alone
    named: bool  # the user picked it, as the source or by `--pattern`
    folder_in_pattern: bool  # `--pattern` accounts for the name of its folder
    cut: bool  # it lacks the final newline that the source's other tables have

    @cached_property
    def json(self) -> Any:
        """Its content as JSON, parsed once for all the importers that look at it."""
        return read_json(self.path)


@dataclass
class FoundCell:
    """One checkpoint on one benchmark. Without metrics, the source shows it to be missing."""

    metrics: dict[str, float] = field(default_factory=dict)
    damaged: bool = False
    questions: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    read_traces: Callable[[], list[dict[str, Any]]] = list  # called only when the cell is written
    read_scores: Callable[[], QuestionScores | None] | None = None  # where the traces do not give them


CellKey = tuple[int, str, int | None]  # step, benchmark, repeat


@dataclass
class FoundRun:
    cells: dict[CellKey, FoundCell] = field(default_factory=dict)
    training: dict[int, dict[str, float]] = field(default_factory=dict)  # by step
    cut_short: bool = False  # its file could not be read to the end
    state: State = "done"
    reached_end: bool | None = None  # of its schedule, if its log tells


@dataclass
class Found:
    """What has been read from a source, before it becomes a study."""

    wanted: Collection[str] = ()  # the metrics that the user named, which are scores whatever they are called
    metric: str | None = None  # `--metric`, for a file that does not say what it holds
    arms_by: Sequence[str] = ()  # `--arms_by`: the columns of a table of runs that make its arms
    has_table_of_runs: bool = False
    runs: dict[tuple[str, int], FoundRun] = field(default_factory=dict)  # by arm and seed
    skipped: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)  # skipped too, and a warning in every report
    notes: list[str] = field(default_factory=list)
    directions: dict[str, Direction] = field(default_factory=dict)  # as the source itself states them
    not_scores: dict[str, str] = field(default_factory=dict)  # the columns left out, with what each holds
    means: set[str] = field(default_factory=set)  # arms whose one run is the mean of several
    partial_metrics: set[str] = field(default_factory=set)  # those that some of several sources lack
    # Where the source is a study:
    warnings: list[tuple[str, str]] = field(default_factory=list)  # each a code and a message
    used_for_choosing: list[str] | None = None
    is_trained: bool = False
    _origins: dict[tuple[Place, str], str] = field(default_factory=dict)

    def is_score(self, name: str) -> bool:
        """Whether a column or key may be a metric. One that is not is noted in `not_scores`."""
        kind = bookkeeping(name)
        if kind is None or plain_name(name) in map(plain_name, self.wanted):
            return True
        self.not_scores[name] = kind
        return False

    def is_possible(self, metric: str, value: float, origin: str) -> bool:
        """Whether it can be a score. An accuracy of -1 stands for none, and is noted as damage."""
        if value <= -1 and value.is_integer() and is_share(metric):
            self.add_damage(Place(), f"{origin}: {metric} cannot be {value:g}, so it counts as missing")
            return False
        return True

    def scores(self) -> list[tuple[str, str, float]]:
        """Return every score as its benchmark, metric and value."""
        cells = (item for run in self.runs.values() for item in run.cells.items())
        return [(dataset, *score) for (_, dataset, _), cell in cells for score in cell.metrics.items()]

    def run(self, place: Place) -> FoundRun:
        assert place.arm is not None, "every file has a name to call its arm by"
        return self.runs.setdefault((place.arm, place.seed or 0), FoundRun())

    def cell(self, place: Place) -> FoundCell:
        self.run(place).state = "done"  # an earlier try under its name may have failed
        return self.run(place).cells.setdefault(_key(place), FoundCell())

    def put(self, place: Place, cell: FoundCell) -> None:
        """Replace a cell, as an evaluation's own folder does a table's, unless only the old has scores."""
        if cell.metrics or not self.cell(place).metrics:
            self.run(place).cells[_key(place)] = cell

    def add_unfinished(self, place: Place, state: State, origin: str) -> None:
        """Note a row that says its run did not finish. The run shows as lost."""
        self.skipped.append(f"{origin}: its run did not finish")
        if not self.run(place).cells:
            self.run(place).state = state

    def add_damage(self, place: Place, message: str) -> None:
        self.skipped.append(message)
        self.damage.append(message)
        if place.seed is not None or (place.arm, 0) in self.runs:  # the file is known to be one run's
            self.run(place).cut_short = True

    def add_score(self, place: Place, metric: str, value: float | None, origin: str) -> None:
        """Add a score, or a gap for None. `origin` names the file and line, in case of a second value."""
        cell = self.cell(place)
        if value is None or not self.is_possible(metric, value, origin):
            return
        if cell.metrics.setdefault(metric, value) != value:
            raise Ambiguous(
                f"{origin}: {metric} of {place.arm} is {value:g}, but {cell.metrics[metric]:g} in "
                f"{self._origins.get((place, metric), 'another file')}; tell them apart by "
                "arm, seed, step or dataset, with columns or --pattern"
            )
        self._origins.setdefault((place, metric), origin)


def _key(place: Place) -> CellKey:
    return place.step or 0, place.dataset or DEFAULT_DATASET, place.repeat
