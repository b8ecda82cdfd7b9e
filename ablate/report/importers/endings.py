"""A file that is cut within a number still parses: `0.39` becomes `0`. Only its ending betrays it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

ADVICE = "seems cut short; if it is whole, end it with a newline"


def seems_cut(paths: Iterable[Path]) -> set[Path]:
    """Those that lack a final newline, where others of their kind have one. Some tools write none."""
    endings = {}
    for path in paths:
        with suppress(OSError), path.open("rb") as content:  # its reader will name the fault
            content.seek(max(0, path.stat().st_size - 2))
            endings[path] = content.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 pads with zeros
    return {path for path, whole in endings.items() if not whole} if any(endings.values()) else set()
