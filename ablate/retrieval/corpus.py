"""A corpus as a user's file, and as a folder from which any passage is read without loading the others."""

import json
import mmap
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ablate.retrieval.base import Passage
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.spec.reader.cells import as_id, is_missing, with_plain_names

_LINES, _OFFSETS = "passages.jsonl", "offsets.npy"


def read_corpus(path: Path) -> Iterator[Passage]:
    """Rows of `contents`, or of `text` and perhaps `title`. A row without an `id` gets its number."""
    number = -1
    for number, (place, row) in enumerate(read_rows(path, header_has=("id", "title", "contents", "text"))):
        known = {name: value for name, value in with_plain_names(row).items() if not is_missing(value)}
        text = known.get("contents", known.get("text"))
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"{place}: a passage needs text under `contents`; the row has {', '.join(row)}")
        if "contents" not in known:
            text = f'"{known.get("title") or ""}"\n{text}'
        yield Passage(as_id(known.get("id", "")) or str(number), text.replace("\r\n", "\n").strip())
    if number < 0:
        raise UserError(f"{path} has no passages")


class StoredPassages:
    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / _OFFSETS, mmap_mode="r")
        with (folder / _LINES).open("rb") as lines:
            self._lines = mmap.mmap(lines.fileno(), 0, access=mmap.ACCESS_READ)

    @staticmethod
    def write(passages: Iterable[Passage], folder: Path) -> None:
        offsets = array("q", [0])
        with (folder / _LINES).open("wb") as lines:
            for passage in passages:
                line = json.dumps([passage.id, passage.contents]).encode() + b"\n"
                offsets.append(offsets[-1] + lines.write(line))
        np.save(folder / _OFFSETS, np.asarray(offsets))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def at(self, number: int, score: float = 0.0) -> Passage:
        name, contents = json.loads(self._lines[self._offsets[number] : self._offsets[number + 1]])
        return Passage(name, contents, float(score))
