"""Attention over a tree of tokens, in blocks, so that its cost follows a row's length and not the tree's.

The nodes lie depth first. So all that a block of adjacent nodes can see is the block itself, and the
ancestors of its first node.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "ablate_tree"  # as an `attn_implementation`


def visible(queries: Tensor, keys: Tensor, last_descendant: Tensor) -> Tensor:
    """Return which of the nodes `keys` each of `queries` sees: itself and its ancestors."""
    return (keys <= queries[:, None]) & (queries[:, None] <= last_descendant[keys])


@dataclass
class Blocks:
    """The attention of one pass. All its layers use the same masks."""

    last_descendant: Tensor  # of each node, on the CPU
    labelled: Tensor  # marks the nodes that have a loss, on the CPU
    size: int  # the most nodes of a block
    device: torch.device
    _made: dict[tuple[int, torch.dtype], tuple[Tensor, list[Tensor]]] = field(default_factory=dict)

    @cached_property
    def labelled_nodes(self) -> Tensor:
        """The nodes that have a loss. Without any it is the first, so that each weight gets a gradient."""
        nodes = self.labelled.nonzero()[:, 0]
        return nodes if len(nodes) else nodes.new_zeros(1)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float = 0.0
    ) -> Tensor:
        """Return the output for the queries of all nodes, or of the `labelled_nodes`.

        All tensors are [node, head, feature].
        """
        kind = len(query), value.dtype
        if kind not in self._made:
            queries = self.labelled_nodes if len(query) < len(key) else torch.arange(len(key), device="cpu")
            self._made[kind] = self._cut(queries, value.dtype)
        seen, masks = self._made[kind]
        query_counts, key_counts = zip(*(mask.shape for mask in masks), strict=True)
        # Unlike indexing, `index_select` adds up its gradient in a fixed order.
        keys, values = (t.to(value.dtype).index_select(0, seen).split(key_counts) for t in (key, value))
        blocks = zip(query.to(value.dtype).split(query_counts), keys, values, masks, strict=True)
        return torch.cat([_attend(*block, scale, dropout) for block in blocks])

    def _cut(self, queries: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Return the nodes that the blocks see, one block after the other, and each block's mask."""
        seen, masks, ends = [], [], self.last_descendant.to(self.device)
        for block in queries.tensor_split(-(-len(queries) // self.size)):
            nodes = torch.arange(int(block[-1]) + 1, device="cpu")
            next_query = block[torch.searchsorted(block, nodes)]
            keys = nodes[next_query <= self.last_descendant[nodes]].to(self.device)
            # In numbers and with aligned rows, or each layer would make and keep a copy of its own.
            mask = torch.zeros(len(block), len(keys) + -len(keys) % 16, dtype=dtype, device=self.device)
            hidden = ~visible(block.to(self.device), keys, ends)
            masks.append(mask[:, : len(keys)].masked_fill_(hidden, -torch.inf))
            seen.append(keys)
        return torch.cat(seen), masks


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, dropout: float
) -> Tensor:
    copies = query.shape[1] // key.shape[1]
    if copies > 1 and not query.is_cpu:  # there, no fused kernel takes both a mask and shared keys
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    shares_keys = key.shape[1] < query.shape[1]
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    found = scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scale, enable_gqa=shares_keys
    )
    return found[0].transpose(0, 1)


def _as_in_transformers(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    tree_blocks: Blocks,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return tree_blocks.attend(query, key, value, scaling, dropout)[None], None


AttentionInterface.register(NAME, _as_in_transformers)
