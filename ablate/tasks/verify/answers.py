"""Whether two answers are the same: as text, as a number, a quantity or a name, or else as mathematics."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

LONGEST_FORMULA = 500  # characters
_SECONDS = 5  # as math-verify gives its own steps
_TINY = 1e-3  # below it, six places are fewer than four digits

_MAY_BE_TINY = re.compile(r"0\.000|[eE^][{(]?-\d|(/|\}\{)[^{}]*(\d{4}|\^|!)")
_DEGREES = re.compile(r"(?<=\d) ?(?:°|degrees?|\\text\{ ?degrees?\})$")
_WORDS = re.compile(r"(?:[^\W\d_]|[ ,.'])*")
# math-verify would pick one answer from these, or add up `3 4` as it does a mixed fraction.
_SEVERAL_ANSWERS = re.compile(r"\\boxed|\\fbox|\\[\[\]()]|(?<!\\)\$|\d\s+\d")

# Numbers, and LaTeX's typesetting.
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


@lru_cache(maxsize=1 << 16)
def same_answer(answer: str, truth: str) -> bool:
    """Return whether `answer` says what `truth` says.

    math-verify takes any text for a formula, and rounds to six places. So it is asked last.
    """
    pair = [unwrapped(text) for text in (truth, answer)]
    if folded(pair[0]) == folded(pair[1]):
        is_other_compound = pair[0] != pair[1] and all(map(_CHEMICAL.fullmatch, pair))  # CoCl2 is not COCl2
        return bool(pair[0]) and not is_other_compound
    pair = [re.sub(r"^\\?\$", "", text).replace("−", "-") for text in pair]  # a lone one is a currency
    pair = [_DEGREES.sub(r"^\\circ", text) for text in pair]
    if any(len(text) > LONGEST_FORMULA or _SEVERAL_ANSWERS.search(text) for text in pair):
        return False
    numbers = [exact_number(text) for text in pair]
    if None not in numbers:
        return numbers[0] == numbers[1]
    if all(map(_WORDS.fullmatch, pair)):  # as products of letters, anagrams would be equal
        return False
    names = [name_parts(text) if number is None else None for text, number in zip(pair, numbers, strict=True)]
    if names[0] and names[0] == names[1]:
        return True
    wanted, given = map(quantity, pair)
    if wanted and given and wanted.unit == given.unit:
        return same_answer(given.value, wanted.value)
    if any(names) or any(found and not found.may_be_variables for found in (wanted, given)):
        return False
    return _same_formula(*pair)


def needs_strict_rules(truth: str, answers: Iterable[str]) -> bool:
    """Return whether math-verify alone could misjudge this truth, or one of these answers to it."""
    truth = unwrapped(truth)
    if len(truth) > LONGEST_FORMULA:
        return False
    if _MAY_BE_TINY.search(truth) or quantity(truth) or (name_parts(truth) and not _WORDS.fullmatch(truth)):
        return True
    quantities = (quantity(unwrapped(answer)) for answer in answers if len(answer) <= LONGEST_FORMULA)
    return any(found and same_answer(found.value, truth) for found in quantities)


def normalized(answer: str) -> str:
    return unwrapped(answer).lower()


def unwrapped(answer: str) -> str:
    r"""Return `answer` trimmed, with single spaces, and without an outer `$` or `\boxed{}`."""
    text, before = " ".join(unicodedata.normalize("NFC", answer).split()), None
    while text != before:
        before = text
        if text.startswith("$") and text.endswith("$") and "$" not in text.strip("$").replace("\\$", ""):
            text = text.strip("$").strip()
        elif text.startswith("\\boxed{") and text.endswith("}") and _balanced(text[7:-1]):
            text = text[7:-1].strip()
    return text


def _same_formula(truth: str, answer: str) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    wanted, given = _formula(truth), _formula(answer)
    if not verify(wanted, given):
        return False
    try:
        tiny = [timeout(_SECONDS)(sorted)(_tiny_values(formulas[0])) for formulas in (wanted, given)]
    except (TimeoutException, OverflowError, MemoryError):  # a tower of powers, which is not tiny
        return True
    close = (abs(a - b) <= _TINY * abs(a) for a, b in zip(*tiny, strict=True))
    return len(tiny[0]) == len(tiny[1]) and all(close)


def _formula(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    usual = LatexExtractionConfig()
    with_units = replace(usual, normalization_config=replace(usual.normalization_config, units=False))
    text = re.sub(r"(?<=\d)e(?=[+-]?\d)", "E", text)  # or it reads Euler's number
    return parse(f"${text}$", [with_units], "no_fallback", "first_match")


def _tiny_values(formula: Any) -> Iterator[Any]:
    """Yield the values and the coefficients in a formula that rounding to six places would blur."""
    if getattr(formula, "is_Matrix", False):
        parts = formula.flat()
    elif getattr(formula, "is_number", False):
        parts = [formula]
    elif getattr(formula, "is_Mul", False):
        coefficient, rest = formula.as_independent(*formula.free_symbols, as_Add=False)
        parts = [coefficient, *(rest.args if rest.is_Mul else [rest])]
    else:
        parts = getattr(formula, "args", ())
    for part in parts:
        if getattr(part, "is_number", False):
            sizes = part.evalf().as_real_imag()
            yield from (size for size in sizes if size.is_Float and 0 < abs(size) < _TINY)
        else:
            yield from _tiny_values(part)


def _balanced(text: str) -> bool:
    depth = 0
    for brace in re.findall(r"(?<!\\)[{}]", text):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            return False
    return depth == 0


# Answers that only look like formulas: numbers with a power of ten, quantities, dates and names.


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
    one_case = letters.islower() or letters.isupper()
    is_product = one_case and not found["gap"] and letters not in _SYMBOLS.values()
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


def _plain(text: str) -> str:
    r"""Return `text` without LaTeX's typesetting: `5 cm` for `5\,\text{cm}`."""
    text = re.sub(r"\^\{?\\circ\}? ?", "°", _SPACING.sub(" ", _TYPESET.sub(r" \1", text)))
    return " ".join(text.split()).replace("° ", "°").replace(" _", "_")
