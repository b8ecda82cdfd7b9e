"""The requests of `task=tool_use`: read from the user's files, or generated in English from a seed."""

import json
import random
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_count, plain_text, unpacked
from ablate.spec.schema import Count
from ablate.tasks.tool_use import environment
from ablate.tasks.tool_use.environment import CACHE, DOWNLOAD, RECENT, SEARCH, TOPICS, TRANSLATE, Paper
from ablate.tasks.tool_use.protocol import Call

FIELDS = {
    "AI": "artificial intelligence",
    "LG": "machine learning",
    "CL": "language processing",
    "CV": "computer vision",
    "RO": "robotics",
    "CR": "security",
    "*": "computer science",
}
_SPLITS = {0: "test", 1: "dev"}  # a seventh of the requests each
OPENINGS = ("", "please ", "now ", "could you ", "kindly ", "I need you to ")
CLOSINGS = (".", ", thanks.", " for me.", " right away.")

LIST = (
    "list {n} {field} papers from the last {days} days",
    "show up to {n} new {field} papers within {days} days",
    "find at most {n} recent papers in {field}, going back {days} days",
    "gather {n} {field} submissions of the past {days} days",
)
FIND = (
    "search for {n} papers about {topic}",
    "look up {n} papers on {topic}",
    "dig out {n} results for {topic}",
    "query arXiv for {n} titles mentioning {topic}",
)
ACTIONS = {
    DOWNLOAD: ("download {it}", "fetch {it}", "grab {it}", "save a copy of {it}"),
    TRANSLATE: ("translate {it}", "localize {it}", "render {it} in Chinese", "convert {it} to Chinese"),
    CACHE: ("check the cache for {it}", "see if {it} is stored", "verify {it} is on disk", "inspect {it}"),
}
OPTIONS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    DOWNLOAD: [(" again by force", {"force": True})],
    TRANSLATE: [
        (" and keep both languages", {"keep_dual": True}),
        (" with the google service", {"service": "google"}),
        (" using 8 threads", {"threads": 8}),
    ],
    CACHE: [],
}
UNSUPPORTED = ("email the authors of {it}", "print {it}", "delete {it}", "write a review of {it}")


class _SetupCall(BaseModel):
    name: str
    args: dict[str, Any] | None = None


class TaskRow(BaseModel):
    task: Annotated[str, Field(min_length=1), AfterValidator(plain_text)]
    expected_tools: list[str]
    expected_tool_args: list[dict[str, Any] | None] | None = None
    setup: list[_SetupCall] | None = None
    max_iterations: Annotated[Count | None, BeforeValidator(as_count)] = None

    @field_validator("expected_tools", "expected_tool_args", "setup", mode="before")
    @classmethod
    def _from_cell(cls, value: Any) -> Any:
        """Return the list in a CSV cell, which holds it as text, as one tool's name, or as a blank."""
        if not isinstance(value, str):
            return value
        text = value.strip()
        if text in ("", "null"):
            return None
        return [text] if text.isidentifier() else unpacked(text)

    @model_validator(mode="after")
    def _parallel(self) -> Self:
        if self.expected_tool_args is not None and len(self.expected_tool_args) != len(self.expected_tools):
            raise ValueError("expected_tool_args needs an entry for each of expected_tools; null skips one")
        arguments = [self.expected_tool_args, [call.args for call in self.setup or ()]]
        try:
            json.dumps(arguments, allow_nan=False, default=str)
        except ValueError:
            raise ValueError(
                "an argument is NaN or infinite, which no call can hold; write a number"
            ) from None
        return self


class HistoryStep(BaseModel):
    thought: str = ""
    action: str = ""
    observation: str = ""

    @field_validator("*", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> str:
        if value is None:
            return ""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Trace(BaseModel):
    history: Annotated[list[HistoryStep], BeforeValidator(unpacked)]


def generate_tasks(split: str, size: int, papers: Sequence[Paper]) -> list[Row]:
    """Return `size` distinct tasks that work on `papers`. A request's text belongs to one split alone."""
    rng = random.Random(derive_seed("tool_use", split))
    draw = _Requests(rng)
    kinds: list[Callable[[], Row]] = [
        *(draw.listing, draw.listing, draw.keyword_search, draw.by_position, draw.by_position),
        *(draw.with_option, draw.last_used, draw.composite, draw.composite, draw.infeasible),
    ]
    rows: dict[str, Row] = {}
    for _ in range(100 * size):
        kind = rng.choice(kinds)
        request = kind()
        text = rng.choice(OPENINGS) + request.pop("task") + rng.choice(CLOSINGS)
        if _SPLITS.get(derive_seed("split", text) % 7, "train") != split:
            continue
        calls, setup = request.pop("calls"), request.pop("setup", [])
        key = f"{text}{setup}"
        if key in rows or not environment.can_be_served(setup + calls, papers):
            continue
        rows[key] = {
            "id": f"{split}_{len(rows):04}",
            "task": text[0].upper() + text[1:],
            "expected_tools": [call.name for call in calls],
            "expected_tool_args": [call.args for call in calls],
            "setup": [{"name": call.name, "args": call.args} for call in setup],
            "category": kind.__name__,
            **request,
        }
        if len(rows) == size:
            return list(rows.values())
    key = "task.train_size" if split == "train" else "task.eval_size"
    raise UserError(f"{key}={size}: only {len(rows)} distinct tasks could be generated; ask for fewer")


class _Requests:
    """Each method draws one kind of request: its wording, text, expected calls and further keys."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def listing(self) -> Row:
        aspect, days = self.rng.choice(list(FIELDS)), self.rng.choice([3, 7, 14, 30])
        n, wording = self.rng.choice([5, 6, 8, 10]), self.rng.choice(LIST)
        call = Call(RECENT, {"aspect": aspect, "days": days, "max_results": n})
        return _request(wording, wording.format(n=n, field=FIELDS[aspect], days=days), [call], "easy")

    def keyword_search(self) -> Row:
        topic = self.rng.choice([topic for topics in TOPICS.values() for topic in topics]).lower()
        n, wording = self.rng.choice([5, 6, 8, 10]), self.rng.choice(FIND)
        call = Call(SEARCH, {"query": topic, "max_results": n})
        return _request(wording, wording.format(n=n, topic=topic), [call], "easy")

    def by_position(self) -> Row:
        return self._action(self.rng.choice(list(ACTIONS)), self._position()) | self._after_listing()

    def with_option(self) -> Row:
        tool = self.rng.choice([DOWNLOAD, TRANSLATE])
        request = self._action(tool, self._position())
        words, option = self.rng.choice(OPTIONS[tool])
        call = Call(tool, request["calls"][0].args | option)
        return _request(words, request["task"] + words, [call], "medium") | self._after_listing()

    def last_used(self) -> Row:
        setup = [*self._after_listing()["setup"], Call(DOWNLOAD, {"ref": self._position()})]
        return self._action(self.rng.choice([TRANSLATE, CACHE]), None) | {"setup": setup}

    def composite(self) -> Row:
        first, then = self.listing(), self._action(self.rng.choice(list(ACTIONS)), self._position())
        text = f"{first['task']}, then {then['task']}"
        return _request(f"then {then['wording']}", text, first["calls"] + then["calls"], "hard")

    def infeasible(self) -> Row:
        tool = self.rng.choice(list(ACTIONS))
        reason = self.rng.choice(["invalid_reference", "missing_context", "unsupported_capability"])
        if reason == "invalid_reference":
            request = self._action(tool, self.rng.choice([0, 20, 50, 99])) | self._after_listing()
        elif reason == "missing_context":
            request = self._action(tool, None)
        else:
            text = self.rng.choice(UNSUPPORTED).format(it=f"paper {self._position()}")
            request = {"task": text, **self._after_listing()}
        blocked = {"expected_terminal_mode": "blocked", "expected_terminal_reason": reason}
        return request | _request(reason, request["task"], [], "hard") | blocked

    def _position(self) -> int:
        return self.rng.randint(1, 4)

    def _action(self, tool: str, ref: int | None) -> Row:
        wording = self.rng.choice(ACTIONS[tool])
        text = wording.format(it="that paper" if ref is None else f"paper {ref}")
        return _request(wording, text, [Call(tool, {"ref": ref})], "medium")

    def _after_listing(self) -> Row:
        aspect = self.rng.choice(list(TOPICS))
        return {"setup": [Call(RECENT, {"aspect": aspect, "days": 7, "max_results": 5})]}


def _request(wording: str, text: str, calls: list[Call], difficulty: str) -> Row:
    return {"wording": wording, "task": text, "calls": calls, "difficulty": difficulty}
