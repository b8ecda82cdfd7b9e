"""The output layer of the loss on a CPU: log-probabilities, entropies and their gradient in one pass.

The gradient of a token's log-probability is the row of its label less the mean row under the policy. That
mean is added up from tiles of logits that fit the processor's cache, so no logit is kept, and with a frozen
layer none is computed twice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

TILE = (1024, 1024)  # tokens and words
_NEGLIGIBLE = -60.0  # the least exponent: far below rounding, and above the numbers that slow a CPU down


def head_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability under the logits times `scale`, and the entropy there.

    The entropy has no gradient.
    """
    return _Head.apply(hidden * scale, weight, None if bias is None else bias * scale, labels)  # type: ignore[no-any-return]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        chunks = zip(hidden.split(TILE[0]), labels.split(TILE[0]), strict=True)
        parts = [_other_words(rows, weight, bias, own, hidden.requires_grad) for rows, own in chunks]
        log_total, mean_logit, mean_row = map(torch.cat, zip(*parts, strict=True))
        own_row = weight[labels]
        logit = (hidden * own_row).sum(1) + (0 if bias is None else bias[labels])
        # With the label kept apart from the other words, a chance near 1 loses no digits.
        log_probs, others = logsigmoid(logit - log_total), torch.sigmoid(log_total - logit)
        entropies = -log_probs + others * (logit - mean_logit)
        slope = others[:, None] * (own_row - mean_row) if hidden.requires_grad else None
        context.save_for_backward(slope, hidden, weight, bias, labels, logit - log_probs, others)
        context.mark_non_differentiable(entropies)
        return log_probs, entropies

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        slope, hidden, weight, bias, labels, log_total, others = context.saved_tensors
        for_hidden, for_weight, for_bias, _ = context.needs_input_grad
        of_hidden = gradient[:, None] * slope if for_hidden else None
        if not (for_weight or for_bias):
            return of_hidden, None, None, None
        of_weight, of_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        for first in range(0, len(hidden), TILE[0]):
            rows = slice(first, first + TILE[0])
            weighted = gradient[rows, None] * hidden[rows]
            for words, tile, places in _tiles(hidden[rows], weight, bias, labels[rows]):
                tile.sub_(log_total[rows, None]).clamp_(min=_NEGLIGIBLE).exp_()
                tile[places] = -others[rows][places[0]]
                of_weight[words].addmm_(tile.T, weighted, alpha=-1)
                if for_bias:
                    of_bias[words].addmv_(tile.T, gradient[rows], alpha=-1)
        return of_hidden, of_weight if for_weight else None, of_bias if for_bias else None, None


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> Iterator[tuple[slice, Tensor, tuple[Tensor, Tensor]]]:
    """Yield some words, their logits, and the places of the labels among those."""
    for first in range(0, len(weight), TILE[1]):
        words = slice(first, first + TILE[1])
        tile = hidden @ weight[words].T
        (rows,) = torch.where((first <= labels) & (labels < words.stop))
        yield words, tile if bias is None else tile.add_(bias[words]), (rows, labels[rows] - first)


def _other_words(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, with_rows: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logsumexp of all words but the label, and under their softmax the mean logit and row."""
    lowest = torch.finfo(hidden.dtype).min
    peak = hidden.new_full((len(hidden), 1), lowest)
    total, logits, rows = torch.zeros_like(peak), torch.zeros_like(peak), torch.zeros_like(hidden)
    for words, tile, places in _tiles(hidden, weight, bias, labels):
        tile[places] = lowest
        before, peak = peak, torch.maximum(peak, tile.amax(1, keepdim=True))
        shrink, chances = (before - peak).exp_(), tile.sub_(peak).clamp_(min=_NEGLIGIBLE).exp()
        added = chances.sum(1, keepdim=True)
        total = total * shrink + added
        logits = logits * shrink + tile.mul_(chances).sum(1, keepdim=True) + peak * added
        if with_rows:
            rows.mul_(shrink).addmm_(chances, weight[words])
    return (peak + total.log())[:, 0], (logits / total)[:, 0], rows / total
