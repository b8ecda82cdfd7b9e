"""Lets the variants of a sweep share the work on their data, in the one process that checks them all.

Outside `sharing`, nothing is kept. Inside, values are kept as bytes, so that each variant gets a copy of its
own. The watcher has one journal for the process, so what the first variant opens counts for all.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ablate.spec.reader import Reading

T = TypeVar("T")

_MOST_STATES = 200  # of a file's `Reading`. Each is a copy, and every repeated header makes one.


@dataclass
class _Kept:
    files: set[Path] = field(default_factory=set)
    values: dict[bytes, bytes] = field(default_factory=dict)
    # Each row with what the reader had noticed by then, and what it had noticed at the end.
    rows: dict[bytes, tuple[list[tuple[bytes, Reading]], Reading]] = field(default_factory=dict)
    tables: dict[bytes, dict[bytes, Any]] = field(default_factory=dict)


_kept: _Kept | None = None


@contextmanager
def sharing() -> Iterator[None]:
    """Keep what the functions below are given, until the context ends."""
    global _kept
    before, _kept = _kept, _Kept()
    try:
        yield
    finally:
        _kept = before


def share_files(files: Iterable[str | None]) -> None:
    """Allow the rows of these inputs to be kept. Any other file may be one that a task writes anew."""
    if _kept:
        _kept.files.update(Path(file) for file in files if file)


def key_of(value: Any) -> bytes:
    """Return a short key for plain data."""
    return hashlib.blake2b(repr(value).encode(errors="surrogatepass"), digest_size=16).digest()


def once(key: Any, make: Callable[[], T]) -> T:
    """Return what `make` returns, or a copy of what it returned before. `key` is all that it depends on.

    Example:
        once(("shop", category, size), lambda: generate_rows(category, size))
    """
    if not _kept:
        return make()
    short = key_of(key)
    if short in _kept.values:
        copy: T = pickle.loads(_kept.values[short])
        return copy
    value = make()
    _kept.values[short] = pickle.dumps(value)
    return value


def shared_table(key: Any) -> dict[bytes, Any]:
    """Return the dict that all variants with this key fill. Its values must be immutable."""
    return _kept.tables.setdefault(key_of(key), {}) if _kept else {}


def shared_rows(path: Path, key: Any, rows: Iterator[T], reading: Reading) -> Iterator[T]:
    """Return `rows`, or copies of those of an earlier call with this file and key.

    `rows` must do no work until it is asked, and fill `reading`. The copies fill it in the same way, row
    by row, since a task may stop early.
    """
    if not (_kept and path in _kept.files):
        return rows
    short = key_of((path, key))
    if short in _kept.rows:
        return _copies(*_kept.rows[short], reading)
    return _keeping(rows, reading, _kept, short)


def _keeping(rows: Iterator[T], reading: Reading, kept: _Kept, key: bytes) -> Iterator[T]:
    entries, states = [], [deepcopy(reading)]
    for row in rows:
        if reading != states[-1]:
            states.append(deepcopy(reading))
        entries.append((pickle.dumps(row), states[-1]))
        yield row
        if len(states) > _MOST_STATES:
            yield from rows
            return
    kept.rows[key] = entries, deepcopy(reading)


def _copies(entries: list[tuple[bytes, Reading]], last: Reading, reading: Reading) -> Iterator[Any]:
    shown = None
    for row, state in entries:
        if state is not shown:
            vars(reading).update(vars(deepcopy(state)))
            shown = state
        yield pickle.loads(row)
    vars(reading).update(vars(deepcopy(last)))
