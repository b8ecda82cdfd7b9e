"""Generation by an OpenAI-compatible server. It is asked to continue a prompt, and applies no template."""

import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from ablate.rollout.backends.base import TurnRequest
from ablate.rollout.codec import Codec
from ablate.spec.config import EvalConfig, ModelServerConfig
from ablate.spec.endpoint import Endpoint, Refused
from ablate.spec.errors import ServiceError, UserError

# Servers differ in what they accept beyond OpenAI's fields. The first that this one accepts is used.
TOKENS, TRANSFORMERS, PLAIN = DIALECTS = ("token ids", "transformers", "plain text")


class _Model(BaseModel):
    id: str
    root: str | None = None  # vLLM: where the weights came from, under whatever name they are served
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[_Model]


class _Choice(BaseModel):
    text: str
    finish_reason: str = Field(pattern="^(stop|length|eos|eos_token|stop_sequence)$")
    stop_reason: str | int | None = None  # vLLM
    matched_stop: str | int | None = None  # SGLang


class _Usage(BaseModel):
    prompt_tokens: int


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class ModelServer:
    def __init__(self, config: ModelServerConfig, names: Sequence[str]) -> None:
        """Raise `UserError` unless the server lists the model under one of `names`: folders or hub names."""
        self._endpoint = Endpoint("the model server", config)
        self._base = f"{self._endpoint.url.removesuffix('/v1')}/v1"
        listed = self._endpoint.ask(f"{self._base}/models", None, _Models.model_validate).data
        found = (model for model in listed if any(_same(model.root or model.id, name) for name in names))
        model = next(found, None)
        if model is None:
            held = ", ".join(model.root or model.id for model in listed[:3]) or "no model"
            raise UserError(
                f"the server at {self._base} holds {held}, and not {names[0]}; "
                "start it with that model, or declare it under launcher.services"
            )
        self._model, self._context = model.id, model.max_model_len

    def complete(self, fields: dict[str, Any], prompt_tokens: int) -> _Choice:
        """Return the server's answer, or raise `UserError` if its context would change that."""
        needed = prompt_tokens + fields["max_tokens"]
        reach = min(needed, self._context or needed)  # it refuses a request for more, though most turns fit
        if reach <= prompt_tokens:
            raise self._too_short(needed)
        body = {"model": self._model, **fields, "max_tokens": reach - prompt_tokens}
        reply = self._endpoint.ask(f"{self._base}/completions", body, _Completion.model_validate)
        if reply.usage and reply.usage.prompt_tokens != prompt_tokens:
            raise ServiceError(
                f"the server at {self._base} read {reply.usage.prompt_tokens} tokens in a prompt of "
                f"{prompt_tokens}; start it with the model's own tokenizer, and without truncation"
            )
        if reach < needed and reply.choices[0].finish_reason == "length":
            raise self._too_short(needed)
        return reply.choices[0]

    def _too_short(self, needed: int) -> UserError:
        return UserError(
            f"an episode needs up to {needed} tokens, and the server at {self._base} holds {self._context}; "
            "start it with a larger --max-model-len, or lower task.max_completion_length"
        )


class ServedBackend:
    def __init__(self, server: ModelServer, codec: Codec, settings: EvalConfig) -> None:
        self._server, self._codec, self._settings = server, codec, settings
        self._keeps_stop = False  # whether the server has been seen to leave a stop string in its text

    @cached_property
    def dialect(self) -> str:
        """The first of `DIALECTS` that the server accepts."""
        probe = TurnRequest(self._codec.prompt_ids("Hello"), max_tokens=1)
        for dialect in DIALECTS[:-1]:
            try:
                self._server.complete(*self._fields(dialect, probe, self._codec.end_ids("")))
            except Refused:
                continue
            return dialect
        if self._settings.top_k:
            raise UserError("this server does not accept top_k; set eval.top_k=0")
        return PLAIN

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        if self.dialect == PLAIN and self._codec.stop_ids(stop) - self._codec.end_ids(""):
            raise UserError(
                "a stop string of the task is a special token, and this server cannot be told to stop at "
                "one; evaluate without eval.server.url, or with vLLM or SGLang"
            )
        # Only the requests go to other threads: a tokenizer must not be shared between them.
        asked = [self._fields(self.dialect, request, end_ids) for request in requests]
        pool = ThreadPoolExecutor(self._settings.server.concurrency)
        try:
            turns = list(pool.map(partial(self._turn, stop=stop), *zip(*asked, strict=True)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [self._ids(text, ending, end_ids) for text, ending in turns]

    def _turn(self, fields: dict[str, Any], length: int, stop: Sequence[str]) -> tuple[str, int | bool]:
        """Return the text with its stop string, and the end token that followed, or else whether one did."""
        choice = self._server.complete(fields | ({"stop": list(stop)} if stop else {}), length)
        if any(text in choice.text for text in stop):
            self._keeps_stop = True
            return choice.text, False
        reason = choice.stop_reason or choice.matched_stop
        if isinstance(reason, str) and reason in stop:
            return choice.text + reason, False
        tells = self._keeps_stop or {"stop_reason", "matched_stop"} & choice.model_fields_set
        if stop and not tells and choice.finish_reason != "length":
            # It may have met a stop string or the end token. Without stop strings, the text shows which.
            choice = self._server.complete(fields, length)
            ends = [choice.text.index(text) + len(text) for text in stop if text in choice.text]
            if ends:
                return choice.text[: min(ends)], False
        return choice.text, reason if isinstance(reason, int) else choice.finish_reason != "length"

    def _ids(self, text: str, ending: int | bool, end_ids: Collection[int]) -> list[int]:
        ids = self._codec.encode(text)
        if ending is False and ids:
            return ids
        named = not isinstance(ending, bool) and ending in end_ids
        return [*ids, ending if named else self._codec.tokenizer.eos_token_id]

    def _fields(
        self, dialect: str, request: TurnRequest, end_ids: Collection[int]
    ) -> tuple[dict[str, Any], int]:
        """Return a request and its prompt's length. A setting left out would be the model card's."""
        settings = self._settings
        fields: dict[str, Any] = {"max_tokens": request.max_tokens, "seed": (request.seed or 0) % 2**31}
        fields |= {"temperature": settings.temperature, "top_p": settings.top_p}
        if dialect == TOKENS:
            fields |= {"top_k": settings.top_k or -1, "min_p": 0, "repetition_penalty": 1}
            return fields | {"prompt": request.ids, "stop_token_ids": sorted(end_ids)}, len(request.ids)
        if dialect == TRANSFORMERS:
            own = {"do_sample": settings.temperature > 0, "top_k": settings.top_k, "repetition_penalty": 1.0}
            fields["generation_config"] = json.dumps(own | {"eos_token_id": sorted(end_ids)})
        text = self._codec.prompt_text(request.ids)
        return fields | {"prompt": text}, len(self._codec.prompt_ids(text))


def _same(served: str, name: str) -> bool:
    served = served.removesuffix("@main")
    return served == name or (Path(name).is_absolute() and Path(served).resolve() == Path(name).resolve())
