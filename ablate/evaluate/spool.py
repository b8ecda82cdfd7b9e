"""A benchmark's rows on disk, so that an evaluation holds a batch of them and not all."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import overload

from ablate.spec.reader import Row


class SpooledRows(Sequence[Row]):
    """The file has no name, so nothing else can write to it, and it goes with the process."""

    def __init__(self, rows: Iterable[Row], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._in_memory: dict[int, Row] = {}  # rows with a task's own objects that cannot be pickled
        for number, row in enumerate(rows):
            try:
                content = pickle.dumps(row)
            except (pickle.PicklingError, TypeError, AttributeError):
                content, self._in_memory[number] = b"", row
            self._offsets.append(self._offsets[-1] + self._file.write(content))
        self._file.flush()
        self._shown: Sequence[int] = range(len(self._offsets) - 1)

    def keep(self, numbers: Sequence[int]) -> None:
        self._shown = numbers

    def __len__(self) -> int:
        return len(self._shown)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(self._read, self._shown[index]))
        return self._read(self._shown[index])

    def _read(self, number: int) -> Row:
        start, end = self._offsets[number : number + 2]
        if start == end:
            return self._in_memory[number]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row
