"""Batched beam search over the completions that a task allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ablate.rollout.backends.base import Beam, NonFiniteOutput, without_dropout
from ablate.rollout.backends.kv_forward import cache_argument, forward_arguments
from ablate.rollout.backends.prefill import prefill_columns
from ablate.rollout.codec import Codec
from ablate.rollout.fast_paths import any_shape
from ablate.spec.errors import UserError
from ablate.tasks.episode import Choices

UNFINISHED = -1
# Architectures that follow any attention mask and position ids. Others place tokens by their index.
_FOLLOW_MASKS = ("llama", "mistral", "qwen2", "qwen3")
# What a token that the model rules out scores: it comes last, and still before a place with no token.
_UNLIKELY = -1e9


@dataclass(frozen=True)
class PrefixTree:
    """The choices' tokens as a tree.

    Node 0 is the root, and a node's children are adjacent. A leaf is its own only child.
    """

    token: Tensor  # the one that leads to each node
    first_child: Tensor
    child_count: Tensor
    sequence: Tensor  # the number of the sequence that a leaf completes
    depth: int

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "PrefixTree":
        """Build the tree. No sequence may begin with another, which holds once each has its end token."""
        nodes = [(0, 0, sorted(range(len(sequences)), key=lambda number: tuple(sequences[number])))]
        table = []
        for node, (token, depth, members) in enumerate(nodes):  # it grows, breadth first
            if len(sequences[members[0]]) == depth:
                assert len(members) == 1, "a sequence begins with another"
                table.append((token, node, 1, members[0]))
                continue
            first = len(nodes)
            for following, group in groupby(members, key=lambda number: sequences[number][depth]):
                nodes.append((following, depth + 1, list(group)))
            table.append((token, first, len(nodes) - first, UNFINISHED))
        columns = torch.tensor(table, device="cpu").T.contiguous()
        return cls(columns[0], columns[1], columns[2], columns[3], max(map(len, sequences)))

    def to(self, device: torch.device) -> "PrefixTree":
        token, first, count = (t.to(device) for t in (self.token, self.first_child, self.child_count))
        return PrefixTree(token, first, count, self.sequence.to(device), self.depth)

    def children(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each node's children along a new last axis, and which of those places hold one."""
        counts = self.child_count[nodes]
        offsets = torch.arange(int(counts.max()), device=nodes.device)
        real = offsets < counts[..., None]
        return self.first_child[nodes][..., None] + offsets * real, real


class Branches:
    """A batch of prompts, each with as many branches as `extend` last gave it."""

    _cache: Any = None

    def __init__(self, model: Any, prompts: Sequence[list[int]], pad: int) -> None:
        self._model, longest = model, max(map(len, prompts))
        ids = torch.tensor([[pad] * (longest - len(p)) + p for p in prompts], device=model.device)
        self._position = torch.tensor([[len(p)] for p in prompts], device=model.device)
        mask = (torch.arange(longest, device=model.device) >= longest - self._position).long()
        self._accepted, self._cache_name = forward_arguments(model), cache_argument(model)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        columns = prefill_columns(model, len(prompts), longest) or longest
        for first in range(0, longest, columns):
            new = slice(first, first + columns)
            self.logits = self._forward(ids[:, new], mask[:, : new.stop], positions[:, new], last_only=True)
        self._seen = mask.bool()[:, None]  # the cached tokens of each prompt's each branch
        self.in_one_row = (
            model.config.model_type in _FOLLOW_MASKS
            and model.config._attn_implementation in ("sdpa", "eager")
            and all(type(layer) is DynamicLayer for layer in self._cache.layers)
        )

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the branches by these: for each prompt, the numbers of old ones and a token for each."""
        seen = self._seen.gather(1, parents[..., None].expand(-1, -1, self._seen.shape[2]))
        grow = self._in_one_row if self.in_one_row else self._in_own_rows
        self.logits, self._seen = grow(seen, parents, tokens, self._position.expand_as(tokens))
        self._position = self._position + 1

    def _in_one_row(
        self, seen: Tensor, _: Tensor, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Put the new tokens side by side, each seeing its own ancestors. The cache is never copied."""
        own = torch.eye(tokens.shape[1], dtype=torch.bool, device=seen.device)
        seen = torch.cat([seen, own.expand(len(tokens), -1, -1)], dim=2)
        dtype = self._cache.layers[0].values.dtype
        mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
        return self._forward(tokens, mask[:, None], positions), seen

    def _in_own_rows(
        self, seen: Tensor, parents: Tensor, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give each branch a copy of its parent's cache, which also suits recurrent and sliding layers."""
        first_rows = torch.arange(len(parents), device=seen.device)[:, None] * self._seen.shape[1]
        self._cache.reorder_cache((first_rows + parents).flatten())
        seen = torch.nn.functional.pad(seen, (0, 1), value=True)
        ids, mask = tokens.reshape(-1, 1), seen.flatten(0, 1).long()
        return self._forward(ids, mask, positions.reshape(-1, 1)).view(*tokens.shape, -1), seen

    def _forward(self, ids: Tensor, mask: Tensor, positions: Tensor, last_only: bool = False) -> Tensor:
        optional = {"position_ids": positions, "logits_to_keep": int(last_only)}
        options = {name: value for name, value in optional.items() if name in self._accepted}
        options[self._cache_name] = self._cache
        output = self._model(input_ids=ids, attention_mask=mask, use_cache=True, **options)
        self._cache = output.cache if "cache" in output else output.past_key_values
        return output.logits[:, -1:] if last_only else output.logits


class BeamBackend:
    """Ranks a task's choices for each prompt. With `sampled`, it draws them without replacement."""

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
                f"a prompt of {longest} tokens and an answer of {tree.depth} do not fit in the model's "
                f"context of {context}; shorten the prompt, or choose a model with a longer context"
            )
        tree, size = tree.to(self._model.device), max(1, self._batch_size // samples)
        ranked = []
        with torch.no_grad(), without_dropout(self._model), any_shape():
            for first in range(0, len(prompts), size):
                branches = Branches(self._model, prompts[first : first + size], end_id)
                ranked += self._search(branches, tree, max(samples, self._width))
        texts = self._choices.texts
        return [[Beam(texts[number], sequences[number], score) for number, score in row] for row in ranked]

    def _search(self, branches: Branches, tree: PrefixTree, width: int) -> list[list[tuple[int, float]]]:
        """Return for each prompt the numbers of its best sequences with their log-probabilities."""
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

    def _log_probabilities(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probabilities of `tokens` among the whole vocabulary, not only among the tree's."""
        logits = logits.float() if self._temperature == 1 else logits.float() / self._temperature
        found = logits.log_softmax(dim=2).gather(2, tokens)
        if found.isnan().any():
            raise NonFiniteOutput("the model's logits are not finite")
        return found.clamp_(min=_UNLIKELY)

    def _best(self, totals: Tensor, count: int) -> Tensor:
        if self._sampled:  # Gumbel noise makes the top k a sample without replacement
            totals = totals - torch.empty_like(totals).exponential_().clamp_(min=1e-30).log()
        return totals.topk(count, dim=1).indices


@lru_cache(maxsize=2)
def _spelled(codec: Codec, choices: Choices, end_id: int) -> tuple[list[list[int]], PrefixTree]:
    """Return the tokens of each choice, and their tree. They are made once for all of a run's steps."""
    encoded = codec.tokenizer(list(choices.texts), add_special_tokens=False)["input_ids"]
    first_with: dict[tuple[int, ...], int] = {}
    for number, ids in enumerate(encoded):
        text = choices.texts[number]
        if end_id in ids:
            raise UserError(f"the choice {text!r} holds the model's end token; take that out")
        first = first_with.setdefault(tuple(ids), number)
        if first != number:
            raise UserError(
                f"the model's tokenizer spells the choices {choices.texts[first]!r} and {text!r} alike; "
                "drop one, or give them tokens of their own"
            )
    sequences = [[*ids, end_id] for ids in encoded]
    return sequences, PrefixTree.of(sequences)
