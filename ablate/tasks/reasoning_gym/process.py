"""Starts the process that holds reasoning-gym, and sends it requests.

The library stays out of the job's own process. Some generators seed or draw global random numbers, print,
or follow the order of a set, and a verifier can compute for ever on an answer such as `9**9**9`.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from ablate.spec.errors import UserError

_MODULE = "ablate.tasks.reasoning_gym.library"
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "TZ": "UTC", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Aborted(Exception):
    """A request used up its CPU time, or crashed native code."""


class LibraryProcess:
    """Calls the functions of `library.py` in another process, which starts again after it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def call(self, function: str, **arguments: Any) -> Any:
        """Return the function's result, or raise its `UserError`, or `Aborted`."""
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):  # the missing reply says so
                    print(json.dumps([function, arguments]), file=process.stdin, flush=True)
                line = process.stdout.readline()
            except BaseException:  # the next request would get this one's reply
                self.close()
                raise
            if not line.endswith("\n"):
                status = process.wait()
                self.close()
                if -status in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT):
                    raise Aborted
                # Not the answer's fault, as far as is known, so it must not become a score of 0.
                raise RuntimeError(f"reasoning-gym's process ended with status {status}")
        reply = json.loads(line)
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["result"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:  # closes its pipes, and waits
                pass

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-m", _MODULE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ENVIRONMENT,
                text=True,
            )
        return self._process


@cache
def shared_process() -> LibraryProcess:
    """Return the process that all tasks here share, since importing the library takes seconds."""
    return LibraryProcess()
