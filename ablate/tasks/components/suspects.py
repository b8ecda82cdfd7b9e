"""Notes which component is running and how much memory each keeps, to name the one that ends a job."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LEAK_BYTES = 64 << 20  # a component that keeps less is not suspected
LEAK_SHARE = 0.25  # nor one that keeps less than this share of what the process uses


class Suspects:
    def __init__(self) -> None:
        self._note: Path | None = None
        self._kept: dict[str, dict[str, int]] = {}  # bytes, by component and kind of memory
        self._at_first: dict[str, int] = {}

    def keep_note(self, path: Path) -> None:
        """From here on `path` says what to add to the cause, should this process die without a word."""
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
