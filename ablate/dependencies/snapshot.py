"""A copy of the project's Python files, so that a queued job runs the code that was planned.

A module keeps its own path as `__file__`. Only its text comes from the copy.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

from ablate.dependencies import contents

# A project may be a home folder. The files nearest to its top are taken, besides those known to be needed.
MOST_FILES, MOST_ENTRIES, MOST_BYTES = 2000, 100_000, 1 << 20
_NO_SOURCES = ("__pycache__", "node_modules", "site-packages", "wandb")
_MARKS_OF_OTHER_THINGS = frozenset({"pyvenv.cfg", "conda-meta", ".store", "experiments_meta.json"})
_INDEX = "index.json"


class Snapshot:
    """It is also a finder of modules, for those whose files have been deleted or renamed since."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._index: dict[str, str] | None = None

    def take(self, project: str, copies: Mapping[str, str]) -> None:
        """Copy the project's code. For a path in `copies`, the text is that of the file given there."""
        index = {}
        for path, origin in ({path: path for path in _sources(project)} | dict(copies)).items():
            try:
                index[os.path.realpath(path)] = contents.keep_source(self._folder, contents.read(origin))
            except OSError:
                continue
        contents.write_once(os.path.join(self._folder, _INDEX), json.dumps(index).encode())

    def read(self, path: str) -> bytes | None:
        """Return the text that a file had, or None if the snapshot lacks it."""
        if self._index is None:
            self._index = json.loads(contents.read(os.path.join(self._folder, _INDEX)))
        name = self._index.get(os.path.realpath(path))
        return None if name is None else contents.read(os.path.join(self._folder, name))

    def find_spec(self, name: str, folders: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        for folder in folders or sys.path:
            stem = os.path.join(folder, name.rpartition(".")[2])
            for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if self.read(path) is not None:
                    return spec_from_file_location(name, os.path.abspath(path))
        return None


def _sources(project: str) -> Iterator[str]:
    waiting, seen, files, entries = [project], set(), 0, 0
    while waiting and entries < MOST_ENTRIES:
        folder = waiting.pop(0)
        try:
            found = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            continue
        entries += len(found)
        is_other = folder != project and any(entry.name in _MARKS_OF_OTHER_THINGS for entry in found)
        if is_other or os.path.realpath(folder) in seen:
            continue
        seen.add(os.path.realpath(folder))
        for entry in found:
            if entry.name.startswith(".") or entry.name in _NO_SOURCES:
                continue
            if entry.is_dir():
                waiting.append(entry.path)
            elif entry.name.endswith(".py") and entry.is_file() and entry.stat().st_size <= MOST_BYTES:
                files += 1
                if files > MOST_FILES:
                    return
                yield entry.path
