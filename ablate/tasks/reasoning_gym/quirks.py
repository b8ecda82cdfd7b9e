"""What single generators need, or why they are refused. It was found in reasoning-gym 0.1.25."""

import json
import re
from typing import Any

REFUSED = {
    "codeio": "it runs code samples, and some give different rows in each process; choose another generator",
    "coin_flip": "its verifier gives full marks to the answer 0; choose another generator",
    "composite": "it only mixes other generators; list those in task.generators, with their weights",
    "game_of_life_halting": "its verifier gives full marks to any text; choose another generator",
    "puzzle24": "its verifier accepts 24 from any four numbers, so one answer solves every question; use "
    "countdown",
}

# Their verifiers pass the model's answer to `eval`, to read a list.
READ_WITH_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
# Theirs pass it to SymPy's `parse_expr`, which also ends in `eval`.
READ_WITH_SYMPY = ("countdown", "intermediate_integration", "polynomial_multiplication", "simple_integration")
# Theirs take NaN for a number that is close enough to any other.
_FOOLED_BY_NAN = ("complex_arithmetic", "number_sorting")

_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc")
_MATH_NAMES = {
    *(f"{inverse}{name}{kind}" for name in _TRIGONOMETRY for inverse in ("", "a") for kind in ("", "h")),
    *("exp", "log", "ln", "sqrt", "cbrt", "abs", "Abs", "pi", "Rational", "erf", "erfi", "sign"),
}
_NUMBER = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_OPERATORS_AND_NAMES = re.compile(r"[-+*/^(),\sA-Za-z0-9]*", re.ASCII)


def may_verify(name: str, answer: str) -> bool:
    """Return whether the generator's verifier can be trusted with this answer. If not, it is a wrong one."""
    if name in _FOOLED_BY_NAN:
        return "nan" not in answer.casefold()
    return name not in READ_WITH_SYMPY or _is_plain_formula(answer)


def _is_plain_formula(text: str) -> bool:
    """Return whether `text` has only numbers, arithmetic, variables of one letter and common functions.

    Without strings, attributes and other names, Python can do nothing with it but calculate.
    """
    rest = _NUMBER.sub(" ", text)
    if not _OPERATORS_AND_NAMES.fullmatch(rest):
        return False
    return all(len(name) == 1 or name in _MATH_NAMES for name in re.findall(r"\w+", rest))


def right_answer(name: str, entry: dict[str, Any]) -> str | None:
    """Return a right answer, if one is known. Where there are many, the entry's metadata may hold one."""
    metadata = entry["metadata"]
    if name == "graph_color":
        return json.dumps(metadata["possible_answer"])
    if entry["answer"] is None:
        return metadata.get("example_answer") or metadata.get("example_correct_answer") or None
    answer = str(entry["answer"])
    # Some are left as `Integral(...)`. To accept that would let a policy hand any question back unsolved.
    return answer if may_verify(name, answer) else None


def stable_metadata(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Return the entry's metadata without the keys that hold today's date."""
    dated = ("start_time", "end_time") if name == "time_intervals" else ()
    return {key: value for key, value in entry["metadata"].items() if key not in dated}
