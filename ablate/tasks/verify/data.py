"""The problems of `task=verify`: read from the user's files, flat or in verl's layout, or generated.

The generated ones are congruences such as 7x + 3 = 11 (mod 17): hard for a tiny policy, and easy to check.
Each candidate substitutes its answer and shows the result, which is the target only if the answer is right.
Wrong ones tend to share a slip of sign, so the majority is often wrong.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from statistics import fmean
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_count, as_text, plain_text, unpacked
from ablate.spec.schema import Count, Number, validate

DEFAULT_PRICE = 0.05  # of an explore, where neither the reward nor the row gives one
_POSITION_GAP = 0.15
_ENOUGH_ROWS = 200

MODULUS = 17
CANDIDATES = 4
SIZES = {"test": 400, "dev": 400, "train": 3200}
SKILL = {"easy": 0.5, "medium": 0.3, "hard": 0.1}  # the chance that a candidate is right
SHARED_SLIP = 0.6  # of the wrong ones

SOLVE, PLUS, EQUALS, MOD = "Solve ", "x + ", " = ", f" (mod {MODULUS})."
SHOWS = "Substituting gives "


def _as_text(value: Any) -> Any:
    return as_text(value, "a cell") if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Price = Annotated[Number, Field(ge=0)]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_gaps(cls, value: Any) -> Any:
        """Drop empty fields. Parquet fills in null for a field that only other rows have."""
        value = unpacked(value)
        return {k: v for k, v in value.items() if v not in (None, "")} if isinstance(value, dict) else value


class Candidate(_Record):
    answer: Text = ""
    reasoning: Text = ""
    is_correct: bool | None = None
    cost_usd: Price = 0.0
    timed_out: bool = False

    @model_validator(mode="before")
    @classmethod
    def _answers(cls, value: Any) -> Any:
        if isinstance(value, dict) and "answer" not in value and not value.get("timed_out"):
            raise ValueError(f"a candidate needs `answer`; this one has {', '.join(value) or 'nothing'}")
        return value


class Cost(_Record):
    per_explore: Price = DEFAULT_PRICE
    per_usd: Price = 0.0
    stated: bool = True


class _Message(BaseModel):
    role: str
    content: str


class _Problem(_Record):
    question: Annotated[Text, AfterValidator(plain_text)] = ""
    ground_truth: Text
    cached_candidates: Annotated[list[Candidate], BeforeValidator(unpacked)]
    max_explores: Annotated[Count | None, BeforeValidator(as_count)] = None
    cost: Cost | None = None
    prompt: Annotated[list[_Message] | None, BeforeValidator(unpacked)] = None


def checked_row(row: Row) -> Row:
    """Return the row with what verl nests brought to the top. Other columns stay, for user components."""
    extra, graded = (unpacked(row.get(name)) for name in ("extra_info", "reward_model"))
    nested = extra if isinstance(extra, dict) else {}
    flat = {name: value for name, value in nested.items() if value is not None}
    if isinstance(graded, dict) and graded.get("ground_truth") is not None:
        flat["ground_truth"] = graded["ground_truth"]
    for key, value in row.items():
        if value is not None and (value != "" or key not in flat):
            flat[key] = value
    name = flat.get("question_id", row["id"])
    if str(flat.get("ground_truth", "")).strip() == "":
        raise UserError(
            f"row {name} has no correct answer; give it as ground_truth or reward_model.ground_truth"
        )
    if unpacked(flat.get("cached_candidates", "")) in ("", []):
        raise UserError(f"row {name} has no candidates; list them as cached_candidates, or drop the row")
    problem = validate(_Problem, flat).model_dump()
    asked = [message["content"] for message in problem["prompt"] or () if message["role"] == "user"]
    if not (problem["question"].strip() or asked):
        raise UserError(f"row {name} has no question; give it as question, or as a user's message in prompt")
    return flat | problem | {"id": name}


def question_of(row: Row) -> str:
    asked = (message["content"] for message in reversed(row.get("prompt") or []) if message["role"] == "user")
    return " ".join((row["question"] or next(asked)).split())


def position_warnings(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a warning if a candidate's place tells how often it is right."""
    places: dict[int, list[bool]] = {}
    for row in rows:
        for place, candidate in enumerate(row["candidates"], 1):
            if candidate["is_correct"] is not None:
                places.setdefault(place, []).append(candidate["is_correct"])
    rates = {place: fmean(graded) for place, graded in places.items() if len(graded) >= _ENOUGH_ROWS}
    if rates and max(rates.values()) - min(rates.values()) > _POSITION_GAP:
        best, worst = max(rates, key=rates.__getitem__), min(rates, key=rates.__getitem__)
        yield (
            f"candidate {best} is right in {rates[best]:.0%} of rows and candidate {worst} in "
            f"{rates[worst]:.0%}, so a policy can learn the position instead of checking; set "
            "task.shuffle=true"
        )


def generate_problems(split: str) -> list[Row]:
    rng = random.Random(f"candidates {split}")
    return [problem_row(equation, rng) for equation in equations(split)]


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
    """Return the equations of a split. No two splits share one."""
    everything = list(product(range(2, MODULUS), range(1, MODULUS), range(MODULUS)))
    random.Random("equations").shuffle(everything)
    first = sum(SIZES[name] for name in list(SIZES)[: list(SIZES).index(split)])
    return everything[first : first + SIZES[split]]
