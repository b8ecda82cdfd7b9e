"""The `Decoder` as a backend, for the models, settings and lengths that it can serve."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ablate.rollout.backend import Backend, TurnRequest
from ablate.rollout.choosing import chooser
from ablate.rollout.codec import Codec
from ablate.rollout.fast.cache import RowCache
from ablate.rollout.fast.decoder import Decoder
from ablate.rollout.fast.forward import LEAN_MODEL_TYPES, Forward, LeanForward, OwnForward
from ablate.rollout.fast.support import probe_rows, reach, serves
from ablate.rollout.in_process import InProcessBackend
from ablate.rollout.modes import without_dropout

_OWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
# cuDNN's attention makes a plan for each new shape, and here nearly every token brings one.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sampling_backend(
    model: Any, codec: Codec, sampling: dict[str, Any], batch_size: int, fast: Collection[str]
) -> Backend:
    """`sampling` holds fields of `GenerationConfig`. Those that the decoder lacks are left to `generate`."""
    plain = InProcessBackend(model, codec, sampling, batch_size)
    asked = {
        name: value for name, value in sampling.items() if name not in _OWN_SETTINGS and value is not None
    }
    if "prefix_cache" not in fast or asked not in ({}, {"repetition_penalty": 1}):
        return plain
    forwards: dict[str, type[LeanForward | OwnForward]] = {"prefix_cache": OwnForward}
    if "lean_forward" in fast and model.config.model_type in LEAN_MODEL_TYPES:
        forwards = {"lean_forward": LeanForward} | forwards
    for switch, kind in forwards.items():
        if serves(model, switch, partial(_probe, model, kind), partial(_expected, model)):
            decoder = Decoder(kind(model), codec, chooser(sampling), model.device)
            return _CachingBackend(model, decoder, plain, batch_size)
    return plain


class _CachingBackend:
    def __init__(self, model: Any, decoder: Decoder, plain: Backend, batch_size: int) -> None:
        self._model, self._decoder, self._plain, self._batch_size = model, decoder, plain, batch_size
        self._reach, self._device_type = reach(model), model.device.type

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        if any(len(request.ids) + request.max_tokens > self._reach for request in requests):
            return self._plain.generate(requests, end_ids, stop)
        by_length = sorted(range(len(requests)), key=lambda number: len(requests[number].ids))
        turns: dict[int, list[int]] = {}
        # Autocast keeps its cast weights only outside inference mode.
        no_graph = torch.no_grad if torch.is_autocast_enabled(self._device_type) else torch.inference_mode
        with no_graph(), without_dropout(self._model), sdpa_kernel(_ANY_SHAPE):
            for first in range(0, len(requests), self._batch_size):
                numbers = by_length[first : first + self._batch_size]
                batch = [requests[number] for number in numbers]
                turns |= zip(numbers, self._decoder.generate(batch, end_ids, stop), strict=True)
        return [turns[number] for number in range(len(requests))]


def _expected(model: Any) -> torch.Tensor:
    ids = probe_rows(model)
    return model(input_ids=ids, use_cache=False).logits[[0, 1], [-1, -3]].float().log_softmax(-1)


def _probe(model: Any, kind: type[LeanForward | OwnForward]) -> torch.Tensor:
    """Rows of different lengths, the second with leftovers behind its end."""
    forward: Forward = kind(model)
    ids, cache = probe_rows(model), RowCache(model.device)
    width = ids.shape[1]
    cache.select([0, 0], width)
    before = torch.arange(width - 1, device=model.device).expand(2, -1)
    forward(ids[:, :-1], before, cache.aim(0, before, width - 1), cache, False)
    last = ids.new_tensor([[width - 1], [width - 3]])
    return forward(ids.gather(1, last), last, cache.aim(0, last, width), cache, True).float().log_softmax(-1)
