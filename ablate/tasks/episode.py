"""An episode and its parts: as text, and as the tokens that were really generated."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ablate.spec.reader import Row

Message = dict[str, Any]
Prompt = str | list[Message]  # text, or chat messages with `role` and `content`
Demonstration = tuple[Row, list[str]]  # a row, and the turns to play on it

OUT_OF_TURNS = "out_of_turns"
OUT_OF_TOKENS = "out_of_tokens"
JSON_CALL = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"')  # how a tool call in JSON begins


@dataclass
class Turn:
    """One turn of the model, and the environment's answer to it."""

    text: str  # what the model wrote
    observation: str | None = None  # what the environment answered


@dataclass(frozen=True)
class Reply:
    """The environment's answer to a turn, which `Task.step` returns, as in `Reply("Try again.")`."""

    observation: str | None = None  # the text that the model sees next
    ending: str | None = None  # any label ends the episode, and is kept as `episode.ending`


@dataclass(frozen=True, eq=False)
class Choices:
    """All that a model may answer, for a task of one turn. Beam search then ranks them for each prompt.

    Example:
        class Route(Task):
            choices = Choices(["<billing>", "<legal>", "<sales>"], eval_beams=3)
    """

    texts: Sequence[str]  # the answers
    eval_beams: int = 50  # the beams of an evaluation; a training group has one for each episode
    sampled: bool = False  # whether training draws its beams, and does not take the best


@dataclass
class Episode:
    """One attempt of the model at one row."""

    row: Row  # the row of the data that is played
    prompt: Prompt  # from `Task.prompt`
    sample: int = 0  # its place in its group
    turns: list[Turn] = field(default_factory=list)  # so far
    ending: str | None = None  # a reply's, `out_of_turns` or `out_of_tokens`; None while it goes on
    state: Any = None  # the task's own, from `Task.start`
    tools: Sequence[dict[str, Any]] = ()  # from `Task.tools`
    ranking: Sequence[str] = ()  # with `Choices`: the row's beams, best first; its own is number `sample`
    messages: list[Message] | None = None  # the completion, where it is known as messages already

    prompt_ids: list[int] = field(default_factory=list)  # the prompt's tokens
    completion_ids: list[int] = field(default_factory=list)  # all later tokens, also the environment's
    model_mask: list[int] = field(default_factory=list)  # 1 where the model chose the token, else 0
    truncated: bool = False  # whether a limit on tokens cut it off
    reward_info: dict[str, Any] = field(default_factory=dict)  # what verl's reward said besides its numbers

    def extend(self, ids: list[int], by_model: bool) -> None:
        """Append tokens to the completion. The episode loop calls it."""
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


class RowNumber(int):
    """The id of a row that has none of its own. Rewards do not get it as one of the data's columns."""


class ToolsOrText(list[dict[str, Any]]):
    """JSON schemas of tools, and the `text` that offers them where a chat template has no place for tools."""

    def __init__(self, schemas: Sequence[dict[str, Any]], text: str) -> None:
        """Make the value of `Task.tools` from both forms."""
        super().__init__(schemas)
        self.text = text


class StoredTrace(BaseModel):
    turns: list[Turn]
    ending: str | None = None


def tool_schema(name: str, description: str, **arguments: str) -> dict[str, Any]:
    """Return the JSON schema of a tool whose arguments are all text. Their values describe them."""
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def json_tool_call(name: str, arguments: dict[str, Any]) -> str:
    """Return the text of a tool call, as Qwen's and Hermes' chat templates write it."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def text_argument(call: Any, tool: str, name: str, decode: Callable[[str], Any] = json.loads) -> str | None:
    """Return an argument of a decoded JSON call. None if the call is to another tool, or it is no text."""
    try:
        arguments = call.get("arguments", call.get("parameters"))
        value = (decode(arguments) if isinstance(arguments, str) else arguments)[name]
    except (ValueError, RecursionError, TypeError, KeyError):
        return None
    if call.get("name") != tool or not isinstance(value, str):
        return None
    return value.encode(errors="replace").decode()  # JSON can spell half of a character


def turns_of(messages: list[Message]) -> list[Turn]:
    """Return a completion's messages as the model's turns, each with the replies to it."""
    turns: list[Turn] = []
    for message in messages:
        content = message.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        text = "".join(str(part["text"]) for part in parts if isinstance(part, dict) and part.get("text"))
        if message["role"] == "assistant":
            turns.append(Turn(text))
        elif turns:
            turns[-1].observation = "\n".join(filter(None, [turns[-1].observation, text]))
    return turns


def is_chat(value: Any) -> bool:
    """Return whether `value` is a list of one or more messages, each with a role and content."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value)
