"""What a cell means: names of columns, text that was saved as a number, and lists that were saved as text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.json_files import tidied
from ablate.spec.reader.numbers import Ambiguous, whole

_RESPELLED = re.compile(r"(0|[1-9]\d{0,14})\.0|\d(\.\d+)?E\+0\d|[０-９]{1,15}")  # noqa: RUF001
# NumPy prints no commas, and Python would read its strings as one. Other strings are matched to be kept.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|})(\s+(?=['"{]))?""", re.DOTALL)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a column's name in lower case with underscores: `golden_answers` for `Golden Answers`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def with_plain_names(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with each column also under its plain name."""
    return row | {plain: value for name, value in row.items() if (plain := plain_name(name)) not in row}


def is_missing(value: Any) -> bool:
    """Return whether a value is None or NaN, which pandas writes for a missing one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, column: str) -> str:
    """Return text as it is, and a number as text: `12` and `12.0` are both "12". Refuse all else."""
    if isinstance(value, str):
        return value
    if (isinstance(value, int) and not isinstance(value, bool)) or (
        type(value) is float and math.isfinite(value)
    ):
        return str(int(value) if value == int(value) else value)
    raise UserError(f"{column} holds {json.dumps(value, default=str)[:40]}; write it as text")


def plain_text(text: str) -> str:
    """Return `text` trimmed, without the no-break spaces and NULs that copying from a page leaves."""
    return text.replace("\xa0", " ").replace("\0", "").strip()


def as_id(value: Any) -> str:
    """Return an id as text. `12.0` becomes "12", since a spreadsheet may have taken it for a number."""
    text = str(value).strip()
    if _RESPELLED.fullmatch(text) and (figure := Decimal(text)) == int(figure):
        return str(int(figure))
    return text


def as_count(value: Any) -> Any:
    """Return text as a whole number, and a blank as None. It is a validator for a schema's field."""
    try:
        return whole(value, "") if isinstance(value, str) else value
    except (UserError, Ambiguous):
        return value  # the schema names the fault


def unpacked(cell: Any) -> Any:
    """Return the list or mapping in a cell, as JSON, Python or NumPy print it, or else the cell."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith(("[", "{"))):
        return cell
    with suppress(ValueError, RecursionError):
        return tidied(json.loads(text), "a cell")
    separated = _ITEM_END.sub(lambda item: f"{item[1]}, " if item[2] else item[1], text)
    faults = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
    with suppress(*faults), warnings.catch_warnings(action="ignore"):
        # By way of JSON, which refuses sets, bytes and whatever else a literal can be.
        return tidied(json.loads(json.dumps(ast.literal_eval(separated))), "a cell")
    return cell
