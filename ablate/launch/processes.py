"""Signals, and process trees that end together."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from ablate.spec.launcher import LOOPBACK


def note_signals(*numbers: int) -> set[int]:
    """Keep these signals from ending the process, and return the set that each is added to as it comes."""
    received: set[int] = set()
    for number in numbers:
        signal.signal(number, lambda caught, _: received.add(caught))
    return received


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def kill_group(leader: int) -> None:
    """Kill a session's leader and all that it started, also what has moved to a session of its own."""
    kill(descendants(leader))
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def restore_python_defaults(signals: Collection[int]) -> None:
    """Let the user's code start and end processes as in plain Python, although this one ignores `signals`."""
    multiprocessing.set_start_method(None, force=True)  # else it would be the one that started this process
    masks = threading.local()

    def hold() -> None:  # so that a signal sent at once is not lost on the inherited handler
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        release()

    handlers = {number: signal.getsignal(number) for number in signals}
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)


def die_with(parent: int) -> None:
    """Kill this process and its children once `parent` is gone, since nobody then renews its claim."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        kill_group(os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def kill_trees(roots: Iterable[int]) -> None:
    """Kill our own children with all below them, and wait until they are gone."""
    trees = [process for root in roots for process in (psutil.Process(root), *descendants(root))]
    kill(trees)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_runs, trees)):
        time.sleep(0.02)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
