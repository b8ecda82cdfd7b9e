"""The stored values of components with `cache: true`, shared by all runs under a root."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ablate.dependencies import watcher
from ablate.dependencies.journal import extend, read
from ablate.dependencies.records import Records
from ablate.spec.ids import digest
from ablate.store.files import try_json, write_json
from ablate.store.root import Store
from ablate.tasks.components.loading import Component

Values = list[Any]  # one component's scores of a batch: numbers or None, or verl's results


class StoredVerdicts:
    """Reads and writes the cached values, and keeps track of what they depend on.

    A cached value saves a call, so the job does not see which files that call reads. Therefore a cache has a
    journal too. It learns what its writers have used, and passes that on to its readers.
    """

    def __init__(self, store: Store, ids: Mapping[str, str], planned: frozenset[str] = frozenset()) -> None:
        """Open the caches whose `ids` are given by component. `planned` has the config's own files."""
        self._store, self._ids, self._planned = store, ids, planned
        self._records = Records(store)
        self._read: set[str] = set()
        self._written: dict[str, int] = {}  # how long this job's journal was when a cache last learned of it

    def get(self, component: Component, arguments: dict[str, Any]) -> Values | None:
        """Return the stored values for these arguments, or None."""
        values: Values | None = try_json(self._file(component, arguments))
        if values is not None and component.name not in self._read:
            self._read.add(component.name)
            self.pass_on()
        return values

    def put(self, component: Component, arguments: dict[str, Any], values: Values) -> None:
        """Store the values, and add what this job has used to the cache's journal."""
        own = watcher.journal_folder()
        if own:
            length = sum(file.stat().st_size for file in Path(own).glob("*"))
            if self._written.get(component.name) != length:
                self._written[component.name] = length
                unplanned = (entry for entry in read(own) if entry[1] not in self._planned)
                self._records.extend(self._ids[component.name], unplanned)
        write_json(self._file(component, arguments), values)

    def pass_on(self) -> None:
        """Add to this job's journal what the caches that it has read depend on."""
        own = watcher.journal_folder()
        if own:
            for name in self._read:
                extend(own, self._records.entries(self._ids[name]))

    def _file(self, component: Component, arguments: dict[str, Any]) -> Path:
        seen = {name: repr(value) for name, value in arguments.items() if name != "episodes"}
        key = digest(seen) + digest([seen])  # 96 bits: a long study asks for millions
        return self._store.verdicts(self._ids[component.name]) / key[:2] / f"{key}.json"
