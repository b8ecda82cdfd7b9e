"""Whether two answers are the same: as text, or else as mathematics."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

LONGEST_FORMULA = 500  # characters

_NUMBER = re.compile(r"[+-]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?", re.ASCII)
_WORDS = re.compile(r"(?:[^\W\d_]|[ ,.'])*")
# math-verify would pick one answer from these, or add up `3 4` as it does a mixed fraction.
_SEVERAL_ANSWERS = re.compile(r"\\boxed|\\fbox|\\[\[\]()]|(?<!\\)\$|\d\s+\d")


def unwrapped(answer: str) -> str:
    r"""Trimmed, with single spaces, and without an outer `$` or `\boxed{}`."""
    text, before = " ".join(answer.split()), None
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
    if normalized(answer) == normalized(truth):
        return bool(normalized(answer))
    pair = [unwrapped(text).removeprefix("$") for text in (truth, answer)]  # a lone one is a currency
    if any(len(text) > LONGEST_FORMULA or _SEVERAL_ANSWERS.search(text) for text in pair):
        return False
    if all(map(_NUMBER.fullmatch, pair)):  # exactly: math-verify rounds to six places
        return len({Fraction(text.replace(",", "")) for text in pair}) == 1
    if all(map(_WORDS.fullmatch, pair)):  # as products of letters, anagrams would be equal
        return False
    from math_verify import verify

    return bool(verify(*map(_formula, pair)))


def _formula(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    return parse(f"${text}$", [LatexExtractionConfig()], "no_fallback", "first_match")


def _balanced(text: str) -> bool:
    depth = 0
    for brace in re.findall(r"(?<!\\)[{}]", text):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            return False
    return depth == 0
