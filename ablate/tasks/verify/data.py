"""Congruences such as 7x + 3 = 11 (mod 17): hard for a tiny policy to solve, and easy to check.

Each candidate substitutes its answer and shows the result, which is the target only if the answer is right.
Wrong ones tend to share a slip of sign, so the majority is often wrong.
"""

import random
from collections.abc import Sequence
from functools import cache
from itertools import product

from ablate.spec.reader import Row

MODULUS = 17
CANDIDATES = 4
SIZES = {"test": 400, "dev": 400, "train": 3200}
SKILL = {"easy": 0.5, "medium": 0.3, "hard": 0.1}  # the chance that a candidate is right
SHARED_SLIP = 0.6  # of the wrong ones

SOLVE, PLUS, EQUALS, MOD = "Solve ", "x + ", " = ", f" (mod {MODULUS})."
SHOWS = "Substituting gives "


def problem_row(equation: Sequence[int], rng: random.Random) -> Row:
    a, b, target = equation
    inverse = pow(a, -1, MODULUS)
    truth, slip = (target - b) * inverse % MODULUS, (target + b) * inverse % MODULUS
    difficulty = rng.choice(list(SKILL))

    def candidate() -> Row:
        if rng.random() < SKILL[difficulty]:
            x = truth
        else:
            x = slip if rng.random() < SHARED_SLIP else (truth + rng.randrange(1, MODULUS)) % MODULUS
        work = f"{SHOWS}{(a * x + b) % MODULUS}"
        return {
            "answer": str(x),
            "reasoning": work,
            "is_correct": x == truth,
            "cost_usd": 0.0,
            "timed_out": False,
        }

    return {
        "id": f"{a}x+{b}={target}",
        "question": f"{SOLVE}{a}{PLUS}{b}{EQUALS}{target}{MOD}",
        "ground_truth": str(truth),
        "equation": [a, b, target],
        "difficulty": difficulty,
        "cached_candidates": [candidate() for _ in range(CANDIDATES)],
    }


@cache
def equations(split: str) -> list[tuple[int, int, int]]:
    """No two splits share one."""
    everything = list(product(range(2, MODULUS), range(1, MODULUS), range(MODULUS)))
    random.Random("equations").shuffle(everything)
    first = sum(SIZES[name] for name in list(SIZES)[: list(SIZES).index(split)])
    return everything[first : first + SIZES[split]]


def generate_problems(split: str) -> list[Row]:
    rng = random.Random(f"candidates {split}")
    return [problem_row(equation, rng) for equation in equations(split)]
