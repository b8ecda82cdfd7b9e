"""What a cell means: names of columns, lists saved as text, numbers in any spelling, and column types."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.json_files import tidied

_RESPELLED = re.compile(r"(0|[1-9]\d{0,14})\.0|\d(\.\d+)?E\+0\d|[０-９]{1,15}")  # noqa: RUF001
# NumPy prints no commas, and Python would read its strings as one. Other strings are matched to be kept.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|})(\s+(?=['"{]))?""", re.DOTALL)
_NOTHING = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,9})?|[+-]?inf(inity)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*")
_GROUPED = re.compile(rf"{_THOUSANDS.pattern}((?!(?P=mark))[.,]\d+|(?<=[ ']\d{{3}}))")  # 1,200.5 or 1 200
_PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)([.,][0-9]+)*([eE][+-]?[0-9]+)?")  # `007` is a name
_INTEGER = re.compile(r"[+-]?[0-9]{1,4000}")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass
class Reading:
    """What the reader found in a file besides its rows. It is complete after the last row."""

    exact: bool = True  # whether a quoted CSV cell keeps its spaces
    columns: set[str] = field(default_factory=set)  # by their plain names
    all_numbers: dict[str, bool] = field(default_factory=dict)  # for each CSV column that is left as text
    repeated_headers: list[str] = field(default_factory=list)  # their places
    quoted_spaces: bool = False  # whether a quoted cell holds what trimming would change
    decomposed: bool = False  # whether some text is not in Unicode's NFC
    arrow_json: bool = False  # whether a column is of Arrow's JSON type, or holds it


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


class Ambiguous(Exception):
    """A value has two readings. This stops an import, which only skips an unreadable value."""


def number(value: Any, where: str) -> float | None:
    """Return a cell's finite number, or None if it says that there is none. `39 %` is 0.39."""
    if value is None:
        return None
    if isinstance(value, int | float):
        return float(value) if abs(value) < 1e300 else None
    text = _tidy(value)
    if text in _NOTHING:
        return None
    digits = text.removesuffix("%").strip()
    if "," in digits and _THOUSANDS.fullmatch(digits):
        raise Ambiguous(
            f"{where}: the comma in {value} may mark decimals or thousands; write it with a point"
        )
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped["mark"], "")
    digits = digits.replace(",", ".")
    if not _DECIMAL.fullmatch(digits):
        raise UserError(f"{where}: {str(value)[:40]!r} is not a number")
    # Shifting the exponent reads 8.12% as exactly the float that 0.0812 is.
    if text.endswith("%") and "inf" not in digits:
        mantissa, _, exponent = digits.partition("e")
        digits = f"{mantissa}e{int(exponent or 0) - 2}"
    found = float(digits)
    return found if abs(found) < 1e300 else None


def is_non_finite(value: Any) -> bool:
    """Return whether a cell holds NaN or infinity."""
    return _tidy(value).lstrip("+-") in ("nan", "inf", "infinity")


def whole(value: Any, where: str) -> int | None:
    """Return a step or a seed. `1.200` and `1,200` are 1200, and `1.000` is ambiguous."""
    text = _tidy(value)
    if isinstance(value, str) and (grouped := _THOUSANDS.fullmatch(text)):
        if re.fullmatch(r"\d+\.000", text):
            raise Ambiguous(f"{where}: the point in {value} may mark decimals or thousands; leave it out")
        value = text.replace(grouped["mark"], "")
    found = number(value, where)
    if found is not None and (found < 0 or not found.is_integer()):
        raise UserError(f"{where}: {value} is not a whole number of 0 or more")
    return None if found is None else int(found)


def _tidy(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower().replace("−", "-").removeprefix("'")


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
    if text not in BOOLEANS:
        raise ValueError(value)
    return BOOLEANS[text]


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
