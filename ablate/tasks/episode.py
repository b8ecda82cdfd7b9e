"""An episode as text, and as the tokens that were really generated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ablate.spec.reader import Row

Message = dict[str, Any]
Prompt = str | list[Message]

OUT_OF_TURNS = "out_of_turns"
OUT_OF_TOKENS = "out_of_tokens"


class RowNumber(int):
    """The id of a row that has none of its own. Rewards do not get it as one of the data's columns."""


class ToolsOrText(list[dict[str, Any]]):
    """JSON schemas of tools, and the `text` that offers them where a chat template has no place for tools."""

    def __init__(self, schemas: Sequence[dict[str, Any]], text: str) -> None:
        super().__init__(schemas)
        self.text = text


@dataclass
class Turn:
    text: str  # what the model wrote
    observation: str | None = None  # what the environment answered


class StoredTrace(BaseModel):
    turns: list[Turn]
    ending: str | None = None


@dataclass(frozen=True)
class Reply:
    """The environment's answer to a turn. An `ending`, which may be any label, ends the episode."""

    observation: str | None = None
    ending: str | None = None


@dataclass(frozen=True, eq=False)
class Choices:
    """All that a model may answer, for a task of one turn. Beam search then ranks them for each prompt."""

    texts: Sequence[str]
    eval_beams: int = 50  # a training group has a beam for each episode
    sampled: bool = False  # whether training draws its beams, and does not take the best


@dataclass
class Episode:
    row: Row
    prompt: Prompt
    sample: int = 0  # its place in its group
    turns: list[Turn] = field(default_factory=list)
    ending: str | None = None
    state: Any = None  # the task's own, from `Task.start`
    tools: Sequence[dict[str, Any]] = ()
    ranking: Sequence[str] = ()  # with `Choices`: the row's beams, best first; its own is number `sample`
    messages: list[Message] | None = None  # the completion, where it is known as messages already

    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    model_mask: list[int] = field(default_factory=list)  # 1 where the model chose the token, else 0
    truncated: bool = False

    def extend(self, ids: list[int], by_model: bool) -> None:
        self.completion_ids += ids
        self.model_mask += [int(by_model)] * len(ids)

    @property
    def text(self) -> str:
        """The model's latest turn."""
        return self.turns[-1].text if self.turns else ""

    @property
    def completion(self) -> str:
        """All that the model wrote, and nothing that the environment did."""
        return "".join(turn.text for turn in self.turns)
