"""Chooses each row's next token from its logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ablate.rollout.backends.base import NonFiniteOutput, TurnRequest

Streams = Sequence[torch.Generator]  # one for each row; or none, and then all rows draw from torch's own
Choose = Callable[[Tensor, Streams], list[int]]


def streams_of(batch: Sequence[TurnRequest], device: torch.device) -> list[torch.Generator]:
    """Return a random stream for each request, or none if the requests bring no seeds."""
    return [torch.Generator(device).manual_seed(r.seed) for r in batch if r.seed is not None]


def chooser(sampling: dict[str, Any]) -> Choose:
    """Return a function that samples a token for each row. It is greedy at temperature 0."""
    temperature, filters = sampling["temperature"], _filters(sampling)

    def choose(logits: Tensor, streams: Streams = ()) -> list[int]:
        if temperature:
            logits = logits.float() if temperature == 1 else logits.float() / temperature
            for keep in filters:
                logits = keep(None, logits)
        if not temperature:
            witness, tokens = logits.max(dim=-1)
        elif streams:
            witness, tokens = (logits + _gumbel_noise(logits, streams)).max(dim=-1)
        else:
            below = logits.softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)
            witness = below[:, -1:]
            tokens = torch.searchsorted(below, torch.rand_like(witness) * witness, right=True)[:, 0]
        if not witness.sum(dtype=torch.float64).isfinite():
            raise NonFiniteOutput("the model's logits are not finite")
        chosen: list[int] = tokens.tolist()
        return chosen

    return choose


def _gumbel_noise(logits: Tensor, streams: Streams) -> Tensor:
    """Return noise that makes the largest logit a sample.

    Logits are rounded differently in each shape of batch. That changes this sample only in a near tie,
    whereas it would often move a cumulative sum past one of the many rare tokens.
    """
    noise = torch.empty_like(logits)
    for row, stream in zip(noise, streams, strict=True):
        row.uniform_(generator=stream)
    return noise.clamp_(min=1e-30).log_().neg_().log_().neg_()


def _filters(sampling: dict[str, Any]) -> list[Any]:
    """Return the filters that are set, in the order in which `generate` applies them."""
    kinds = (("top_k", TopKLogitsWarper, 0), ("top_p", TopPLogitsWarper, 1), ("min_p", MinPLogitsWarper, 0))
    return [kind(sampling[name]) for name, kind, idle in kinds if sampling.get(name) not in (None, idle)]
