"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from typing import Any

from ablate.spec.errors import UserError

_NOTHING = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,9})?|[+-]?inf(inity)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*")
_GROUPED = re.compile(rf"{_THOUSANDS.pattern}((?!(?P=mark))[.,]\d+|(?<=[ ']\d{{3}}))")  # 1,200.5 or 1 200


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
    if not _PLAIN.fullmatch(digits):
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
