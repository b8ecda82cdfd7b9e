"""The process between a job and its log. It copies its input to its output, with stars in place of keys.

Child processes and C code write to the same pipe, so their output is masked too. It outlives a job that is
killed, and ends when the last writer has gone. It imports little, since each log starts one.
"""

import json
import os
import select
import signal
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

from ablate.spec.secrets import starred, values_to_hide

CHUNK_BYTES = 1 << 16
CONTEXT_BYTES = 1 << 12  # of a line, kept to see a key that is split over two writes
_DEAF_TO = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_BYTES = "latin-1"  # one character for each byte, whatever the output's encoding


class Mask:
    """Masks a stream that arrives in pieces. Stars are as long as what they hide, so positions stay."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys: list[str] = []
        self._text = ""
        self._released = 0  # how much of `_text` has been given out
        self.add(keys)

    def add(self, keys: Iterable[str]) -> None:
        """Mask these too, also as `repr`, JSON and a URL spell them."""
        spellings = set(self._keys)
        for key in keys:
            raw = os.fsencode(key)
            spellings |= {raw.decode(_BYTES), ascii(key)[1:-1], json.dumps(key)[1:-1], quote(raw, safe="")}
        self._keys = sorted(spellings, key=len, reverse=True)

    def feed(self, data: bytes) -> bytes:
        """Return what is safe to write. A last word that may go on is held back."""
        self._text += data.decode(_BYTES)
        end = max(map(self._text.rfind, " \t\r\n")) + 1
        if len(self._text) - end > CHUNK_BYTES:
            end = len(self._text) - CONTEXT_BYTES
        return self._release(min(end, self._open_key()))

    def flush(self) -> bytes:
        """Return the last word too, unless a key may begin in it."""
        return self._release(self._open_key())

    def close(self) -> bytes:
        """Return the rest. A writer that was killed may have left the first part of a key."""
        start = self._open_key()
        self._text = starred(self._text, self._keys)
        if len(self._text) - start > 3:
            self._text = self._text[:start].ljust(len(self._text), "*")
        return self._release(len(self._text))

    def _open_key(self) -> int:
        """Return where the text begins to end in the first part of a key, or else its length."""
        earliest = len(self._text)
        for key in self._keys:
            start = self._text.find(key[0], max(0, len(self._text) - len(key) + 1))
            while start >= 0 and not key.startswith(self._text[start:]):
                start = self._text.find(key[0], start + 1)
            if start >= 0:
                earliest = min(earliest, start)
        return earliest

    def _release(self, end: int) -> bytes:
        if end <= self._released:
            return b""
        safe = starred(self._text, self._keys)[self._released : end]
        longest = len(self._keys[0]) if self._keys else 0
        line = max(self._text.rfind("\n", 0, end) + 1, end - CONTEXT_BYTES)
        kept = max(0, min(line, end - longest))
        self._text, self._released = self._text[kept:], end - kept
        return safe.encode(_BYTES)


def copy(orders: int | None) -> None:
    """Copy until the input ends.

    Each line on the socket `orders` lists more keys, and is answered once all earlier input is written.
    """
    mask = Mask(values_to_hide())
    os.set_blocking(0, False)
    sources, pending = [0] if orders is None else [0, orders], b""
    while True:
        ready = select.select(sources, [], [])[0]
        if not _copy_waiting(mask):
            _write(mask.close())
            return
        if orders is None or orders not in ready:
            continue
        received = b""
        with suppress(OSError):
            received = os.read(orders, CHUNK_BYTES)
        if not received:
            sources.remove(orders)
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            mask.add(json.loads(line))
            _write(mask.flush())
            with suppress(OSError):
                os.write(orders, b".")


def _copy_waiting(mask: Mask) -> bool:
    """Copy what the pipe holds. Return False once no writer is left."""
    for _ in range(16):  # more than a pipe holds; a writer that never pauses must not keep orders waiting
        try:
            data = os.read(0, CHUNK_BYTES)
        except BlockingIOError:
            break
        if not data:
            return False
        _write(mask.feed(data))
        with suppress(OSError):
            os.utime(1)  # output is a sign of life, also while it is held back
    return True


def _write(data: bytes) -> None:
    with suppress(OSError):  # on a full disk the job must still be able to print
        while data:
            data = data[os.write(1, data) :]


def _leave_parent() -> None:
    """Go on as nobody's child, so that killing a job's tree of processes loses none of its last words."""
    if os.fork():
        os._exit(0)


def _protect_output() -> None:
    """Take other users' rights from a log that submitit or SLURM has created."""
    mode = os.fstat(1).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
        with suppress(OSError):
            os.fchmod(1, 0o600)


if __name__ == "__main__":
    for name in _DEAF_TO:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    _protect_output()
    if sys.argv[1:]:
        _leave_parent()
    copy(int(sys.argv[1]) if sys.argv[1:] else None)
    os._exit(0)
