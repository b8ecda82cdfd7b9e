"""Logs that other users cannot read, and that keys never reach."""

import atexit
import json
import os
import socket
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ablate.spec.secrets import parts_to_hide

MASKER = (sys.executable, "-P", "-m", "ablate.store.masker")
FLUSH_SECONDS = 10

_putenv = os.putenv
_own: "MaskedLog | None" = None  # where this process's own output goes


class MaskedLog:
    """A pipe to a log, which `subprocess` takes as `stdout`. Keys are masked before they are written.

    Example:
        with MaskedLog.open(path) as log:
            subprocess.run(command, stdout=log.pipe, stderr=log.pipe)
    """

    def __init__(self, target: int) -> None:
        """Start a masker that writes to the descriptor `target`."""
        source, self.pipe = os.pipe()
        self._orders, theirs = socket.socketpair()
        self._orders.settimeout(FLUSH_SECONDS)
        with theirs, os.fdopen(source, "rb") as text:
            subprocess.run(
                [*MASKER, str(theirs.fileno())],
                stdin=text,
                stdout=target,
                stderr=target,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                check=True,
            )

    @classmethod
    def open(cls, path: Path, append: bool = True) -> Self:
        descriptor = open_private(path, append)
        try:
            return cls(descriptor)
        finally:
            os.close(descriptor)

    def flush(self, keys: Sequence[str] = ()) -> None:
        """Return once the log holds all that was written so far. From then on, `keys` are masked too."""
        with suppress(OSError):
            self._orders.sendall(json.dumps(keys).encode() + b"\n")
            self._orders.recv(1)

    def close(self) -> None:
        """Flush and let go. A process that was given the pipe can go on writing."""
        os.close(self.pipe)
        self.flush()
        self._orders.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def mask_output(path: Path | None = None) -> None:
    """Mask all that this process and its children print, on its way to `path` or to the present output."""
    global _own
    _own = MaskedLog.open(path) if path else MaskedLog(1)
    for descriptor in (1, 2):
        os.dup2(_own.pipe, descriptor)
    os.putenv = _put_and_mask  # `os.environ` calls it, as when a reward loads a .env file
    atexit.register(flush_output)


def flush_output() -> None:
    """Return once the log holds all that this process and its children have printed."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if _own:
        _own.flush()


def open_private(path: Path, append: bool = True) -> int:
    """Open a log for writing. Only its owner may read it, and a group that may write to its folder."""
    mode = private_mode(path.parent) & 0o666
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC), mode)
    with suppress(OSError):  # it may be a colleague's
        os.fchmod(descriptor, mode)
    return descriptor


def private_mode(parent: Path) -> int:
    """Return the mode for a folder in `parent` that is closed to all who may not write there."""
    return 0o770 if parent.stat().st_mode & stat.S_IWGRP else 0o700


def _put_and_mask(name: Any, value: Any, /) -> None:
    _putenv(name, value)
    keys = parts_to_hide(os.fsdecode(name), os.fsdecode(value))
    if _own and keys:
        _own.flush(keys)
