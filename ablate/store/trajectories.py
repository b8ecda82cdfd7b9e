"""A run's training episodes: a file for each batch, named for the first step that learns from it."""

import gzip
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ablate.store.files import json_line, read_records, remove, replacing, share, sync

_NAME = re.compile(r"step_(\d+)\.jsonl\.gz")


class Trajectories:
    """A file is whole or absent, and is never changed in place, so runs with one past can share it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, step: int) -> Path:
        return self.path / f"step_{step}.jsonl.gz"

    def steps(self) -> list[int]:
        return sorted(int(found[1]) for path in self.path.glob("*") if (found := _NAME.fullmatch(path.name)))

    def read(self, step: int) -> Iterator[dict[str, Any]]:
        return read_records(self.file(step))

    def write(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        with replacing(self.file(step)) as scratch:
            scratch.write_bytes(gzip.compress(b"".join(map(json_line, records)), compresslevel=6, mtime=0))
            sync(scratch)  # a checkpoint must never be ahead of it

    def drop_after(self, step: int) -> None:
        """Also what an interrupted write left."""
        kept = {self.file(earlier) for earlier in self.steps() if earlier <= step}
        for path in set(self.path.glob("*")) - kept:
            remove(path)

    def share_from(self, source: "Trajectories", last_step: int) -> None:
        for step in source.steps():
            if step <= last_step:
                with replacing(self.file(step)) as scratch:
                    share(source.file(step), scratch)
