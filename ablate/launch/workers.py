"""Gives each attempt a new process that has the libraries imported already."""

import gc
import importlib
import importlib.util
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from ablate.launch.attempt import attempt
from ablate.launch.processes import die_with


class Workers:
    """`fork` copies this process. That is unsafe where the imports may have touched CUDA, so there a `spare`
    process does them while the job before is still at work. `fresh` starts from nothing."""

    def __init__(self, launch_path: Path, method: str) -> None:
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        can_fork = sys.platform == "linux" and (devices == "" or version("torch").endswith("+cpu"))
        self._method = ("fork" if can_fork else "spare") if method == "auto" else method
        if self._method == "spare" and "," in (devices or ""):
            self._method = "fresh"  # an attempt divides its GPUs up before it imports anything
        self._launch_path = launch_path
        self._spare: tuple[BaseProcess, Connection] | None = None

    def get_ready(self) -> None:
        """Begin the imports that the next job would wait for."""
        if self._method == "fork":
            import_libraries()
        elif self._method == "spare" and not (self._spare and self._spare[0].is_alive()):
            theirs, ours = multiprocessing.Pipe(duplex=False)
            arguments = (self._launch_path, theirs, os.getpid())
            process = multiprocessing.get_context("spawn").Process(target=_await_job, args=arguments)
            process.start()
            self._spare = process, ours

    def start(self, key: str, more_to_come: bool) -> BaseProcess:
        self.get_ready()
        if self._spare is None:
            context = multiprocessing.get_context("fork" if self._method == "fork" else "spawn")
            child: BaseProcess = context.Process(target=attempt, args=(self._launch_path, key, os.getpid()))  # type: ignore[attr-defined]
            child.start()
            return child
        (child, orders), self._spare = self._spare, None
        with orders, suppress(OSError):  # a spare that has died counts as a crashed attempt
            orders.send(key)
        if more_to_come:
            self.get_ready()
        return child

    def close(self) -> None:
        if self._spare:
            self._spare[0].kill()
            self._spare[0].join()
            self._spare = None


@cache
def import_libraries() -> None:
    """All that they create lives as long as the process, so the collector need never look at it."""
    gc.disable()
    importlib.import_module("ablate.launch.execute")
    from accelerate.utils import extract_model_from_parallel
    from torch.nn import Identity
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # What each job would otherwise do on its way: import DeepSpeed, and compile a thousand patterns.
    extract_model_from_parallel(Identity())
    get_checkpoint_conversion_mapping("llama")
    gc.freeze()
    gc.enable()


def _await_job(launch_path: Path, orders: Connection, supervisor: int) -> None:
    os.setsid()  # at once, or a signal to the slot's group would end it in the middle of its imports
    die_with(supervisor)
    import_libraries()
    with suppress(EOFError):
        attempt(launch_path, orders.recv(), supervisor)
