"""Stops a reward that has run out of time, in the process where it keeps its state."""

import ctypes
import faulthandler
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

# Rewards such as math_verify's use SIGALRM themselves.
_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.25  # a bare `except` swallows one interruption
GRACE_SECONDS = 30  # for native code, which cannot be interrupted


class TimedOut(BaseException):
    """Not an `Exception`, or a reward that catches those would turn it into a score."""


def call_within(seconds: float, work: Callable[[], Any]) -> Any:
    """Return what `work` does, or raise `TimedOut`. It runs on the main thread, so it may use signals."""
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


_limits: list[float] = []  # when each call in flight has used up its grace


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
