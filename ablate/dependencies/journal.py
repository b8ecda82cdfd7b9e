"""The list of what the user's code has used, written as it happens, so that it survives a crash.

A journal is a folder with one file for each machine. A line is `[kind, name, value]`:

    code      a module that was imported; the name of its copy among the store's sources
    main      the same, for a file that was run as a script
    bytes     a file that was read; its fingerprint, or null if it was not there
    text      the same, for a file that was read with Python's translation of line ends
    exists    a path that was only looked for; true or false
    listing   a glob pattern; the paths that it found
    variable  an environment variable; its hash, or null if it was unset
    wrote     a file that the code wrote, or a pattern for many; so it is no input
"""

from __future__ import annotations

import glob
import json
import os
import time
from collections import Counter
from collections.abc import Iterable

from ablate.dependencies import contents, scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Entry = tuple[str, str, "Any"]

# A cache may have a file for each completion. From this many on, one pattern stands for them.
MOST_OUTPUTS_IN_A_FOLDER = 100
BUILT = b"built"  # the code had found the file missing, so it has not just added to an earlier one
_SETTLE_SECONDS = 1


def read(folder: str) -> list[Entry]:
    """Return the distinct entries. A line that a crash has cut is left out."""
    lines: dict[bytes, None] = {}
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        with open(os.path.join(folder, name), "rb") as file:
            lines.update(dict.fromkeys(file))
    entries = []
    for line in lines:
        try:
            kind, name, value = json.loads(line)
        except ValueError:
            continue
        entries.append((kind, name, value))
    return entries


def append(folder: str, entries: Iterable[Entry]) -> None:
    """Add entries to this machine's own file, since NFS cannot append safely from two machines."""
    text = "".join(f"\n{json.dumps(entry)}\n" for entry in entries)
    os.makedirs(folder, exist_ok=True)
    machine = scope.hashed(os.uname().nodename, "")[:8]
    with open(os.path.join(folder, f"{machine}.jsonl"), "ab", buffering=0) as file:
        file.write(text.encode())


def extend(folder: str, entries: Iterable[Entry]) -> None:
    """Append those of `entries` that the journal does not have yet."""
    known = {json.dumps(entry) for entry in read(folder)}
    new = [entry for entry in entries if json.dumps(entry) not in known]
    if new:
        append(folder, new)


def name_of(path: str, project: str) -> str:
    """Return a path as it is recorded: relative to the project if it lies there, so that it can move."""
    return path.removeprefix(os.path.join(project, ""))


def left_by_code(memo: str, name: str, fingerprint: str | None) -> str:
    """Return the marker that the user's code has left a file with this content. It may hold `BUILT`."""
    return os.path.join(memo, "written", scope.hashed(name, str(fingerprint)))


class Journal:
    """Takes absolute paths. What is asked for again and has not changed is not written again."""

    def __init__(self, folder: str, project: str, store: str) -> None:
        self._folder, self._project = folder, project
        self._sources = os.path.join(store, "sources")
        self._memo = os.path.join(store, "memo", "contents")
        self._known: dict[tuple[str, str], Any] = {}
        self._written: set[str] = set()
        self._outputs: Counter[str] = Counter()
        self._undecided: dict[str, object] = {}  # files that may be written unseen, and their stamps
        self._settled = time.monotonic()

    def code(self, path: str, source: bytes, as_main: bool) -> None:
        if not self._is_output(path):
            self._add("main" if as_main else "code", path, contents.keep_source(self._sources, source))

    def file(self, path: str, as_text: bool = False) -> None:
        kind, stamp = "text" if as_text else "bytes", contents.stamp(path)
        if self._is_output(path) or self._known.get((f"{kind} stamp", path), ()) == stamp:
            return
        if (stamp or not os.path.exists(path)) and not contents.holds_only_a_key(path):
            self._add(kind, path, contents.fingerprint(path, as_text, self._memo))
        self._known[f"{kind} stamp", path] = stamp

    def exists(self, path: str) -> None:
        if not self._is_output(path):
            self._add("exists", path, os.path.exists(path))

    def listing(self, folder: str, pattern: str) -> None:
        whole = os.path.join(glob.escape(folder), pattern)
        if ("listed", whole) not in self._known:
            self._known["listed", whole] = True
            found = [name_of(path, self._project) for path in contents.listing(whole)]
            append(self._folder, [("listing", name_of(whole, glob.escape(self._project)), found)])

    def variable(self, name: str, value: str | None) -> None:
        self._add("variable", name, value)

    def wrote(self, path: str) -> None:
        if self._is_output(path):
            return
        self._written.add(path)
        self._add("wrote", path, None)
        if os.path.dirname(path) != self._project:
            self._outputs[_siblings(path)] += 1
            if self._outputs[_siblings(path)] == MOST_OUTPUTS_IN_A_FOLDER:
                self._add("wrote", _siblings(path), None)

    def may_write(self, path: str) -> None:
        """Note a file that is open for reading and writing. It is an output once it has changed."""
        if not self._is_output(path):
            self._undecided.setdefault(path, _with_log(path))

    def settle(self, at_once: bool = False) -> None:
        """Find out which of the files that may be written have been."""
        if self._undecided and (at_once or time.monotonic() - self._settled > _SETTLE_SECONDS):
            self._settled = time.monotonic()
            for path, before in list(self._undecided.items()):
                if _with_log(path) != before:
                    del self._undecided[path]
                    self.wrote(path)

    def close(self) -> None:
        """Mark what the code leaves behind, for jobs that only read it, such as a cache that is full."""
        self.settle(at_once=True)
        for path in list(self._written):
            stamp = contents.stamp(path)
            if stamp and stamp[0] < contents.LARGE_BYTES:
                content = contents.fingerprint(path, False, self._memo)
                marker = left_by_code(self._memo, name_of(path, self._project), content)
                was_missing = any(not self._known.get((k, path), True) for k in ("exists", "bytes", "text"))
                contents.write_once(marker, BUILT if was_missing else b"")

    def _is_output(self, path: str) -> bool:
        return path in self._written or self._outputs.get(_siblings(path), 0) >= MOST_OUTPUTS_IN_A_FOLDER

    def _add(self, kind: str, name: str, value: Any) -> None:
        if self._known.get((kind, name), ()) != value:
            self._known[kind, name] = value
            append(self._folder, [(kind, name_of(name, self._project), value)])


def _siblings(path: str) -> str:
    return os.path.join(os.path.dirname(path), f"*{os.path.splitext(path)[1]}")


def _with_log(path: str) -> object:
    """Return the stamps of a file and of the log that SQLite writes changes to. Reading leaves it empty."""
    log = contents.stamp(f"{path}-wal")
    return contents.stamp(path), log[:2] if log and log[0] else None
