"""Builds an index once under a root, however many jobs on however many machines ask for it."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.retrieval.base import Report
from ablate.retrieval.corpus import StoredPassages
from ablate.store.claims import HEARTBEAT_SECONDS, Claim, Claims
from ablate.store.files import SCRATCH_SUFFIX, remove, replacing

POLL_SECONDS = 0.25
REPORT_SECONDS = 10


def built_once(folder: Path, build: Callable[[Path], None], report: Report) -> Path:
    """The folder that `build` has filled. If its builder dies, one of those who wait takes over."""
    whole, claims, reported = folder / "whole", Claims(folder / "claims"), -float("inf")
    while not whole.is_dir():
        if claim := claims.take():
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
    """The passages' texts from number `first` on, a chunk at a time."""
    total, began = len(passages), time.monotonic()
    reported = began
    report(f"Building the {kind} index of {total:,} passages" + (f", from {first:,} on." if first else "."))
    for start in range(first, total, chunk):
        done = min(start + chunk, total)
        yield [passages.at(number).contents for number in range(start, done)]
        if done < total and (now := time.monotonic()) - reported > REPORT_SECONDS:
            reported, left = now, (now - began) * (total - done) / (done - first)
            report(f"Indexed {done:,} of {total:,} passages; {math.ceil(left / 60)} min left.")
    report(f"Indexed {total:,} of {total:,} passages.")


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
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
