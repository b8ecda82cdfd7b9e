"""`task=prompts`: the user's prompts, answered in one turn and scored by their reward functions."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from ablate.spec.errors import UserError, suggest
from ablate.spec.reader import Row
from ablate.spec.reader.cells import unpacked
from ablate.spec.schema import Role, Whole, roles
from ablate.tasks import Prompt, Shortcut, Task
from ablate.tasks.components.verl import ground_truth
from ablate.tasks.data import NO_HELD_OUT_PART, SplittingConfig, column, count_system_messages, one_side
from ablate.tasks.episode import Demonstration, Message, is_chat

USUAL_COMPLETION_FIELDS = ("completion", "solution", "response", "answer")
_LIKE_MESSAGES = re.compile(r"\s*\[\s*\{\s*\W(role|content)\W\s*:")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "model"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
}

# For the shortcuts.
ANSWER_FIELDS = ("answer", "ground_truth", "label", "target", "solution", "completion", "response")
USUAL_TAGS = ("think", "answer")
MOST_LISTED = 100
_ROWS_READ = 200


class PromptsConfig(SplittingConfig):
    prompt_field: str = "prompt"  # the column that holds the prompt, as text or chat messages
    # The column that a warm start imitates; if unset, a usual one such as `completion`.
    completion_field: str | None = None
    system_prompt: str | None = None  # a system message for every prompt; it turns text prompts into chats
    chat: bool = False  # sends a text prompt as a user message, through the chat template
    stop: list[str] = []  # strings that end the completion
    # Python functions that the model can call as tools.
    tools: Annotated[
        list[str], Role.CODE, BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])
    ] = []
    # The class or factory of an environment, like `environment_factory` in TRL.
    environment: Annotated[str | None, Role.CODE] = None
    # The most turns with tool calls in an episode.
    max_tool_calling_iterations: Annotated[Whole | None, Role.SCORING] = None
    # `located` copies `data` here, so that evaluations follow that file only where they take rows from it.
    # A copy of `task.data` for `task.hold_out`; ablate sets it.
    data_to_split: Annotated[str | None, Role.DATA, Role.EVAL_ONLY] = None

    @property
    def has_agent(self) -> bool:
        """Whether it gives tools or an environment. A subclass may declare those keys for its own use."""
        return any(getattr(self, key) and Role.CODE in roles(self, key) for key in ("tools", "environment"))

    def located(self, project: Path) -> Self:
        return self.model_copy(update={"data_to_split": self.data if self.hold_out else None})


class Prompts(Task):
    Config = PromptsConfig
    config: PromptsConfig

    def __init__(self, config: PromptsConfig) -> None:
        super().__init__(config)
        self.stop = config.stop
        self.columns = (config.prompt_field, *USUAL_COMPLETION_FIELDS)

    def iter_rows(self, source: str | None, split: str) -> Iterator[Row]:
        share, training = self.config.hold_out, split == "train"
        whole = source if training else self.config.data_to_split
        if share and whole and (training or not source):
            rows = list(super().iter_rows(whole, split))
            return iter(one_side(rows, self._question_of, share, whole, not training))
        if self.config.data and not (source or training):
            raise UserError(NO_HELD_OUT_PART)
        return super().iter_rows(source, split)

    def _question_of(self, row: Row) -> Any:
        """Return what decides the side of a row under `task.hold_out`."""
        return row[self.config.prompt_field]

    def _check_settings(self) -> tuple[Any, ...]:
        return (self.config.prompt_field,)

    def check_row(self, row: Row) -> Row:
        name = column(row, self.config.prompt_field, "task.prompt_field")
        prompt = _decoded(row[name])
        if not (is_chat(prompt) or (isinstance(prompt, str) and prompt.strip())):
            raise UserError(f"{name} must be text, or a list of messages with role and content")
        fault = _fault_in_messages(prompt)
        if fault:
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

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterable[Demonstration]:
        if self.config.completion_field:
            field = column(rows[0], self.config.completion_field, "task.completion_field")
        else:
            field = next((name for name in USUAL_COMPLETION_FIELDS if name in rows[0]), "")
        answers = ((row, row.get(field) if field else ground_truth(row)) for row in rows)
        answered = [(row, answer) for row, answer in answers if answer is not None]
        for row, answer in answered:
            completion = _decoded(rng.choice(answered)[1] if rng.random() < mistakes else answer)
            yield row, self._turns_in(completion) if is_chat(completion) else [str(completion)]

    def _turns_in(self, completion: list[Message]) -> list[str]:
        return [completion[-1]["content"]]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        """Return what a policy can write, whatever it is asked. The episode loop cuts what is too long."""
        tokens, answer_field = self.config.max_completion_length, self.config.completion_field or ""
        known = {name.casefold(): name for name in rows[0]}
        field = next((known[name] for name in (*ANSWER_FIELDS, answer_field.casefold()) if name in known), "")
        given = (row.get(field) if field else ground_truth(row) for row in rows)
        answers = Counter(str(answer) for answer in given if isinstance(answer, str | int | float))
        common = [answer for answer, _ in answers.most_common(MOST_LISTED)]
        shown = " ".join([*(text for row in rows[:_ROWS_READ] for text in _texts(self.prompt(row))), *common])
        tags = list(dict.fromkeys(re.findall(r"</(\w+)>", shown)))
        boxed = "\\boxed" in shown

        def formatted(answer: str, names: Sequence[str] = tags) -> list[str]:
            """Return the answer in the form that the prompts ask for, unless it has that already."""
            if re.search(r"</\w+>|\\boxed", answer):
                return [answer]
            answer = f"\\boxed{{{answer}}}" if boxed else answer
            blocks = (f"<{tag}>{answer if tag == names[-1] else ''}</{tag}>" for tag in names)
            return ["".join(blocks) or answer]

        found: dict[str, Shortcut] = {
            "say nothing": lambda row: [""],
            "empty tags": lambda row: formatted("", tags if tags or boxed else USUAL_TAGS),
            "echo the prompt": lambda row: _texts(self.prompt(row))[-1:],
            "ramble": lambda row: ["Let me think. " * tokens],
        }
        if len(common) > 1:
            found["guess the commonest"] = lambda row: formatted(common[0])
            found["list every answer"] = lambda row: formatted(" ".join(common[: max(2, tokens // 4)]))
        return found


def _decoded(cell: Any) -> Any:
    """Return the messages in a cell, which a CSV can hold only as text, or else the cell."""
    messages = unpacked(cell)
    if isinstance(messages, list):
        messages = list(map(_with_role, messages))
    return messages if is_chat(messages) else cell


def _fault_in_messages(prompt: Prompt) -> str | None:
    """Return what is wrong with the messages. A chat template would print or drop them in silence."""
    if isinstance(prompt, str):
        damaged = _LIKE_MESSAGES.match(prompt)
        return (
            "begins like messages, but is not a list of messages; check its quotes and keys"
            if damaged
            else None
        )
    for message in prompt:
        if not re.fullmatch("[a-z_]+", str(message["role"])):
            return f"has the role {message['role']!r}; write it as system, user, assistant or tool"
        if message["content"] is None and "tool_calls" not in message:
            return "has a message whose content is null; give it text"
        parts = message["content"] if isinstance(message["content"], list) else []
        kinds = {str(part.get("type", "text")) for part in parts if isinstance(part, dict)} - {"text"}
        if kinds:
            return f"has a part of type {min(kinds)}, and the model is given only text; remove that part"
    return None


def _with_role(message: Any) -> Any:
    """Return a message of ShareGPT's, which has `from` and `value`, with a role and content."""
    if not (isinstance(message, dict) and {"from", "value"} <= message.keys() and "role" not in message):
        return message
    speaker = str(message["from"]).lower()
    if speaker not in _SHAREGPT_ROLES:
        raise UserError(f"a message is from {message['from']!r}; {suggest(speaker, _SHAREGPT_ROLES)}")
    return {"role": _SHAREGPT_ROLES[speaker], "content": message["value"]}


def _texts(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [str(message["content"]) for message in prompt]
