"""Scripted episodes for the warm start. Their prompts vary, and what they do ignores the price.

On the built-in problems they restate each comparison. Their mistake is a habit, which is what GRPO mends in
a few dozen steps: they settle for a candidate that has failed its check.
"""

import random
from collections.abc import Iterator, Sequence

from ablate.spec.reader import Row
from ablate.tasks.verify import data, protocol
from ablate.tasks.verify.protocol import ANSWER, EXPLORE, LEFT, NONE_LEFT, REASONING, TOOLS, Call, write_call
from ablate.tasks.verify.scoring import is_right

PRICES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
FRESH_COPIES = 4
GOT, NEED, FITS, FAILS = "<think>Got ", ", need ", ". It fits.</think>", ". It fails.</think>"
# How likely a failed candidate is submitted, as a multiple of `warm_start.mistakes`, by its place.
_SETTLING = (1.0, 1.6, 1.0)

# Numbers as single tokens can be copied in one step, and whole phrases keep an episode to some 70 tokens.
WORDS = (
    *map(str, range(data.MODULUS)),
    *(data.SOLVE, data.PLUS, data.EQUALS, data.MOD, REASONING + data.SHOWS, ANSWER, LEFT, NONE_LEFT),
    *(*protocol.SYSTEM_PROMPTS.values(), TOOLS.text, f"{protocol.PRICE_OPENING}1{protocol.PRICE_MIDDLE}"),
    *(f"{price:g}." for price in PRICES),
    *(GOT, NEED, FITS, FAILS),
    *(write_call(EXPLORE, plain=False), *write_call(Call("#"), plain=False).split("#")),
    *(write_call(EXPLORE, plain=True), *write_call(Call("#"), plain=True).split("#")),
)


def fresh_problems(rows: Sequence[Row], rng: random.Random) -> Iterator[Row]:
    """Return the same equations with new candidates, so that none can be learned by heart."""
    return (data.problem_row(row["equation"], rng) for row in list(rows) * FRESH_COPIES)


def checking(row: Row, plain: bool, mistakes: float, rng: random.Random) -> list[str]:
    """Return turns for a built-in problem: check each candidate, until one fits or is settled for."""
    target = str(row["equation"][-1])
    turns = [write_call(EXPLORE, plain)]
    for place, candidate in enumerate(row["candidates"]):
        result = candidate["reasoning"].removeprefix(data.SHOWS)
        thought = f"{GOT}{result}{NEED}{target}{FITS if result == target else FAILS}"
        last = place == len(row["candidates"]) - 1
        if result == target or last or rng.random() < mistakes * _SETTLING[place]:
            return [*turns, thought + write_call(Call(candidate["answer"]), plain)]
        turns.append(thought + write_call(EXPLORE, plain))
    raise AssertionError("a row has at least one candidate")


def from_grades(row: Row, plain: bool, mistakes: float, rng: random.Random) -> list[str]:
    """Return turns for a user's problem: look until a candidate is right, or else submit the last answer."""
    seen = []
    for candidate in row["candidates"]:
        seen.append(candidate)
        if is_right(candidate, row) or rng.random() < mistakes:
            break
    answer = next((c["answer"] for c in reversed(seen) if not c["timed_out"]), "")
    return [*[write_call(EXPLORE, plain)] * len(seen), write_call(Call(answer), plain)]
