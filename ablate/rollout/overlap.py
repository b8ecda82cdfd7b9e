"""Decodes in a thread, so that slow tools and rewards can work on the turns that have ended.

The user's code stays on the main thread, and meets the turns in the order in which they end. Timing decides
only how many it gets at once, and whether a thread is worth starting. Neither changes a result.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event, Thread
from typing import Protocol

import torch

from ablate.rollout.backends.base import Receiver
from ablate.tasks.episode import Episode

WORTHWHILE_SECONDS = 0.002  # of the user's code for each turn. With less, a thread costs more than it saves.

Turns = dict[int, list[int]]  # by episode


class Scoring(Protocol):
    def add(self, episodes: list[Episode]) -> None:
        """Take note of episodes that have ended."""

    def work(self) -> None:
        """Score some of them, if that is no slower than scoring them later."""

    def finish(self) -> None:
        """Score all that are left."""


class Overlap:
    """Tells `play` how to use the time in which the model decodes. One serves all batches of a job."""

    def __init__(self) -> None:
        self.scoring: Scoring | None = None  # of the batch that is played next
        self._device = "cuda" if torch.cuda.is_initialized() else "cpu"
        self._seconds, self._turns = 0.0, 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count the time meanwhile as that of code which can work beside the decoder."""
        began = time.monotonic()
        yield
        self._seconds += time.monotonic() - began

    def score(self, ended: list[Episode], is_decoding: bool, is_last: bool = False) -> None:
        """Hand over episodes that have ended, and have them scored if now is the time."""
        if self.scoring is None:
            return
        self.scoring.add(ended)
        with self.timing(), torch.autocast(self._device, enabled=False):  # as after the rollouts
            if is_last:
                self.scoring.finish()
            elif is_decoding:
                self.scoring.work()

    @contextmanager
    def decoding(self, decode: Callable[[Receiver], None], turns: int) -> Iterator["Arrivals"]:
        """Run `decode`, in a thread if the user's code has been slow, and yield the turns that it ends."""
        arrivals = Arrivals()
        is_quick = self._seconds < WORTHWHILE_SECONDS * self._turns
        self._turns += turns
        if is_quick:
            arrivals.collect(decode)
            yield arrivals
            return
        thread = Thread(target=arrivals.collect, args=[self._as_on_this_thread(decode)], daemon=True)
        thread.start()
        try:
            arrivals.begun.wait()  # until then the decoder may draw from torch's generator
            yield arrivals
        finally:
            arrivals.unwanted.set()
            thread.join()

    def _as_on_this_thread(self, decode: Callable[[Receiver], None]) -> Callable[[Receiver], None]:
        """Return `decode` with the settings that torch keeps for each thread."""
        device, threads = self._device, torch.get_num_threads()
        dtype, casts = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        gpu = torch.cuda.current_device() if device == "cuda" else None

        def run(receive: Receiver) -> None:
            torch.set_num_threads(threads)
            if gpu is not None:
                torch.cuda.set_device(gpu)
            with torch.autocast(device, dtype, enabled=casts):
                decode(receive)

        return run


class _Unwanted(Exception):
    """Nobody waits for the turns any more."""


class Arrivals:
    """The turns of one call of a backend. Iterating gives all that have ended since the last time."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Turns | None] = SimpleQueue()
        self._error: BaseException | None = None
        self.begun, self.unwanted = Event(), Event()
        self.is_decoding = True

    def collect(self, decode: Callable[[Receiver], None]) -> None:
        try:
            decode(self._receive)
        except BaseException as error:  # for the main thread to raise
            self._error = error
        self.is_decoding = False
        self.begun.set()
        self._queue.put(None)

    def _receive(self, turns: Turns) -> None:
        self.begun.set()
        if self.unwanted.is_set():
            raise _Unwanted
        if turns:
            self._queue.put(turns)

    def __iter__(self) -> Iterator[Turns]:
        arrived: Turns = {}
        while (turns := self._queue.get()) is not None:
            arrived |= turns
            if self._queue.empty():
                yield arrived
                arrived = {}
        if self._error:
            raise self._error
        if arrived:
            yield arrived
