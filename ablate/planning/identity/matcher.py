"""Gives each planned result an id: that of a stored result which is still good, or else one never used."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from ablate.dependencies.present import Present
from ablate.dependencies.records import Record, Records
from ablate.spec.ids import digest
from ablate.spec.schema import flatten


class Progress(IntEnum):
    LOST = -1  # its weights were deleted and its scores were not, so its id cannot be used again
    NONE = 0
    BEGUN = 1
    DONE = 2


@dataclass(frozen=True)
class Wanted:
    """A result that a plan asks for."""

    first_id: str  # the hash of its identity
    key: str  # the hash of `record.settings`, and of its seed or checkpoint
    record: Record
    progress: Callable[[str], Progress]  # of the result with a given id
    # Whether a result without a record, which the first release has stored under `first_id`, is good.
    accepts: Callable[[str], bool] = lambda _: True
    presumed_journal: Callable[[], list[Any]] = list  # what such a result is taken to have used


class Matcher:
    """Chooses the ids of one command's results. It stores nothing about work to come until `commit`."""

    def __init__(self, present: Present, shown: dict[str, dict[str, Any]]) -> None:
        self.present = present
        self.records = Records(present.store)
        # The config of each run and cell that the study has shown. Of two good results, it keeps its own.
        self.shown = shown
        self.reasons: dict[str, str] = {}  # a phrase for each trait
        self.wanted: dict[str, Record] = {}  # by the chosen id
        self.adopted: set[str] = set()  # results that had no record
        self.loaded: dict[str, str] = {}  # the code that the preflight imported, as in `Record.code`
        self._new: list[str] = []
        self._retired: list[str] = []
        self._choices: dict[str, dict[str, Any]] = {}

    def choose(self, wanted: Wanted, again: bool = False) -> str:
        """Return the result's id. With `again`, no result that has been begun is good enough."""
        used, free = self._ids_in_use(wanted)
        if wanted.progress(free) > Progress.NONE:
            self._adopt(free, wanted)
            used, free = self._ids_in_use(wanted)
        candidates = dict.fromkeys([*used, *self.records.with_key(wanted.key)])
        good = [result for result in candidates if self._is_good(result, wanted)]
        if again:
            self.retire([result for result in good if wanted.progress(result) > Progress.NONE])
            good = [result for result in good if not self.records.is_retired(result)]
        chosen = max(good, key=lambda result: (wanted.progress(result), result in self.shown), default=free)
        if self.records.key_of(chosen) is None:
            from_scratch = again or any(map(self.records.is_retired, used))
            record = wanted.record.model_copy(update={"from_scratch": from_scratch})
            self.records.add(chosen, wanted.key, record)
            self._new.append(chosen)
        self.wanted[chosen] = wanted.record
        return chosen

    def choose_plain(self, first_id: str, is_stored: Callable[[str], bool], again: bool) -> str:
        """Return the id of a result whose identity says it all. It needs no record."""
        result, count = first_id, 0
        while self.records.is_retired(result) or (again and is_stored(result)):
            self.retire([result])
            count += 1
            result = digest([first_id, count])
        return result

    def commit(self) -> None:
        """Store the new records, and what `--retrain` and `--reuse` have decided."""
        for result in self._retired:
            self.records.retire(result, stored=True)
        for result in self._new:
            self.records.write(result)
        for choice, content in self._choices.items():
            self.present.store.remember("choices", choice, content)
        self._retired, self._new, self._choices = [], [], {}

    def changes(self, result: str, wanted: Record, present: Present | None = None) -> list[str]:
        """Return what differs between the code, files and variables of a result and the present ones."""
        made = self.records.read(result) or wanted
        return (present or self.present).changes(made, self.records.entries(result), wanted)

    def causes(self, result: str, wanted: Record) -> list[str] | None:
        """Return why a stored result is not the wanted one, or None if it has no record to tell by."""
        made = self.records.read(result)
        if self.records.is_retired(result):
            return ["--retrain was given"]
        if made is None or not made.settings:
            return None
        names = made.data | wanted.data
        settings = setting_changes(made.settings, wanted.settings, names, self.reasons)
        return settings + self.changes(result, wanted)

    def remember(self, choice: str, result: str, wanted: Record) -> None:
        """Store under `choice` that `result` will do for `wanted`, while its inputs stay as they are now."""
        entries = self.present.renewed(self.records.entries(result))
        self._choices[choice] = {"record": wanted.model_dump(), "entries": entries}

    def holds(self, choice: str, wanted: Record) -> bool:
        """Return whether nothing that matters has changed since `choice` was remembered."""
        stored = self.present.store.recall("choices", choice)
        if stored is None or digest(stored["record"]["settings"]) != digest(wanted.settings):
            return False
        return not self.present.changes(Record.model_validate(stored["record"]), stored["entries"], wanted)

    def changed_since(self, results: Iterable[str]) -> list[str]:
        """Return what has changed since this command planned these results."""
        now = Present(self.present.store, self.present.project, self.present.launcher)
        known = [result for result in dict.fromkeys(results) if result in self.wanted]
        changes = [change for result in known for change in self.changes(result, self.wanted[result], now)]
        return list(dict.fromkeys(changes))

    def sources(self) -> dict[str, str]:
        """Return the path of each file of code that planning has seen, with the path of its copy."""
        code = dict(self.loaded)
        for record in self.wanted.values():
            code |= record.code
        project, sources = self.present.project, self.records.sources
        return {str(project / name): str(sources / copy) for name, copy in code.items()}

    @cached_property
    def evaluated(self) -> set[str]:
        """The ids of the policies that have a folder of evaluations."""
        return {path.name for path in self.present.store.evals.glob("*")}

    def _ids_in_use(self, wanted: Wanted) -> tuple[list[str], str]:
        """Return the ids that results of this identity have had, and the next one."""
        used, result = [], wanted.first_id
        while self.records.knows(result) or wanted.progress(result) is Progress.LOST:
            used.append(result)
            result = digest([wanted.first_id, len(used)])
        return used, result

    def _is_good(self, result: str, wanted: Wanted) -> bool:
        if self.records.key_of(result) not in (None, wanted.key) or self.records.is_retired(result):
            return False
        progress, made = wanted.progress(result), self.records.read(result)
        # What the code of an unfinished result is yet to read may depend on where that code lies.
        is_elsewhere = made is not None and made.places != wanted.record.places
        if progress is Progress.LOST or (is_elsewhere and progress is not Progress.DONE):
            return False
        return not self.changes(result, wanted.record)

    def _adopt(self, result: str, wanted: Wanted) -> None:
        """Give a record to a result that has none. By its id, its planned inputs are the present ones."""
        if not wanted.accepts(result):
            self.records.add(result, "unknown", Record(settings={}))
            return
        self.records.add(result, wanted.key, wanted.record)
        self.records.write(result)
        self.records.extend(result, wanted.presumed_journal())
        self.adopted.add(result)

    def retire(self, results: list[str]) -> None:
        for result in results:
            if not self.records.is_retired(result):
                self.records.retire(result, stored=False)
                self._retired.append(result)


def setting_changes(
    before: dict[str, Any], after: dict[str, Any], names: dict[str, str], reasons: dict[str, str]
) -> list[str]:
    """Return the differences between two results' settings. `names` has the file behind each fingerprint."""
    apart = ("traits", "start")
    old, new = (flatten({k: v for k, v in side.items() if k not in apart}) for side in (before, after))
    changes = []
    for key in dict.fromkeys([*new, *old]):
        was, now = old.get(key), new.get(key)
        if was == now:
            continue
        if isinstance(now, str) and now in names and was is not None:
            changes.append(f"{names[now]} changed")
        else:
            shown = ("the default" if v is None else names.get(str(v), v) for v in (was, now))
            changes.append("{} changed from {} to {}".format(key, *shown))
    had, has = before.get("traits", {}), after.get("traits", {})
    traits = (name for name in had | has if had.get(name) != has.get(name))
    return changes + [reasons.get(name, f"{name} changed") for name in traits]
