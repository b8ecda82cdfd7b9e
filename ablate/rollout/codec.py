"""Converts between an episode's text and its tokens."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from ablate.spec.config import ModelConfig
from ablate.spec.errors import UserError, one_line
from ablate.spec.reader import read_text
from ablate.tasks.episode import Episode, Message, Prompt, ToolsOrText

# For a base model that has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\n' }}{% endif %}"
)

# Hides the `strftime_now` of transformers. A template can be given data, and no function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set ns = namespace(text=part) %}"
    "{% for code, value in date_fields.items() %}{% set ns.text = ns.text.replace(code, value) %}{% endfor %}"
    "{{ ns.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
_DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFfGghHIjklmMpPRSTuUVwWxXyYzZ"]
_DATE: str = ModelConfig.model_fields["date"].default
_MARK = "ablate-turn-mark"
_REPLY_MARK = "ablate-reply-mark"
_OPENING = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]


class TemplateRefusal(UserError):
    """The model's chat template raised an error."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the model's chat template refuses the messages ({cause}); change them, or the model"
        )
        self.cause = cause


class Codec:
    """A model's tokenizer and chat template. `context` is how many tokens the model can read.

    Generated tokens are never decoded and encoded again, so the loss sees exactly what was sampled.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: int | None = None,
        template_kwargs: dict[str, Any] | None = None,
        end_ids: Iterable[int] = (),
        date: str = _DATE,
        keeps_special_tokens: bool = False,
    ) -> None:
        """`date` is what the chat template takes for today."""
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.tokenizer = tokenizer
        self.context = context
        self._keeps_special_tokens = keeps_special_tokens
        self._template_kwargs: dict[str, Any] = {}
        if not tokenizer.chat_template:
            self._template_kwargs["chat_template"] = PLAIN_TEMPLATE
        self._template_kwargs |= template_kwargs or {}
        day = datetime.fromisoformat(date)
        self._date_fields = {code: day.strftime(code) for code in _DATE_CODES}
        self._declared_end_ids = {*end_ids, tokenizer.eos_token_id} - {None}
        self.stop_test = cache(self._stop_test)
        self.reply_role = cache(self._reply_role)
        # Replies recur in a group.
        self._after_turn = lru_cache(maxsize=1024)(lambda *reply: self.encode(self._text_after_turn(*reply)))

    @classmethod
    def of(cls, model: ModelConfig, tokenizer: Any, context: int | None, end_ids: Iterable[int] = ()) -> Self:
        return cls(
            tokenizer, context, template_settings(model), end_ids, model.date, model.keep_special_tokens
        )

    def end_ids(self, prompt: Prompt) -> set[int]:
        """Return the tokens that end a turn. A chat template often has one that is not declared."""
        return self._declared_end_ids | {self.closing_id(prompt)}

    def stop_ids(self, stop: Sequence[str]) -> set[int]:
        """Return the special tokens among the strings `stop`. Decoded text never shows them."""
        return {self.special_ids[text] for text in stop if text in self.special_ids}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The tokens that `decode` leaves out, by their text."""
        added = self.tokenizer.added_tokens_decoder
        return {
            token.content: index
            for index, token in added.items()
            if not self.decode([index]) and token.content.strip()
        }

    def fit_padding(self, model: Any) -> None:
        """Pad with another token if the model has no embedding for the tokenizer's. Padding is masked."""
        tokenizer, rows = self.tokenizer, model.config.get_text_config().vocab_size
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= rows:
            usable = tokenizer.eos_token_id is not None and tokenizer.eos_token_id < rows
            tokenizer.pad_token_id = tokenizer.eos_token_id if usable else 0

    def prompt_ids(self, prompt: Prompt, tools: Sequence[dict[str, Any]] = ()) -> list[int]:
        """Return the tokens of a text, or of messages up to where the model's turn begins."""
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt)["input_ids"])
        return list(self._apply_template(*self._with_tools(prompt, tools), tokenize=True, return_dict=False))

    def chat_text(self, prompt: list[Message], tools: Sequence[dict[str, Any]] = ()) -> str:
        """Return the text that the model reads for these messages."""
        return str(self._apply_template(*self._with_tools(prompt, tools), tokenize=False))

    def dialogue_ids(self, messages: list[Message], goes_on: bool, template: str | None = None) -> list[int]:
        """Return the tokens of messages, up to the model's next turn if the dialogue `goes_on`."""
        options = {"tokenize": True, "return_dict": False, "add_generation_prompt": goes_on}
        return list(self._apply_template(messages, (), template, **options))

    @property
    def template_for_tools(self) -> str:
        """The chat template that a prompt with tools gets. A model may have several."""
        return str(self.tokenizer.get_chat_template(self._template_kwargs.get("chat_template"), tools=[]))

    def _with_tools(
        self, prompt: list[Message], tools: Sequence[dict[str, Any]]
    ) -> tuple[list[Message], Sequence[dict[str, Any]]]:
        if isinstance(tools, ToolsOrText) and not self._describes_tools:
            prompt, tools = _with_system_text(prompt, tools.text), ()
        if tools and not self._describes_tools:
            raise UserError(
                "the task offers tools, and the model's chat template does not support tools; choose a "
                "model that was trained to call tools, or a protocol of plain text"
            )
        return prompt, tools

    def prompt_text(self, ids: list[int]) -> str:
        """Return text that a server's tokenizer turns into `ids`. The server adds any start token itself."""
        start = self.tokenizer.bos_token_id
        if ids[0] == start and self.prompt_ids("a")[0] == start:
            ids = ids[1:]
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def turn_text(self, ids: Sequence[int], end_ids: Collection[int]) -> str:
        """Return what tasks and rewards read of a turn. A special token that ends it is never shown."""
        if not self._keeps_special_tokens:
            return self.decode(ids)
        is_closed = ids and ids[-1] in end_ids and not self.decode(ids[-1:])
        return str(self.tokenizer.decode(ids[:-1] if is_closed else ids))

    def chosen_ids(self, episode: Episode) -> list[int]:
        """Return the model's own tokens, without the end token that closes the last turn."""
        ids = [token for token, own in zip(episode.completion_ids, episode.model_mask, strict=True) if own]
        return ids[:-1] if ids and ids[-1] in self.end_ids(episode.prompt) else ids

    def observation_ids(self, episode: Episode, observation: str, role: str | None) -> list[int]:
        """Return the tokens between the model's latest turn and its next."""
        if role is None or isinstance(episode.prompt, str):
            return self.encode(observation)
        ids = self._after_turn(observation, self.reply_role(role, bool(episode.tools)))
        end_ids = self.end_ids(episode.prompt)
        closed = episode.completion_ids[-1] in end_ids and ids[0] in end_ids
        return ids[1:] if closed else ids

    def _reply_role(self, role: str, has_tools: bool) -> str:
        """Return the role of the environment's replies, or raise `UserError` if the template drops them."""
        if role == "tool" and has_tools and not self._describes_tools:
            role = "user"
        cause = "it leaves them out"
        try:
            if _REPLY_MARK in self._text_after_turn(_REPLY_MARK, role):
                return role
        except TemplateRefusal as refusal:
            cause = refusal.cause
        raise UserError(
            f"the task replies with {role} messages, and the model's chat template cannot show them "
            f"({cause}); choose another model, or a protocol of plain text"
        )

    def _text_after_turn(self, observation: str, role: str) -> str:
        # Some templates rewrite earlier turns, so the whole dialogue is never rendered again.
        dialogue = [*_OPENING, {"role": role, "content": observation}]
        return self._render(dialogue, add_generation_prompt=True).partition(_MARK)[2]

    def _stop_test(self, stop: tuple[str, ...]) -> Callable[[list[int]], bool]:
        """Return a test of whether a turn's latest token has completed one of the strings `stop`."""
        window = max((len(text.encode()) + 1 for text in stop), default=0)
        # A token decoded alone may lose a space, or be a part of a character.
        endings = ("\ufffd", *(text[cut:].lstrip() for text in stop for cut in range(len(text))))

        @cache
        def may_complete(token: int) -> bool:
            text = self.decode([token]).lstrip()
            return text.startswith(endings) or any(whole.lstrip() in text for whole in stop)

        def completed(turn: list[int]) -> bool:
            if not (stop and may_complete(turn[-1])):
                return False
            tail = self.decode(turn[-window:])
            return any(text in tail for text in stop)

        return completed

    def add_tokens(self, episode: Episode, role: str | None, stop: Sequence[str]) -> None:
        """Give a scripted episode the tokens that it would have had, had a model played it."""
        episode.prompt_ids = self.prompt_ids(episode.prompt, episode.tools)
        for turn in episode.turns:
            closing = [] if turn.text.endswith(tuple(stop)) else [self.closing_id(episode.prompt)]
            episode.extend(self.encode(turn.text) + closing, by_model=True)
            if turn.observation is not None and turn is not episode.turns[-1]:
                episode.extend(self.observation_ids(episode, turn.observation, role), by_model=False)

    def closing_id(self, prompt: Prompt) -> int:
        """Return the token that closes the model's turn after this kind of prompt."""
        return int(self.tokenizer.eos_token_id if isinstance(prompt, str) else self._chat_closing_id)

    @cached_property
    def _chat_closing_id(self) -> int:
        after = self.encode(self._render(_OPENING, add_generation_prompt=False).partition(_MARK)[2].lstrip())
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return int(after[0] if after and after[0] in special else self.tokenizer.eos_token_id)

    @cached_property
    def _describes_tools(self) -> bool:
        function = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        return _MARK in self._render(_OPENING[:1], True, [{"type": "function", "function": function}])

    def _render(
        self, messages: list[Message], add_generation_prompt: bool, tools: Sequence[dict[str, Any]] = ()
    ) -> str:
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        return str(self._apply_template(messages, tools, None, **options))

    def _apply_template(
        self,
        messages: list[Message],
        tools: Sequence[dict[str, Any]],
        other: str | None = None,
        **options: Any,
    ) -> Any:
        options = {"add_generation_prompt": True} | options | self._template_kwargs
        options |= {"chat_template": other} if other else {}
        options |= {"tools": list(tools)} if tools else {}
        template = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        if "strftime_now" in template:
            options |= {"chat_template": _FIXED_CLOCK + template, "date_fields": self._date_fields}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except (TemplateError, TypeError) as error:  # the latter where it adds a list or null to text
            raise TemplateRefusal(one_line(error).removeprefix("TemplateError: ")) from None


def template_settings(model: ModelConfig) -> dict[str, Any]:
    """Return the keywords for `apply_chat_template`, with the template itself if that is a file."""
    given = {"chat_template": read_text(Path(model.chat_template))} if model.chat_template else {}
    return model.chat_template_kwargs | given


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
