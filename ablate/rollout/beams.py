"""Batched beam search over the completions that a task allows."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ablate.rollout.backend import Beam, NonFiniteOutput
from ablate.rollout.branching import Branches
from ablate.rollout.codec import Codec
from ablate.rollout.modes import without_dropout
from ablate.rollout.prefix_tree import UNFINISHED, PrefixTree
from ablate.spec.errors import UserError
from ablate.tasks.episode import Choices

# What a token that the model rules out scores: it comes last, and still before a place with no token.
_UNLIKELY = -1e9


class BeamBackend:
    def __init__(
        self,
        model: Any,
        codec: Codec,
        choices: Choices,
        batch_size: int,
        width: int | None = None,
        sampled: bool = False,
        temperature: float = 1.0,
    ) -> None:
        """`batch_size` counts episodes. Without a `width`, there is a beam for each episode of a group."""
        self._model, self._codec, self._choices = model, codec, choices
        self._batch_size, self._width = batch_size, width or 0
        self._sampled, self._temperature = sampled, temperature

    def rank(self, prompts: Sequence[list[int]], samples: int, end_id: int) -> list[list[Beam]]:
        sequences, tree = _spelled(self._codec, self._choices, end_id)
        context, longest = self._codec.context, max(map(len, prompts))
        if context and longest + tree.depth > context:
            raise UserError(
                f"a prompt of {longest} tokens and an answer of {tree.depth} overrun the model's context of "
                f"{context}; shorten the prompt, or choose a model with a longer context"
            )
        tree, size = tree.to(self._model.device), max(1, self._batch_size // samples)
        ranked = []
        with torch.no_grad(), without_dropout(self._model):
            for first in range(0, len(prompts), size):
                branches = Branches(self._model, prompts[first : first + size], end_id)
                ranked += self._search(branches, tree, max(samples, self._width))
        texts = self._choices.texts
        return [[Beam(texts[number], sequences[number], score) for number, score in row] for row in ranked]

    def _search(self, branches: Branches, tree: PrefixTree, width: int) -> list[list[tuple[int, float]]]:
        """For each prompt, the numbers of its best sequences with their log-probabilities."""
        scores = torch.zeros(len(branches.logits), 1, device=tree.token.device)  # -inf where no beam is
        nodes = scores.long()
        for depth in range(1, tree.depth + 1):
            children, real = tree.children(nodes)
            steps = self._log_probabilities(branches.logits, tree.token[children])
            steps.masked_fill_((tree.sequence[nodes] != UNFINISHED)[..., None], 0.0)
            totals = (scores[..., None] + steps).masked_fill_(~real, -math.inf).flatten(1)
            kept = self._best(totals, min(width, int(totals.isfinite().sum(1).max())))
            scores, nodes = totals.gather(1, kept), children.flatten(1).gather(1, kept)
            if depth < tree.depth:
                branches.extend(kept // children.shape[2], tree.token[nodes])
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        rows = zip(tree.sequence[nodes.gather(1, order)].tolist(), scores.tolist(), strict=True)
        return [[beam for beam in zip(*row, strict=True) if beam[1] > -math.inf] for row in rows]

    def _log_probabilities(self, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Over the whole vocabulary: what the tree rules out is not shared among the rest."""
        logits = logits.float() if self._temperature == 1 else logits.float() / self._temperature
        found = logits.log_softmax(dim=2).gather(2, tokens)
        if found.isnan().any():
            raise NonFiniteOutput("the model's logits are not finite")
        return found.clamp_(min=_UNLIKELY)

    def _best(self, totals: torch.Tensor, count: int) -> torch.Tensor:
        if self._sampled:  # Gumbel noise makes the top k a sample without replacement
            totals = totals - torch.empty_like(totals).exponential_().clamp_(min=1e-30).log()
        return totals.topk(count, dim=1).indices


@lru_cache(maxsize=2)
def _spelled(codec: Codec, choices: Choices, end_id: int) -> tuple[list[list[int]], PrefixTree]:
    """Made once for all of a run's steps."""
    encoded = codec.tokenizer(list(choices.texts), add_special_tokens=False)["input_ids"]
    first_with: dict[tuple[int, ...], int] = {}
    for number, ids in enumerate(encoded):
        text = choices.texts[number]
        if end_id in ids:
            raise UserError(f"the choice {text!r} holds the model's end token; take that out")
        if (first := first_with.setdefault(tuple(ids), number)) != number:
            raise UserError(
                f"the model's tokenizer spells the choices {choices.texts[first]!r} and {text!r} alike; "
                "drop one, or give them tokens of their own"
            )
    sequences = [[*ids, end_id] for ids in encoded]
    return sequences, PrefixTree.of(sequences)
