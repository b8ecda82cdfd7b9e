"""A checkpoint as lm-eval's own Hugging Face model, which also reports progress and keeps its answers."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM

from ablate.rollout.codec import PLAIN_TEMPLATE, Codec, template_settings
from ablate.spec.config import EvalConfig, ModelConfig
from ablate.store import files


class Answers:
    """The model's answers so far. With a `file`, a later attempt goes on from them."""

    def __init__(self, file: Path | None, on_progress: Callable[[float], None]) -> None:
        self._file, self._on_progress = file, on_progress
        lines = list(files.whole_lines(file)) if file else []
        self._known = dict(map(json.loads, lines))
        if file:
            with files.replacing(file) as scratch:  # without a last line that was cut short
                scratch.write_bytes(b"".join(lines))
        self._done = self._total = 0

    def to(self, kind: str, requests: list[Any], ask: Callable[..., list[Any]]) -> list[Any]:
        """Return an answer to each request, and `ask` only for those that have none yet."""
        keys = [_key(kind, request.args) for request in requests]
        stored = [self._known.get(key) for key in keys]
        missing = [request for request, answer in zip(requests, stored, strict=True) if answer is None]
        self._done, self._total = len(requests) - len(missing), len(requests)
        new = iter(ask(missing, disable_tqdm=True) if missing else [])
        return [next(new) if a is None else tuple(a) if isinstance(a, list) else a for a in stored]

    def add_partial(self, kind: str, arguments: Any, answer: Any) -> None:
        """Take one answer. The harness calls this method of a model's cache hook."""
        if self._file:
            with self._file.open("a") as kept:
                kept.write(json.dumps([_key(kind, arguments), answer]) + "\n")
        self._done += 1
        self._on_progress(self._done / self._total)


def _key(kind: str, arguments: Any) -> str:
    return hashlib.sha256(json.dumps([kind, arguments], default=str).encode()).hexdigest()[:32]


class HarnessModel(HFLM):  # type: ignore[misc]
    """Takes a model that is loaded already, so that it has the precision and the adapter of its study."""

    def __init__(
        self,
        model: Any,
        codec: Codec,
        config: ModelConfig,
        settings: EvalConfig.Harness,
        answers: Answers,
    ) -> None:
        codec.fit_padding(model)
        template = {} if codec.tokenizer.chat_template else {"chat_template": PLAIN_TEMPLATE}
        super().__init__(
            model,
            backend="causal",
            tokenizer=codec.tokenizer,
            batch_size=settings.batch_size,
            think_end_token=settings.think_end_token,
            chat_template_args=template | template_settings(config),
        )
        self._answers, self._codec = answers, codec
        self.set_cache_hook(answers)

    def apply_chat_template(self, messages: list[Any], add_generation_prompt: bool = True) -> str:
        """As in the harness, but a template that shows today's date gets `model.date`."""
        template = self.tokenizer.get_chat_template(self.chat_template_args.get("chat_template"))
        if "strftime_now" not in template:
            return str(super().apply_chat_template(messages, add_generation_prompt))
        if add_generation_prompt:
            return self._codec.chat_text(messages)
        return self._codec.chat_text(messages[:-1]) + str(messages[-1]["content"])  # the answer's beginning

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self._answers.to("loglikelihood", requests, super().loglikelihood)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self._answers.to("loglikelihood_rolling", requests, super().loglikelihood_rolling)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self._answers.to("generate_until", requests, super().generate_until)
