"""Chooses each row's next token from its logits."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ablate.rollout.backends.base import NonFiniteOutput, TurnRequest

# One for each row, or one that all rows draw from.
Streams: TypeAlias = Sequence[torch.Generator] | torch.Generator
Choose = Callable[[Tensor, Streams], Tensor]

NOT_FINITE = -1  # in place of the token of a row whose logits are no numbers
_BLOCK = 256  # tokens


def streams_of(batch: Sequence[TurnRequest], device: torch.device) -> list[torch.Generator]:
    """Return a random stream for each request, or none if the requests bring no seeds."""
    return [torch.Generator(device).manual_seed(r.seed) for r in batch if r.seed is not None]


def chooser(sampling: dict[str, Any]) -> Choose:
    """Return a function that samples a token for each row, and does not wait for the device.

    It is greedy at temperature 0. Pass what it returns through `checked`.
    """
    temperature, filters = sampling["temperature"], _filters(sampling)

    def choose(logits: Tensor, streams: Streams) -> Tensor:
        if temperature:
            logits = logits.float() if temperature == 1 else logits.float() / temperature
            for keep in filters:
                logits = keep(None, logits)
        if not temperature:
            witness, tokens = logits.max(dim=-1)
        elif isinstance(streams, torch.Generator):
            witness, tokens = _sampled(logits.softmax(dim=-1), streams)
        else:
            witness, tokens = (logits + _gumbel_noise(logits, streams)).max(dim=-1)
        return tokens.where(witness.isfinite(), NOT_FINITE)

    return choose


def checked(token: int) -> int:
    """Return a chosen token, or raise `NonFiniteOutput`."""
    if token == NOT_FINITE:
        raise NonFiniteOutput("the model's logits are not finite")
    return token


def _sampled(chances: Tensor, stream: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return each row's sum, and a sample of it. A block is drawn first, since a running sum is slow."""
    rows, size = chances.shape
    if size <= _BLOCK * 4:
        below = chances.cumsum(dim=-1, dtype=torch.float64)
        drawn = torch.empty_like(below[:, -1:]).uniform_(generator=stream) * below[:, -1:]
        return below[:, -1], torch.searchsorted(below, drawn, right=True)[:, 0].clamp_(max=size - 1)
    blocks = (functional.pad(chances, (0, -size % _BLOCK)) if size % _BLOCK else chances).view(
        rows, -1, _BLOCK
    )
    total, block = _sampled(blocks.sum(dim=-1), stream)
    _, place = _sampled(blocks[torch.arange(rows, device=block.device), block], stream)
    return total, block * _BLOCK + place


def _gumbel_noise(logits: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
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
