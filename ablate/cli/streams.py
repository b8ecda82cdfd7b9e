"""Makes a command independent of where its output goes, and of the locale."""

import io
import os
import sys
from typing import Any


class _Output(io.FileIO):
    """Output whose reader may leave, as `head` does."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            discard_output(self.fileno())
            return len(data)


def outlive_reader() -> None:
    """Let the work go on when nobody reads its output any more."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            buffer = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))


def discard_output(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def restart_in_utf8() -> None:
    """Start this command again in Python's UTF-8 mode if the locale is ASCII. Jobs inherit the mode.

    Names of arms become names of folders, and only at its start can Python change how it encodes those.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
