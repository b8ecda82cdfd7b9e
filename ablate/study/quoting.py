"""Puts the quotes around paths and names that Hydra's grammar wants, and that the shell eats."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from ablate.spec.usercode import split_file

_NAMES = ("root", "name", "baseline")  # never swept, and never a number or a list
_MOST_COMMAS = 8  # in one path
_ODD = re.compile(r"[^\w./~+-]")
_NUMBERS = re.compile(r"[\d.,eE+-]*")


def quoted(text: str) -> str:
    """`text` as one value of an override, whatever it holds."""
    return QuotedString(text, Quote.single).with_quotes()


def with_quotes(override: str, groups: Mapping[str, list[str]], project: Path) -> str:
    """`task.data=a,b.csv` names one file if there is such a file, and is otherwise a sweep over two."""
    key, _, value = override.partition("=")
    if value in ("", "null") or value.startswith(("'", '"')):
        return override
    if key in _NAMES or value in groups.get(key.lstrip("+~"), ()):
        return f"{key}={quoted(value)}"
    if _NUMBERS.fullmatch(value):
        return override
    parts, values, found = value.split(","), [], False
    while parts:
        sizes = range(min(len(parts), _MOST_COMMAS + 1), 0, -1)
        size = next((n for n in sizes if _is_odd_path(",".join(parts[:n]), project)), 0)
        values.append(",".join(parts[: size or 1]))
        parts, found = parts[size or 1 :], found or bool(size)
    return f"{key}={','.join(map(quoted, values))}" if found else override


def _is_odd_path(text: str, project: Path) -> bool:
    """A mistyped name in such a folder counts too, so that it is reported as that."""
    folder, _, name = text.rpartition("/")
    candidates = [str(split_file(text)[0] or text), *[folder] * ("," not in name)]
    # pathlib would raise at `~nobody`, and at a text too long for a path.
    return any(
        _ODD.search(path) and os.path.exists(project / os.path.expanduser(path))  # noqa: PTH110, PTH111
        for path in candidates
    )
