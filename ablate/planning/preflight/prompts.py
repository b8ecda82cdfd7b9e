"""The part of the preflight that reads the prompts as the model will, and checks where it will stop."""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from ablate.report.results import grouped
from ablate.rollout.codec import Codec, TemplateRefusal, template_settings
from ablate.rollout.loop import require_room
from ablate.rollout.templates import lost_message, lost_text, marked
from ablate.spec.config import Config, ModelConfig
from ablate.spec.errors import UserError, errors_at, one_line
from ablate.spec.ids import digest
from ablate.spec.plan import Notice, Stage, Trait
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.data_cache import key_of, shared_table
from ablate.tasks.episode import Message, Prompt
from ablate.trainers.base import trainer_for
from ablate.trainers.start_policy import build_codec, demonstrated_episodes

Sources = dict[str, list[Row]]

_USUAL_DATE = ModelConfig.model_fields["date"].default
# They differ in the year, the month, the day and the day of the week.
_TWO_DATES = ("2001-02-03", "2012-11-25")
_ESCAPE = re.compile(r"\\[nrt]")
_SURE_ESCAPE = re.compile(r"\\[nrt](?![a-z])")  # and not LaTeX, as in \newline or \text


@dataclass(frozen=True)
class LongestPrompt:
    tokens: int
    in_training: int | None = None  # None where the prompts were not turned into tokens


def check_prompts(
    config: Config, task: Task, sources: Sources, train_rows: Sequence[Row], embeddings: int | None
) -> Iterator[Notice | Trait | LongestPrompt]:
    """Refuse rows that the model would not see whole, and stop strings at which it could not stop.

    `embeddings` is how many tokens the model has, where that may be fewer than its tokenizer has.
    """
    _check_date(config.model.date)
    yield from _check_typed_stops(getattr(config.task, "stop", None))
    prompts = [task.prompt(row) for rows in sources.values() for row in rows]
    bound = max(map(_most_tokens, prompts), default=0) if config.model.scratch else 0
    if config.model.scratch and _fit_scratch_model(config, task, prompts, bound):
        yield from _idle_template_settings(config, template="", prints_date=False)
        yield LongestPrompt(bound + _most_tokens(list(task.tools)))
        return
    codec = _codec(config, task, train_rows)
    chats = [prompt for prompt in prompts if not isinstance(prompt, str)]
    reader = _Reader(config, task, codec, embeddings)
    in_training = None
    for source, rows in sources.items():  # the training rows come first
        yield from reader.read(source, rows)
        in_training = reader.longest if rows is train_rows else in_training
    yield LongestPrompt(reader.longest, in_training)
    if chats and task.observation_role not in (None, "user"):
        codec.reply_role(task.observation_role, bool(task.tools))
    yield from _check_stops(config, task, codec, prompts)
    yield from _check_template(config, task, codec, chats)


def inert(message: str) -> Notice:
    return Notice(code="inert_setting", message=message)


def stages_that_play(config: Config) -> list[Stage]:
    """Return the stages whose results follow from how `ablate` prompts the model."""
    if config.has_warm_start:
        return ["warm_start", "train", "evaluate"]
    return ["train", "evaluate"] if trainer_for(config).can.use_rollouts else ["evaluate"]


def load_codec(config: Config) -> Codec:
    from ablate.rollout.policy import Policy

    try:
        return Policy.given(config).load_codec()
    except (OSError, ValueError) as error:
        raise UserError(f"model.name={config.model.name} cannot be loaded: {one_line(error)}") from None


def _fit_scratch_model(config: Config, task: Task, prompts: Sequence[Prompt], most_tokens: int) -> bool:
    """Return whether all is well without a look at the tokenizer, which takes seconds to train."""
    assert config.model.scratch
    messages = (message for prompt in prompts if not isinstance(prompt, str) for message in prompt)
    return (
        most_tokens < config.model.scratch.context
        and all(isinstance(m.get("content"), str) and not m.get("tool_calls") for m in messages)
        and not any("<|" in text for text in task.stop)
        and "chat_template" not in template_settings(config.model)
        and not config.train.trl.get("vllm_max_model_length")
    )


def _most_tokens(content: Any) -> int:
    """Return a bound on the tokens that a model from scratch makes of `content`. Each is at least a byte."""
    return len(json.dumps(content))


def _codec(config: Config, task: Task, train_rows: Sequence[Row]) -> Codec:
    if config.model.scratch:
        words = [*task.words, *task.new_tokens]
        return build_codec(demonstrated_episodes(task, train_rows, config), config, words)

    from ablate.trainers.model_setup import extend_tokenizer

    codec = load_codec(config)
    missing = extend_tokenizer(codec.tokenizer, task.new_tokens)
    if missing and not config.has_warm_start:
        raise UserError(
            f"the model lacks {len(missing)} of the task's tokens, such as {missing[0]}, and only a "
            "warm start adds them; set warm_start.steps above 0, or give a model that has them"
        )
    return codec


def _all_that_decides_tokens(config: Config, task: Task, codec: Codec, embeddings: int | None) -> list[Any]:
    """Return what is equal for two configs only if a `_Reader` finds the same in any prompt."""
    model = config.model.model_dump(exclude={"lora", "dropout"})
    trained = codec.tokenizer.backend_tokenizer.to_str() if config.model.scratch else None
    tools = [list(task.tools), getattr(task.tools, "text", None)]
    return [model, trained, list(task.new_tokens), tools, codec.context, embeddings]


class _Reader:
    """Turns each row's prompt into tokens, and looks at what becomes of it."""

    def __init__(self, config: Config, task: Task, codec: Codec, embeddings: int | None) -> None:
        self._task, self._codec, self._embeddings = task, codec, embeddings
        self._system_prompt = getattr(config.task, "system_prompt", None)
        self._shown: set[str] = set()  # the shapes of dialogue of which the template shows every message
        self.longest = 0
        self._known: dict[bytes, tuple[int, tuple[str, ...]]]
        self._known = shared_table(_all_that_decides_tokens(config, task, codec, embeddings))

    def read(self, source: str, rows: Sequence[Row]) -> Iterator[Notice]:
        with errors_at(source):
            suspect = grouped((doubt, row["id"]) for row in rows for doubt in self._doubts(row))
        for doubt, ids in suspect.items():
            where = f"in {len(ids):,} of {len(rows):,} rows, such as {ids[0]}"
            yield Notice(code="suspect_rows", message=f"{Path(source).name}: {where}, {doubt}")

    def _doubts(self, row: Row) -> tuple[str, ...]:
        prompt = self._task.prompt(row)
        key = key_of(prompt)
        if key not in self._known:
            self._known[key] = self._look_at(row, prompt)
        length, doubts = self._known[key]
        self.longest = max(self.longest, length)
        return doubts

    def _look_at(self, row: Row, prompt: Prompt) -> tuple[int, tuple[str, ...]]:
        """Return the number of a prompt's tokens, and what is suspect about them."""
        codec, tokenizer, doubts = self._codec, self._codec.tokenizer, []
        if isinstance(prompt, str):
            text, ids = prompt, codec.prompt_ids(prompt)
        else:
            text = self._chat_text(row, prompt)
            ids = codec.encode(text)
            if lost_text(prompt, text):
                doubts.append("the chat template leaves out a part of a message, such as earlier reasoning")
        require_room(row, len(ids), codec.context)
        self._require_embeddings(row, ids)
        start, end, unknown = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id
        if ids[:2] == [start, start]:
            doubts.append(
                f"the prompt already begins with the start token {tokenizer.bos_token}, so the model "
                "sees it twice; take it out of the text"
            )
        if isinstance(prompt, str) and ids[-1] == end and not text.rstrip().endswith(tokenizer.eos_token):
            doubts.append(
                "the tokenizer puts its end token after the prompt; save it with add_eos_token=False"
            )
        if unknown not in (start, end) and unknown in ids and tokenizer.unk_token not in text:
            doubts.append(
                f"the tokenizer cannot spell a part of the prompt, and the model sees {tokenizer.unk_token}"
            )
        return len(ids), tuple(doubts)

    def _chat_text(self, row: Row, prompt: list[Message]) -> str:
        try:
            text = self._codec.chat_text(prompt, self._task.tools)
        except TemplateRefusal as refusal:
            if prompt[0]["role"] == "system" and self._renders(prompt[1:]):
                raise self._fault(row, "system", "refuses", f" ({refusal.cause})") from None
            raise UserError(f"row {row['id']}: {refusal}") from None
        stand_in = marked(prompt)
        shape = json.dumps(stand_in, default=str)
        if shape not in self._shown:
            lost = lost_message(stand_in, self._codec.chat_text(stand_in, self._task.tools))
            if lost:
                raise self._fault(row, *lost)
            self._shown.add(shape)
        return text

    def _renders(self, prompt: list[Message]) -> bool:
        try:
            return bool(prompt and self._codec.chat_text(prompt, self._task.tools))
        except TemplateRefusal:
            return False

    def _fault(self, row: Row, role: str, verb: str, cause: str = "") -> UserError:
        article = "an" if role.startswith("a") else "a"
        fault = f"this model's chat template {verb} {article} {role} message{cause}"
        if role == "system" and self._system_prompt:
            return UserError(
                f"{fault}, and task.system_prompt gives one; unset it, and put its text into the prompts"
            )
        return UserError(
            f"{fault}, and row {row['id']} has one; write it as plain text in a user message, "
            "or choose another model"
        )

    def _require_embeddings(self, row: Row, ids: list[int]) -> None:
        if not ids:
            raise UserError(
                f"the prompt of row {row['id']} has no tokens; the model's folder may lack its tokenizer"
            )
        if self._embeddings and max(ids) >= self._embeddings:
            token = self._codec.tokenizer.convert_ids_to_tokens(max(ids))
            raise UserError(
                f"the prompt of row {row['id']} has the token {token}, for which the model has no "
                "embedding; call resize_token_embeddings, and save the model again"
            )


def _check_typed_stops(stop: Any) -> Iterator[Notice]:
    """Check the stop strings for escapes such as backslash-n, which a shell and Hydra leave as they are."""
    for text in stop if isinstance(stop, list) else ():
        if text == "":
            raise UserError("task.stop has an empty string, at which every turn would end; take it out")
        if isinstance(text, str) and _ESCAPE.search(text):
            letter = _ESCAPE.findall(text)[0][1]
            meant = {"n": "newline", "r": "carriage return", "t": "tab"}[letter]
            message = (
                f"task.stop has {text}, with a backslash and the letter {letter}, which is not a {meant}; "
                f"""for a {meant}, write $'task.stop=["{text}"]' in bash, or "{text}" in a YAML file"""
            )
            if _SURE_ESCAPE.search(text):
                raise UserError(message)
            yield Notice(code="suspect_stop", message=message)


def _check_stops(
    config: Config, task: Task, codec: Codec, prompts: Sequence[Prompt]
) -> Iterator[Notice | Trait]:
    kinds = {isinstance(prompt, str): prompt for prompt in prompts}.values()
    ends = set.intersection(*map(codec.end_ids, kinds)) if kinds else set()
    if codec.stop_ids(task.stop) - ends:
        reason = "a turn ends at a stop string that is a special token"
        yield Trait(name="special_stop", stages=stages_that_play(config), reason=reason)
    for text in task.stop:
        held = [token for token in codec.special_ids if token in text]
        if text in held or any(codec.special_ids[token] in ends for token in held):
            continue
        if held:
            raise UserError(
                f"the stop string {text!r} has the special token {held[0]}, which decoded text never "
                f"shows; give {held[0]} alone as a stop string"
            )
        longer = (token for token in codec.special_ids if text in token and 2 * len(text) > len(token))
        whole = next(longer, None)
        if whole and codec.special_ids[whole] not in ends:
            message = f"the stop string {text!r} does not stop at the special token {whole}; give all of it"
            yield Notice(code="suspect_stop", message=message)
        elif text not in codec.decode(codec.encode(f"a{text}")) + codec.decode(codec.encode(text)):
            message = f"the model's tokenizer cannot spell the stop string {text!r}, so it ends no turn"
            yield Notice(code="suspect_stop", message=message)


def _check_date(text: str) -> None:
    try:
        date.fromisoformat(text)
    except ValueError as error:
        raise UserError(f"model.date={text}: {error}; write it as YEAR-MONTH-DAY") from None


def _check_template(
    config: Config, task: Task, codec: Codec, chats: Sequence[list[Message]]
) -> Iterator[Notice | Trait]:
    settings, stages = template_settings(config.model), stages_that_play(config)
    template = str(settings.get("chat_template") or codec.tokenizer.chat_template) if chats else ""
    prints_date = False
    if "strftime_now" in template:
        one, other = (Codec(codec.tokenizer, None, settings, date=day) for day in _TWO_DATES)
        prints_date = any(one.chat_text(c, task.tools) != other.chat_text(c, task.tools) for c in chats)
    if prints_date:
        yield Trait(name="fixed_date", stages=stages, reason="the chat template prints model.date as today")
    if chats and "chat_template" in config.model.chat_template_kwargs and not codec.tokenizer.chat_template:
        reason = "prompts follow model.chat_template_kwargs.chat_template"
        yield Trait(name="given_template", stages=stages, reason=reason)
    if task.tools and Path(codec.tokenizer.name_or_path, "additional_chat_templates").is_dir():
        reason = "prompts follow the model's own template for tools"
        yield Trait(
            name="template_for_tools", stages=stages, reason=reason, value=digest(codec.template_for_tools)
        )
    if getattr(codec.tokenizer, "sanitize_control_tokens", False) and any(
        codec.prompt_ids(chat, task.tools) != codec.encode(codec.chat_text(chat, task.tools))
        for chat in chats
    ):
        reason = "control tokens in a message are read as text, as the model's tokenizer asks"
        yield Trait(name="control_tokens_as_text", stages=stages, reason=reason)
    read = inspect.signature(codec.tokenizer.apply_chat_template).parameters if chats else ()
    yield from _idle_template_settings(config, " ".join([template, *read]), prints_date)


def _idle_template_settings(config: Config, template: str, prints_date: bool) -> Iterator[Notice]:
    if not trainer_for(config).can.use_rollouts:  # such a trainer may read them
        return
    if config.model.date != _USUAL_DATE and not prints_date:
        yield inert("model.date has no effect, since no chat template prints the date in these prompts")
    if config.model.chat_template and not template.strip():
        yield inert("model.chat_template has no effect, since the prompts are text; set task.chat=true")
    for name in config.model.chat_template_kwargs:
        if not re.search(rf"\b{re.escape(name)}\b", template):
            yield inert(f"model.chat_template_kwargs.{name} has no effect, since no chat template reads it")
