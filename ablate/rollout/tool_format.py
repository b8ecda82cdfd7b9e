"""A model's own format of tool calls and their results, for the chat templates that TRL knows."""

import copy
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from ablate.rollout.codec import Codec
from ablate.spec.errors import UserError
from ablate.tasks.episode import Episode, Message


class ToolFormat:
    """Reads calls and writes results token for token as TRL does."""

    def __init__(self, codec: Codec, parser: Any) -> None:
        from trl.chat_template_utils import get_training_chat_template, is_chat_template_prefix_preserving

        self._codec, self._parser = codec, parser
        try:  # some templates write an earlier turn differently once another follows
            is_steady = is_chat_template_prefix_preserving(parser)
            self._template = parser.chat_template if is_steady else get_training_chat_template(parser)
        except ValueError:
            raise UserError(
                "the model's chat template rewrites a turn once a tool has answered it, so it cannot be "
                "trained with tools; set model.chat_template to a template that leaves earlier turns "
                "unchanged"
            ) from None

    def read(self, episode: Episode, ids: list[int]) -> Message:
        """Return the message in the tokens of the episode's next turn."""
        from trl.chat_template_utils import parse_response

        prefix = episode.prompt_ids + episode.completion_ids
        return dict(parse_response(self._parser, ids, prefix=prefix, tools=list(episode.tools) or None))

    def reply_ids(self, replies: Sequence[Message], end_ids: Collection[int], is_closed: bool) -> list[int]:
        """Return the tokens between a turn with calls and the next. `is_closed` if it has its end token."""
        call = {"type": "function", "function": {"name": replies[0]["name"], "arguments": {}}}
        opening: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        before = self._codec.dialogue_ids(opening, False, self._template)
        while not self._parser.decode(before[-1:]).strip():  # the model stops before this white space
            before.pop()
        ids = self._codec.dialogue_ids([*opening, *replies], True, self._template)[len(before) :]
        if ids[0] in end_ids:  # some templates open a result with the token at which the model stops
            return ids[1:] if is_closed else ids
        return ids if is_closed else before[-1:] + ids


@lru_cache(maxsize=2)
def tool_format(codec: Codec) -> ToolFormat | None:
    """Return the model's format, or None if TRL knows none."""
    from trl.chat_template_utils import add_response_schema

    parser = copy.deepcopy(codec.tokenizer)
    parser.chat_template = codec.template_for_tools
    if not (getattr(parser, "response_template", None) or getattr(parser, "response_schema", None)):
        try:
            add_response_schema(parser)
        except ValueError:
            return None
    return ToolFormat(codec, parser)
