"""Whether two answers are the same: as text, as a quantity, or else as mathematics."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ablate.tasks.verify.notation import exact_number, folded, is_chemical, name_parts, quantity

LONGEST_FORMULA = 500  # characters
_SECONDS = 5  # as math-verify gives its own steps
_TINY = 1e-3  # below it, six places are fewer than four digits

_MAY_BE_TINY = re.compile(r"0\.000|[eE^][{(]?-\d|(/|\}\{)[^{}]*(\d{4}|\^|!)")
_DEGREES = re.compile(r"(?<=\d) ?(?:°|degrees?|\\text\{ ?degrees?\})$")
_WORDS = re.compile(r"(?:[^\W\d_]|[ ,.'])*")
# math-verify would pick one answer from these, or add up `3 4` as it does a mixed fraction.
_SEVERAL_ANSWERS = re.compile(r"\\boxed|\\fbox|\\[\[\]()]|(?<!\\)\$|\d\s+\d")


def unwrapped(answer: str) -> str:
    r"""Trimmed, with single spaces, and without an outer `$` or `\boxed{}`."""
    text, before = " ".join(unicodedata.normalize("NFC", answer).split()), None
    while text != before:
        before = text
        if text.startswith("$") and text.endswith("$") and "$" not in text.strip("$").replace("\\$", ""):
            text = text.strip("$").strip()
        elif text.startswith("\\boxed{") and text.endswith("}") and _balanced(text[7:-1]):
            text = text[7:-1].strip()
    return text


def normalized(answer: str) -> str:
    return unwrapped(answer).lower()


@lru_cache(maxsize=1 << 16)
def same_answer(answer: str, truth: str) -> bool:
    """Return whether `answer` says what `truth` says.

    math-verify takes any text for a formula, and rounds to six places. So it is asked last.
    """
    pair = [unwrapped(text) for text in (truth, answer)]
    if folded(pair[0]) == folded(pair[1]):
        is_other_compound = pair[0] != pair[1] and all(map(is_chemical, pair))  # CoCl2 is not COCl2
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
    return len(tiny[0]) == len(tiny[1]) and all(
        abs(a - b) <= _TINY * abs(a) for a, b in zip(*tiny, strict=True)
    )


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
