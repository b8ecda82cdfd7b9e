"""Watches a running component: stops it when its time is up, and names it if it ends the job."""

import ctypes
import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

# Rewards such as math_verify's use SIGALRM themselves.
_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.25  # a bare `except` swallows one interruption
GRACE_SECONDS = 30  # for native code, which cannot be interrupted
LEAK_BYTES = 64 << 20  # a component that keeps less is not suspected
LEAK_SHARE = 0.25  # nor one that keeps less than this share of what the process uses

_limits: list[float] = []  # when each call in flight has used up its grace


class TimedOut(BaseException):
    """A call ran out of time. It is no `Exception`, or a reward that catches those would make it a score."""


def call_within(seconds: float, work: Callable[[], Any]) -> Any:
    """Return the result of `work`, or raise `TimedOut`. It runs on the main thread, so it may use signals."""
    deadline, finished, interrupted = time.monotonic() + seconds, threading.Event(), []

    def guarded() -> Any:
        return work()

    def interrupt(_number: int, frame: FrameType | None) -> None:
        while frame and frame.f_code is not guarded.__code__:
            frame = frame.f_back
        if frame and time.monotonic() >= deadline:
            interrupted.append(True)
            raise TimedOut

    def watch(main: int) -> None:
        pause = seconds
        while not finished.wait(pause):
            signal.pthread_kill(main, _SIGNAL)
            pause = _REPEAT_SECONDS

    signal.signal(_SIGNAL, interrupt)  # it stays, so that a late signal does no harm
    # The thread notices a call that waits. The timer notices one that keeps the GIL, as a regex does.
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        with last_resort(seconds):
            result = guarded()
    except Exception:
        if not interrupted:
            raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watcher.join()
    if interrupted:
        raise TimedOut
    return result


def stop_thread(thread: threading.Thread) -> None:
    """Raise `TimedOut` in `thread` when it next runs Python code."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(TimedOut))


@contextmanager
def last_resort(seconds: float) -> Iterator[None]:
    """End the process, printing every stack, if a call outlasts its time and `GRACE_SECONDS`."""
    limit = time.monotonic() + seconds + GRACE_SECONDS
    _limits.append(limit)
    _set_last_resort()
    try:
        yield
    finally:
        _limits.remove(limit)
        _set_last_resort()


def _set_last_resort() -> None:
    faulthandler.cancel_dump_traceback_later()
    if _limits:
        faulthandler.dump_traceback_later(max(min(_limits) - time.monotonic(), 1), file=2, exit=True)


def child_processes() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def kill_children(spared: set[psutil.Process]) -> None:
    """Kill the processes that were started since `child_processes` returned `spared`."""
    for process in child_processes() - spared:
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):  # all pools share it
                process.kill()


class Suspects:
    """Notes which component is running and how much memory each keeps, to name the one that ends a job."""

    def __init__(self) -> None:
        self._note: Path | None = None
        self._kept: dict[str, dict[str, int]] = {}  # bytes, by component and kind of memory
        self._at_first: dict[str, int] = {}

    def keep_note(self, path: Path) -> None:
        """Keep in `path`, from now on, what to add to the cause if this process dies without a message."""
        self._note = path
        self._write("")

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        self._write(f"the component {name} was running")
        before = _memory_used()
        try:
            yield
        finally:
            after = _memory_used()
            if name in self._kept:
                for kind, size in before.items():
                    self._kept[name][kind] = self._kept[name].get(kind, 0) + after[kind] - size
            else:  # a first call may load a model
                self._kept[name], self._at_first = {}, after | self._at_first
            self._write(self.leak(after) or "")

    def leak(self, used: dict[str, int] | None = None) -> str | None:
        """Return a clause on the component that has kept ever more memory, if there is one."""
        used = used or _memory_used()
        for name, kept in self._kept.items():
            for kind, size in kept.items():
                grown = min(size, used[kind] - self._at_first.get(kind, 0))
                if grown > max(LEAK_BYTES, LEAK_SHARE * used[kind]):
                    return f"the component {name} has kept {grown >> 20:,} MB of {kind} over its calls"
        return None

    def _write(self, text: str) -> None:
        if self._note is not None:
            with suppress(OSError):
                if text:
                    self._note.write_text(text, encoding="utf-8")
                else:
                    self._note.unlink()


def _memory_used() -> dict[str, int]:
    used = {"memory": psutil.Process().memory_info().rss}
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        used["GPU memory"] = torch.cuda.memory_allocated()
    return used


SUSPECTS = Suspects()  # a job is a process
