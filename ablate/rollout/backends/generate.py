"""Generation by transformers' `generate`, which every causal model supports."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria

from ablate.rollout.backends.base import NonFiniteOutput, TurnRequest, unwrapped, without_dropout
from ablate.rollout.backends.prefill import prefill_columns
from ablate.rollout.backends.sampling import Choose, Streams, checked, chooser, streams_of
from ablate.rollout.codec import Codec
from ablate.rollout.fast_paths import any_shape


class InProcessBackend:
    def __init__(self, model: Any, codec: Codec, sampling: dict[str, Any], batch_size: int) -> None:
        """`sampling` holds fields of `GenerationConfig`. A temperature of 0 is greedy."""
        self._model = model
        self._codec = codec
        self._batch_size = batch_size
        self._choose = chooser(sampling)
        codec.fit_padding(model)
        self._sampling = {"do_sample": True, **sampling} if sampling["temperature"] else {"do_sample": False}

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        inner = unwrapped(self._model)
        # The loss knows nothing of the model card's sampling settings.
        without_model_card = patch.object(inner, "generation_config", GenerationConfig())
        turns = []
        with torch.no_grad(), without_dropout(self._model), without_model_card, any_shape():
            for batch in self._batches(requests):
                turns += self._generate(batch, end_ids, stop)
        return turns

    def _batches(self, requests: Sequence[TurnRequest]) -> Iterator[list[TurnRequest]]:
        """Yield batches that fit the context. A finished row is padded until the last one ends."""
        batch: list[TurnRequest] = []
        for request in requests:
            grown = [*batch, request]
            span = max(len(r.ids) for r in grown) + max(r.max_tokens for r in grown)
            if batch and (len(grown) > self._batch_size or span > (self._codec.context or span)):
                yield batch
                grown = [request]
            batch = grown
        yield batch

    def _generate(
        self, batch: list[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        pad, width = self._codec.tokenizer.pad_token_id, max(len(request.ids) for request in batch)
        ids = [[pad] * (width - len(request.ids)) + request.ids for request in batch]
        mask = [[0] * (width - len(request.ids)) + [1] * len(request.ids) for request in batch]
        recorder = _TurnRecorder(batch, self._codec, end_ids, stop)
        sampling = self._sampling
        processors: list[LogitsProcessor] = [_RequireNumbers()]
        streams = streams_of(batch, self._model.device)
        if streams:  # `generate` has one stream for all rows
            sampling = {"do_sample": False}
            processors.append(_ChosenOnly(self._choose, streams))
        config = GenerationConfig(
            max_new_tokens=max(request.max_tokens for request in batch),
            pad_token_id=pad,
            eos_token_id=sorted(end_ids),
            use_cache=True,
            disable_compile=True,
            **{"prefill_chunk_size": prefill_columns(self._model, len(batch), width)} | sampling,
        )
        self._model.generate(
            input_ids=torch.tensor(ids, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            generation_config=config,
            stopping_criteria=[recorder],
            logits_processor=processors,
            synced_gpus=False,  # sharded weights are gathered for the whole rollout
        )
        return recorder.turns


class _TurnRecorder(StoppingCriteria):
    """Collects each row's new tokens, and ends it at its own budget, an end token or a stop string."""

    def __init__(
        self, batch: list[TurnRequest], codec: Codec, end_ids: Collection[int], stop: Sequence[str]
    ) -> None:
        self.turns: list[list[int]] = [[] for _ in batch]
        self._done = [False] * len(batch)
        self._batch, self._end_ids, self._reached_stop = batch, end_ids, codec.stop_test(tuple(stop))

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if not self._done[row]:
                turn = self.turns[row]
                turn.append(token)
                spent = len(turn) >= self._batch[row].max_tokens
                self._done[row] = spent or token in self._end_ids or self._reached_stop(turn)
        return torch.tensor(self._done, device=input_ids.device)


class _RequireNumbers(LogitsProcessor):
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.amax(dim=-1).isfinite().all():
            raise NonFiniteOutput("the model's logits are not finite")
        return scores


class _ChosenOnly(LogitsProcessor):
    """Samples each row's token, and rules out all others."""

    def __init__(self, choose: Choose, streams: Streams) -> None:
        self._choose, self._streams = choose, streams

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = input_ids.new_tensor(list(map(checked, self._choose(scores, self._streams).tolist())))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)
