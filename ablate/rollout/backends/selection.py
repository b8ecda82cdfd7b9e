"""Chooses the backend for a model in this process: the fastest one that gives its log-probabilities."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.backends.beam import BeamBackend
from ablate.rollout.backends.generate import InProcessBackend
from ablate.rollout.backends.kv_decoder import CachingBackend, Decoder
from ablate.rollout.backends.kv_forward import LEAN_MODEL_TYPES, Forward, LeanForward, OwnForward, RowCache
from ablate.rollout.backends.projections import can_pack, packed
from ablate.rollout.backends.sampling import chooser
from ablate.rollout.codec import Codec
from ablate.rollout.fast_paths import agrees, probe_rows
from ablate.tasks.base import Task

_OWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p")  # the decoder leaves all others to `generate`


def local_backend(
    task: Task,
    split: str,
    model: Any,
    codec: Codec,
    sampling: dict[str, Any],
    batch_size: int,
    fast: Collection[str],
) -> Backend | Ranker:
    """Return a beam search if the task has choices, and else a backend that samples.

    Args:
        split: `train` for groups as training plays them, or `test` for an evaluation.
        sampling: Fields of `GenerationConfig`. A temperature of 0 is greedy.
        fast: The switches of `train.fast` that are on.
    """
    if task.choices is None:
        return sampling_backend(model, codec, sampling, batch_size, fast)
    if split == "test":
        return BeamBackend(model, codec, task.choices, batch_size, width=task.choices.eval_beams)
    sampled, temperature = task.choices.sampled, sampling["temperature"] or 1.0
    return BeamBackend(model, codec, task.choices, batch_size, sampled=sampled, temperature=temperature)


def sampling_backend(
    model: Any, codec: Codec, sampling: dict[str, Any], batch_size: int, fast: Collection[str]
) -> Backend:
    """Return the fastest backend that gives this model's log-probabilities and honours `sampling`."""
    plain = InProcessBackend(model, codec, sampling, batch_size)
    others = {key: value for key, value in sampling.items() if key not in _OWN_SETTINGS and value is not None}
    if "prefix_cache" not in fast or others not in ({}, {"repetition_penalty": 1}):
        return plain
    forwards: dict[str, Callable[[Any], Forward]] = {"prefix_cache": OwnForward}
    if "lean_forward" in fast and model.config.model_type in LEAN_MODEL_TYPES:
        forwards = {"lean_forward": LeanForward} | forwards
        if "packed_weights" in fast and can_pack(model):
            forwards = {"packed_weights": partial(LeanForward, join=packed)} | forwards
    for switch, kind in forwards.items():
        if agrees(model, switch, partial(_probe, model, kind), partial(_expected, model)):
            decoder = Decoder(kind(model), codec, chooser(sampling), model.device, batch_size)
            return CachingBackend(model, decoder, plain)
    return plain


def _expected(model: Any) -> torch.Tensor:
    ids = probe_rows(model)
    return model(input_ids=ids, use_cache=False).logits[[0, 1], [-1, -3]].float().log_softmax(-1)


def _probe(model: Any, kind: Callable[[Any], Forward]) -> torch.Tensor:
    """Return log-probabilities for two rows of different lengths, one with leftovers behind its end."""
    forward = kind(model)
    ids, cache = probe_rows(model), RowCache(model.device)
    width = ids.shape[1]
    cache.select([0, 0], width)
    before = torch.arange(width - 1, device=model.device).expand(2, -1)
    forward(ids[:, :-1], before, cache.aim(0, before, width - 1), cache, False)
    last = ids.new_tensor([[width - 1], [width - 3]])
    return forward(ids.gather(1, last), last, cache.aim(0, last, width), cache, True).float().log_softmax(-1)
