"""A completion in the form that TRL gives to rewards: text for a text prompt, and messages for a chat."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from ablate.tasks.episode import Episode, Message


def trl_completion(episode: Episode, tokenizer: Any = None) -> str | list[Message]:
    """Return the episode's completion. The environment's text never passes for the model's."""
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
            prefix, ids = (
                episode.prompt_ids + episode.completion_ids[:start],
                episode.completion_ids[start:end],
            )
            messages.append(parse_response(parser, ids, prefix=prefix, tools=list(episode.tools) or None))
        start = end
    return messages
