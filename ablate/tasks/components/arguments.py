"""The arguments of a reward function, as stock TRL passes them."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NoReturn, Self

from ablate.spec.errors import ComponentError
from ablate.spec.reader import Row
from ablate.tasks.components.loading import Component
from ablate.tasks.components.signatures import ENVIRONMENTS
from ablate.tasks.episode import Episode, Message, RowNumber

_NOT_PASSED = ("prompt", "completion", "completion_ids")
_IMMUTABLE = frozenset({str, int, float, bool, type(None), bytes})


def _ignore(*_: Any, **__: Any) -> None:
    """Do nothing. Outside training there is no log for a component to add to."""


@dataclass(frozen=True)
class Context:
    """What rewards are told besides the episodes. Training, evaluation, `check` and `score` each make one."""

    trainer_state: Any = None
    columns: Sequence[str] = ()  # of the whole file: a row that lacks one gives None
    tokenizer: Any = None  # it may know how to parse a completion into a message
    training: bool = False
    log_metric: Callable[..., None] = _ignore
    log_extra: Callable[..., None] = _ignore


@dataclass(frozen=True)
class Batch:
    """Completions to score. Each list has an item for each of them."""

    ids: list[Any]
    lists: dict[str, list[Any]]  # what TRL passes
    extras: dict[str, list[Any]]  # what a function gets only if it names it
    context: Context

    @classmethod
    def of(cls, episodes: Sequence[Episode], context: Context) -> Self:
        rows = [episode.row for episode in episodes]
        names = dict.fromkeys([*context.columns, *column_names(rows)])
        lists = {name: [_cell(row, name) for row in rows] for name in names if name not in _NOT_PASSED}
        lists |= {
            "prompts": [episode.prompt for episode in episodes],
            "completions": [trl_completion(episode, context.tokenizer) for episode in episodes],
            "completion_ids": [episode.completion_ids or _NoTokens() for episode in episodes],
        }
        masks = [episode.model_mask or _NoTokens() for episode in episodes]
        ids = [int(row["id"]) if type(row.get("id")) is RowNumber else row.get("id") for row in rows]
        return cls(ids, lists, {"episodes": list(episodes), "model_mask": masks}, context)

    def singles(self) -> list[Self]:
        """Return a batch for each completion."""

        def picked(lists: dict[str, list[Any]], place: int) -> dict[str, list[Any]]:
            return {name: [items[place]] for name, items in lists.items()}

        return [
            replace(self, ids=[row_id], lists=picked(self.lists, n), extras=picked(self.extras, n))
            for n, row_id in enumerate(self.ids)
        ]

    def arguments(self, component: Component) -> dict[str, Any]:
        """Return the keywords for one call. They are copies, which the function is free to change."""
        lists = {name: items for name, items in self.extras.items() if name in component.signature.named}
        if "id" in component.words:
            lists["id"] = self.ids
        shared = {name: getattr(self.context, name) for name in ("trainer_state", "log_metric", "log_extra")}
        given = {name: items for name, items in (lists | self.lists).items() if component.accepts(name)}
        copies: dict[str, Any] = _copied(given)
        return copies | {name: value for name, value in shared.items() if component.accepts(name)}

    def cache_key(self, component: Component) -> dict[str, Any]:
        """Return all that a cached value of this batch can depend on, besides the code."""
        state = {name: getattr(self.context.trainer_state, name) for name in sorted(component.progress_read)}
        lists = {name: items for name, items in self.lists.items() if name != ENVIRONMENTS}
        return {"id": self.ids} | lists | ({"trainer_state": state} if state else {})


def column_names(rows: Iterable[Row]) -> list[str]:
    """Return the columns that any row has. An id that only counts the rows is none."""
    names = (name for row in rows for name, value in row.items() if type(value) is not RowNumber)
    return list(dict.fromkeys(names))


def trl_completion(episode: Episode, tokenizer: Any = None) -> str | list[Message]:
    """Return the completion as TRL would pass it. The environment's text never counts as the model's."""
    if episode.messages is not None:
        return episode.messages
    if isinstance(episode.prompt, str):
        return episode.completion
    parser = response_parser(tokenizer, bool(episode.tools)) if tokenizer is not None else None
    if parser is not None and episode.prompt_ids:
        said = _parsed(episode, parser)
    else:
        said = [{"role": "assistant", "content": turn.text} for turn in episode.turns]
    messages = []
    for turn, message in zip(episode.turns, said, strict=True):
        messages.append(message)
        if turn.observation is not None and turn is not episode.turns[-1]:
            calls = message.get("tool_calls", ())
            name = {"name": calls[0]["function"]["name"]} if len(calls) == 1 else {}
            messages.append({"role": "tool", **name, "content": turn.observation})
    return messages


@lru_cache(maxsize=4)
def response_parser(tokenizer: Any, with_tools: bool) -> Any:
    """Return a tokenizer that splits reasoning and tool calls from content, where TRL would use one."""
    if getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None):
        return tokenizer
    if not with_tools:
        return None
    from trl.chat_template_utils import add_response_schema

    try:
        return add_response_schema(copy.deepcopy(tokenizer))
    except ValueError:  # a template that TRL does not know, and would not train with tools
        return None


def _parsed(episode: Episode, parser: Any) -> Sequence[Message]:
    from trl.chat_template_utils import parse_response

    messages, start = [], 0
    for by_model, run in groupby(episode.model_mask):
        end = start + len(list(run))
        if by_model:
            prefix = episode.prompt_ids + episode.completion_ids[:start]
            ids = episode.completion_ids[start:end]
            messages.append(parse_response(parser, ids, prefix=prefix, tools=list(episode.tools) or None))
        start = end
    return messages


def _cell(row: Row, name: str) -> Any:
    value = row.get(name)
    return None if type(value) is RowNumber else value


def _copied(value: Any) -> Any:
    """Copy all data in `value`. Other objects, such as a task's open connection, are shared."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    if kind in (list, tuple, set):
        return kind(item if type(item) in _IMMUTABLE else _copied(item) for item in value)
    if isinstance(value, Episode):
        episode = copy.copy(value)
        for name in ("row", "prompt", "messages", "prompt_ids", "completion_ids", "model_mask"):
            setattr(episode, name, _copied(getattr(value, name)))
        episode.turns = [copy.copy(turn) for turn in value.turns]
        return episode
    is_data = isinstance(value, dict | list | bytearray) or hasattr(value, "__array__")
    return copy.deepcopy(value) if is_data else value


class _NoTokens:
    """Stands for the tokens of a completion that was given as text. An empty list would score as short."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ComponentError(
            "it needs tokens; add a completion_ids column, or give the tokenizer as model=NAME"
        )

    __len__ = __iter__ = __getitem__ = __contains__ = _refuse

    def __repr__(self) -> str:
        return "<no tokens>"
