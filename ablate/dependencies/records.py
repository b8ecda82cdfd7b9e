"""`.store/records`: for each result, what it was planned with, and what its code was seen to use."""

import os
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.dependencies import journal
from ablate.dependencies.journal import Entry
from ablate.store.files import content_file, create_once, try_model, write_json
from ablate.store.root import Store

_RETIRED = ".retired"


class Record(BaseModel):
    """What is known of a result's inputs before it is made. Paths are relative to the project if below it."""

    settings: dict[str, Any]  # all that decides the result but its seed, its code and `files`
    places: list[str] = []  # the files of code and the other files that the settings name
    code: dict[str, str] = {}  # those and their imports, each with the name of its copy among the sources
    files: dict[str, list[str | None]] = {}  # fingerprints of named and declared files: as bytes, and as text
    data: dict[str, str] = {}  # the names of the data sets and models, by their fingerprints in `settings`
    unweighted: list[tuple[str, str]] = []  # components that the result does not need, by file and name
    scripts: list[str] = []  # the code that is run as `__main__`
    family: str | None = None  # shared by the runs that differ only in where they end
    from_scratch: bool = False  # made by `--retrain`, and so never a continuation of a shorter run


class Records:
    """The folder is listed once. A record is never changed, and outlives its result, so no id is reused."""

    def __init__(self, store: Store) -> None:
        self.path = store.path / "records"
        self.sources = store.path / "sources"
        self._read: dict[str, Record | None] = {}

    def key_of(self, result: str) -> str | None:
        """Return the hash of a result's settings and seed. Under one key, only code and files differ."""
        return self._keys.get(result)

    def with_key(self, key: str) -> list[str]:
        return self._results.get(key, [])

    def knows(self, result: str) -> bool:
        return result in self._keys or result in self._names or self.is_retired(result)

    def read(self, result: str) -> Record | None:
        if result not in self._read and result in self._keys:
            self._read[result] = try_model(Record, self._file(result))
        return self._read.get(result)

    def add(self, result: str, key: str, record: Record) -> None:
        """Add a record in memory. `write` stores it."""
        self._keys[result], self._read[result] = key, record
        self._results.setdefault(key, []).append(result)

    def write(self, result: str) -> None:
        record = self._read[result]
        assert record is not None
        write_json(self._file(result), record.model_dump(exclude_defaults=True))

    def is_retired(self, result: str) -> bool:
        return result + _RETIRED in self._names

    def retire(self, result: str, stored: bool) -> None:
        """Let no later plan take this result. Unless it is `stored`, that holds for this object alone."""
        self._names.add(result + _RETIRED)
        if stored:
            write_json(self.path / (result + _RETIRED), {})

    def journal(self, result: str) -> Path:
        return self.path / result

    def entries(self, result: str) -> list[Entry]:
        return journal.read(str(self.journal(result)))

    def extend(self, result: str, entries: Iterable[Entry]) -> None:
        journal.extend(str(self.journal(result)), entries)

    @cached_property
    def salt(self) -> str:
        """Random text that goes into the hash of each variable. Of two commands at once, the first wins."""
        path = self.path / "salt"
        if not path.exists():
            create_once(path, os.urandom(16).hex())
        return content_file(path).read_text()

    def _file(self, result: str) -> Path:
        return self.path / f"{self._keys[result]}.{result}.json"

    @cached_property
    def _names(self) -> set[str]:
        return {path.name for path in self.path.iterdir()} if self.path.is_dir() else set()

    @cached_property
    def _keys(self) -> dict[str, str]:
        names = (name.split(".") for name in sorted(self._names) if name.endswith(".json"))
        return {parts[1]: parts[0] for parts in names if len(parts) == 3}

    @cached_property
    def _results(self) -> dict[str, list[str]]:
        results = defaultdict(list)
        for name in sorted(self._names):
            key, _, rest = name.partition(".")
            if key and rest.endswith(".json"):
                results[key].append(rest.removesuffix(".json"))
        return dict(results)


class Outputs:
    """The files that a journal shows to be written by the code itself."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._names = {name for kind, name, _ in entries if kind == "wrote"}
        self._patterns = [name for name in self._names if "/*" in name]

    def __contains__(self, name: str) -> bool:
        return name in self._names or any(fnmatch(name, pattern) for pattern in self._patterns)


def disagreements(entries: list[Entry]) -> list[str]:
    """Return the files and variables that have more than one value in the journals of several results."""
    outputs, values = Outputs(entries), defaultdict(set)
    for kind, name, value in entries:
        if kind == "variable" or (kind in ("bytes", "text") and name not in outputs):
            values[kind, name].add(value)
    return sorted({name for (_, name), found in values.items() if len(found) > 1})
