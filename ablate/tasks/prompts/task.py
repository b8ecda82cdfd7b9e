import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import unpacked
from ablate.tasks.base import Shortcut, Task, column
from ablate.tasks.data import NO_HELD_OUT_PART, count_system_messages, one_side
from ablate.tasks.episode import Prompt
from ablate.tasks.prompts.config import PromptsConfig
from ablate.tasks.prompts.shortcuts import shortcuts

USUAL_COMPLETION_FIELDS = ("completion", "solution", "response", "answer")
_LIKE_MESSAGES = re.compile(r"\s*\[\s*\{\s*\W(role|content)\W\s*:")


class Prompts(Task):
    Config = PromptsConfig
    config: PromptsConfig

    def __init__(self, config: PromptsConfig) -> None:
        super().__init__(config)
        self.stop = config.stop
        self.columns = (config.prompt_field, *USUAL_COMPLETION_FIELDS)

    def iter_rows(self, source: str | None, split: str) -> Iterator[Row]:
        share, field, training = self.config.hold_out, self.config.prompt_field, split == "train"
        whole = source if training else None if source else self.config.data_to_split
        if share and whole:
            rows = list(super().iter_rows(whole, split))
            return iter(one_side(rows, itemgetter(field), share, whole, not training))
        if self.config.data and not (source or training):
            raise UserError(NO_HELD_OUT_PART)
        return super().iter_rows(source, split)

    def check_row(self, row: Row) -> Row:
        name = column(row, self.config.prompt_field, "task.prompt_field")
        prompt = _decoded(row[name])
        if _is_sharegpt(unpacked(prompt)):
            raise UserError(f"{name} has ShareGPT's `from` and `value`; rename them to role and content")
        if not (_is_chat(prompt) or (isinstance(prompt, str) and prompt.strip())):
            raise UserError(f"{name} must be text, or a list of messages with role and content")
        if fault := _fault_in_messages(prompt):
            raise UserError(f"{name} {fault}")
        return row | {self.config.prompt_field: prompt}

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        own = sum(count_system_messages(row[self.config.prompt_field]) > 0 for row in rows)
        if own and self.config.system_prompt:
            yield f"task.system_prompt replaces the system message in {own:,} of the rows; unset the key"

    def prompt(self, row: Row) -> Prompt:
        prompt: Prompt = row[self.config.prompt_field]
        system = self.config.system_prompt
        if isinstance(prompt, str):
            if not (self.config.chat or system):
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if not system:
            return prompt
        return [{"role": "system", "content": system}, *(m for m in prompt if m["role"] != "system")]

    def demonstrations(
        self, rows: Sequence[Row], mistakes: float, rng: random.Random
    ) -> Iterable[tuple[Row, list[str]]]:
        if self.config.completion_field:
            field = column(rows[0], self.config.completion_field, "task.completion_field")
        else:
            field = next((name for name in USUAL_COMPLETION_FIELDS if name in rows[0]), "")
        answered = [row for row in rows if row.get(field) is not None]
        for row in answered:
            completion = _decoded((rng.choice(answered) if rng.random() < mistakes else row)[field])
            yield row, [completion[-1]["content"] if _is_chat(completion) else str(completion)]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        config = self.config
        return shortcuts(rows, self.prompt, config.completion_field, config.max_completion_length)


def _decoded(cell: Any) -> Any:
    """A CSV cell can hold messages only as text."""
    return messages if _is_chat(messages := unpacked(cell)) else cell


def _fault_in_messages(prompt: Prompt) -> str | None:
    """A chat template would print such a message as it is, or leave it out without a word."""
    if isinstance(prompt, str):
        damaged = _LIKE_MESSAGES.match(prompt)
        return "begins like messages, but is no list of them; check its quotes and keys" if damaged else None
    for message in prompt:
        if not re.fullmatch("[a-z_]+", str(message["role"])):
            return f"has the role {message['role']!r}; write it as system, user, assistant or tool"
        if message["content"] is None and "tool_calls" not in message:
            return "has a message whose content is null; give it text"
        parts = message["content"] if isinstance(message["content"], list) else []
        if kinds := {str(part.get("type", "text")) for part in parts if isinstance(part, dict)} - {"text"}:
            return f"has a part of type {min(kinds)}, and the model is given text alone; remove that part"
    return None


def _is_sharegpt(value: Any) -> bool:
    if not isinstance(value, list) or _is_chat(value):
        return False
    return any(isinstance(message, dict) and {"from", "value"} <= message.keys() for message in value)


def _is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in value)
