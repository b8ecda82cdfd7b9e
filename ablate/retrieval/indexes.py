"""What all indexes share: the passages on disk, and one build under a root, however many jobs ask for it."""

import json
import math
import mmap
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ablate.retrieval.config import Passage, Report
from ablate.store.claims import HEARTBEAT_SECONDS, Claim, Claims
from ablate.store.files import SCRATCH_SUFFIX, remove, replacing

_LINES, _OFFSETS = "passages.jsonl", "offsets.npy"
POLL_SECONDS = 0.25
REPORT_SECONDS = 10


class StoredPassages:
    """A corpus in a folder, from which any passage is read without loading the others."""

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


def built_once(folder: Path, build: Callable[[Path], None], report: Report) -> Path:
    """Return the folder that `build` has filled. If its builder dies, a process that waits takes over."""
    whole, claims, reported = folder / "whole", Claims(folder / "claims"), -float("inf")
    while not whole.is_dir():
        claim = claims.take()
        if claim:
            with holding(claim):
                for leftover in folder.glob(f".*{SCRATCH_SUFFIX}"):
                    remove(leftover)
                if not whole.is_dir():
                    with replacing(whole) as scratch:
                        scratch.mkdir()
                        build(scratch)
            continue
        if time.monotonic() - reported > REPORT_SECONDS:
            reported = time.monotonic()
            report("Waiting for another process to finish the index.")
        time.sleep(POLL_SECONDS)
    return whole


def with_progress(
    passages: StoredPassages, chunk: int, kind: str, report: Report, first: int = 0
) -> Iterator[list[str]]:
    """Yield the passages' texts from number `first` on, a chunk at a time, and report the progress."""
    total, began = len(passages), time.monotonic()
    reported = began
    report(f"Building the {kind} index of {total:,} passages" + (f", from {first:,} on." if first else "."))
    for start in range(first, total, chunk):
        done = min(start + chunk, total)
        yield [passages.at(number).contents for number in range(start, done)]
        now = time.monotonic()
        if done < total and now - reported > REPORT_SECONDS:
            reported, left = now, (now - began) * (total - done) / (done - first)
            report(f"Indexed {done:,} of {total:,} passages; {math.ceil(left / 60)} min left.")
    report(f"Indexed {total:,} of {total:,} passages.")


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    """Keep `claim` alive during the block, and then release it."""
    over = threading.Event()

    def beat() -> None:
        while not over.wait(HEARTBEAT_SECONDS):
            claim.renew()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        claim.release()
