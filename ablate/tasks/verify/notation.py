"""Answers that only look like formulas: numbers with a power of ten, quantities, dates and names."""

import re
from decimal import Decimal
from typing import NamedTuple

_NUMBER = re.compile(
    r"(?P<digits>[+-]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+))"
    r"(?:[eE](?P<power>[+-]?\d{1,4})"
    r"| ?(?:\\times|\\cdot|[x*×·]) ?10\^(?P<open>[{(])?(?P<raised>[+-]?\d{1,4})(?(open)[})]))?",
    re.ASCII,
)
_TYPESET = re.compile(r"\\(?:text|textrm|textbf|mathrm|mbox|ce) ?\{([^{}]*)\}")
_SPACING = re.compile(r"\\[,;: ]|~")
_SUBSCRIPT = re.compile(r"_\{(\d+)\}|_(\d+)")
_SUBSCRIPT_DIGITS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")

# The letters at the end, after a value: `5 km/h`, `\frac{1}{2} cm^2`, `3 million apples`.
_QUANTITY = re.compile(
    r"(?P<value>.*?(?:[\d})]|\\pi\b))(?P<gap> ?)"
    r"(?P<unit>°?(?:[^\W\d_]++(?:\^\{?-?\d\}?)?(?:[ /·*.]|$))+)"
)
_MEGA = re.compile(r"(?<![^\W\d_])M(?=(?:W|Wh|V|A|J|N|Pa|Hz|eV|Ω)\b)")  # MW is not mW
_SHORT_UNITS = {
    **{"meter": "m", "metre": "m", "gram": "g", "liter": "l", "litre": "l", "second": "s", "sec": "s"},
    **{"minute": "min", "hour": "h", "hr": "h", "inch": "in", "inche": "in", "foot": "ft", "feet": "ft"},
    **{"mile": "mi", "yard": "yd", "pound": "lb", "lb": "lb", "ounce": "oz"},
}
_PREFIXES = {"kilo": "k", "centi": "c", "milli": "m", "": ""}
_SYMBOLS = {
    prefix + name: letter + symbol
    for prefix, letter in _PREFIXES.items()
    for name, symbol in _SHORT_UNITS.items()
}

_CHEMICAL = re.compile(r"(?=.*\d)(?=.*[A-Z].*[A-Z])(?:[A-Z][a-z]?\d*|[(\[]|[)\]]\d*)+")
# Dates, ranges, times, versions and telephone numbers.
_DIGIT_GROUPS = re.compile(r"\d+(?:[-–]\d+)+|\d+(?:/\d+){2,}|\d+(?:\.\d+){2,}|\d\d?(?::\d\d)+")
# Words or codes with numbers among them, such as `2 March 2024` or `A1B2`.
_NAME = re.compile(r"(?=.*(?:[^\W\d_]\d|[^\W\d_]{3}))(?:[^\W_]|[ ,.:]|(?<=\w)-(?=\d|[^\W\d_]{3}))+")
_MATHEMATICS = re.compile(r"(?<![a-z])(?:sqrt|sin|cos|tan|log|ln|exp|and|or|[xyz]+)(?![a-z])")


class Quantity(NamedTuple):
    value: str
    unit: tuple[str, ...]
    may_be_variables: bool  # as the `xy` of `2xy`


def exact_number(text: str) -> Decimal | None:
    r"""Return the value of `5,600`, `6.6e-34` or `6.6 \times 10^{-34}`, and None for any other text."""
    found = _NUMBER.fullmatch(text)
    if found is None:
        return None
    return Decimal(f"{found['digits'].replace(',', '')}e{found['power'] or found['raised'] or 0}")


def quantity(text: str) -> Quantity | None:
    """Return the value and the unit of a text that ends in letters."""
    found = _QUANTITY.fullmatch(_plain(text))
    if found is None:
        return None
    words = re.findall(r"[^\W\d_]+|-?\d|/", folded(found["unit"]))
    unit = tuple(_SYMBOLS.get(word) or _SYMBOLS.get(word.removesuffix("s"), word) for word in words)
    letters = re.sub(r"[\W\d]", "", found["unit"])
    is_product = (
        not found["gap"] and (letters.islower() or letters.isupper()) and letters not in _SYMBOLS.values()
    )
    return Quantity(found["value"], unit, len(letters) == 1 or is_product)


def name_parts(text: str) -> list[str] | None:
    """Return the parts of a date, a chemical formula or another name, whose order counts. Else None."""
    plain = _plain(text)
    formula = _SUBSCRIPT.sub(r"\1\2", plain).translate(_SUBSCRIPT_DIGITS)
    if _CHEMICAL.fullmatch(formula.replace(" ", "")):
        return [formula.replace(" ", "")]
    if _DIGIT_GROUPS.fullmatch(plain):
        parts = [part.lstrip("0") for part in re.findall(r"\d+", plain)]
        return [":", *parts] if ":" in plain else parts
    if _NAME.fullmatch(plain) and not _MATHEMATICS.search(plain):
        return re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?|-", folded(plain))
    return None


def folded(text: str) -> str:
    """Return `text` in lower case, where that keeps its meaning."""
    return _MEGA.sub("mega", text).lower()


def is_chemical(text: str) -> bool:
    return bool(_CHEMICAL.fullmatch(text))


def _plain(text: str) -> str:
    r"""Return `text` without LaTeX's typesetting: `5 cm` for `5\,\text{cm}`."""
    text = re.sub(r"\^\{?\\circ\}? ?", "°", _SPACING.sub(" ", _TYPESET.sub(r" \1", text)))
    return " ".join(text.split()).replace("° ", "°").replace(" _", "_")
