"""`task.column_types`: a cell as the type that the user gives its column."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.cells import is_missing, unpacked
from ablate.spec.reader.json_files import tidied
from ablate.spec.reader.numbers import Ambiguous, is_non_finite, number

_PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)([.,][0-9]+)*([eE][+-]?[0-9]+)?")  # `007` is a name
_INTEGER = re.compile(r"[+-]?[0-9]{1,4000}")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_plain_number(text: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(text.strip()))


def typed(value: Any, kind: str, where: str) -> Any:
    """Return `value` as `kind`. A blank cell is None, unless the column is text."""
    if is_missing(value) or (kind != "text" and isinstance(value, str) and not value.strip()):
        return None
    convert, expected = _KINDS[kind]
    try:
        return tidied(convert(value), where)
    except Ambiguous:
        fault = "whose comma may mark decimals or thousands; write it with a point, or with no mark"
    except (ValueError, RecursionError, UserError):
        fault = f"which is not {expected}; correct the cell, or change task.column_types"
    raise UserError(f"{where} holds {str(value)[:40]!r}, {fault}")


def _text(value: Any) -> str:
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )


def _number(value: Any) -> int | float | None:
    """Return a cell's number. A whole number stays exact, however long it is."""
    text = str(value).strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    found = number(text, "")
    if found is None and (is_non_finite(text) or is_plain_number(text)):
        found = float(text)
    return None if is_missing(found) else found


def _integer(value: Any) -> int | None:
    found = _number(value)
    if isinstance(found, float) and not (math.isfinite(found) and found.is_integer()):
        raise ValueError(value)
    return None if found is None else int(found)


def _boolean(value: Any) -> bool:
    text = str(value).strip().casefold().removesuffix(".0")
    if text not in _BOOLEANS:
        raise ValueError(value)
    return _BOOLEANS[text]


def _json(value: Any) -> Any:
    """Return the value that a cell spells in JSON, or in Python's notation, which pandas writes."""
    found = unpacked(value)
    return json.loads(found) if isinstance(found, str) else found


_KINDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "text": (_text, "text"),
    "number": (_number, "a number"),
    "integer": (_integer, "an integer"),
    "boolean": (_boolean, "true or false"),
    "json": (_json, "JSON"),
}
