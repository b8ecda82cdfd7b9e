"""Problems as they stand in users' files, flat or in verl's layout."""

import random
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_count, as_text, plain_text, unpacked
from ablate.spec.schema import Count, Number, validate

DEFAULT_PRICE = 0.05  # of an explore, where neither the reward nor the row gives one
_POSITION_GAP = 0.15
_ENOUGH_ROWS = 200


def _as_text(value: Any) -> Any:
    return as_text(value, "a cell") if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Price = Annotated[Number, Field(ge=0)]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_gaps(cls, value: Any) -> Any:
        """Parquet fills in null for a field that only other rows have."""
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
    """The row with what verl nests brought to the top. Its other columns stay, for the user's components."""
    extra, graded = (unpacked(row.get(name)) for name in ("extra_info", "reward_model"))
    flat = (
        {name: value for name, value in extra.items() if value is not None} if isinstance(extra, dict) else {}
    )
    if isinstance(graded, dict) and graded.get("ground_truth") is not None:
        flat["ground_truth"] = graded["ground_truth"]
    flat |= {
        name: value for name, value in row.items() if value is not None and (value != "" or name not in flat)
    }
    name = flat.get("question_id", row["id"])
    if str(flat.get("ground_truth", "")).strip() == "":
        raise UserError(f"row {name} has no truth; give it as ground_truth or reward_model.ground_truth")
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


def arranged(row: Row, max_explores: int | None, shuffle_seed: int | None) -> Row:
    """The row with `candidates`: those that explores can reach, in the order in which they come."""
    candidates = list(row["cached_candidates"])
    if shuffle_seed is not None:
        random.Random(derive_seed("candidates", shuffle_seed, question_of(row))).shuffle(candidates)
    return row | {"candidates": candidates[: max_explores or row.get("max_explores")]}


def position_warnings(rows: Sequence[Row]) -> Iterator[str]:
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
            f"{rates[worst]:.0%}, so a policy can learn the place instead of checking; set task.shuffle=true"
        )
