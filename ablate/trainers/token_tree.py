"""The loss's forward pass over a tree: nothing is padded, and tokens that rows share are computed once.

A node is a token together with the next, so each node has one label, as TRL's fused head expects.
The tree is laid out depth first in one row. A node attends to its ancestors alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ablate.rollout.backends.kv_decoder import shared_length
from ablate.rollout.fast_paths import any_mask, reach
from ablate.trainers import tree_attention
from ablate.trainers.lean_layers import lean_layers
from ablate.trainers.tree_attention import Blocks, visible

IGNORED = -100  # the label of a position without a loss
# A layer's products cost a token as much as attending to this many keys for each unit of its width.
KEYS_PER_WIDTH = 6
WORTHWHILE = 0.9  # of the plain cost; a given mask rules out the fastest attention kernels
# With the copy that attention makes of it, a mask of this many entries takes 0.8 GB in 16 bits.
LARGEST_MASK = 16384**2
# The nodes of a block of attention. A GPU needs large ones to be busy.
BLOCK_ON_A_CPU, BLOCK_ON_A_GPU = 64, 1024
BLOCKS_OF_A_ROW = 4  # at most, since each block keeps a copy of its ancestors' keys


@dataclass(frozen=True)
class _Row:
    number: int
    tokens: list[int]
    prompt_length: int


@dataclass(frozen=True)
class Tree:
    """The layout of a batch's rows."""

    rows: list[tuple[_Row, int]]  # each row, and how many nodes it shares with the one before
    block: int | None  # the nodes of a block of attention; None for one mask over all nodes

    @classmethod
    def of(cls, model: Any, ids: Tensor, mask: Tensor, width: int, block: int | None = None) -> "Tree":
        """Return the tree of TRL's padded rows, whose last `width` columns hold the completions."""
        prompt_lengths = mask[:, :-width].sum(1).tolist()
        padded = zip(ids.cpu().numpy(), mask.bool().cpu().numpy(), prompt_lengths, strict=True)
        rows = [_Row(number, row[real].tolist(), length) for number, (row, real, length) in enumerate(padded)]
        rows.sort(key=lambda row: row.tokens)
        shared = [max(0, shared_length(before.tokens, row.tokens) - 1) for before, row in pairwise(rows)]
        least = BLOCK_ON_A_CPU if ids.is_cpu else BLOCK_ON_A_GPU
        block = block or max(least, max(len(row.tokens) for row in rows) // BLOCKS_OF_A_ROW)
        return cls(list(zip(rows, [0, *shared], strict=True)), block if _takes_blocks(model) else None)

    @classmethod
    def if_it_pays(cls, model: Any, ids: Tensor, mask: Tensor, width: int, lean: bool) -> "Tree | None":
        """Return the tree, or None if its masks are too large or the rows are faster as they are.

        With `lean` layers, which only a tree has, they never are.
        """
        if ids.shape[1] > reach(model):
            return None
        tree = cls.of(model, ids, mask, width)
        products = KEYS_PER_WIDTH * model.config.get_text_config().hidden_size
        cost, plain = tree.size * products + tree.pairs, ids.numel() * (products + ids.shape[1] / 2)
        return tree if tree.pairs <= LARGEST_MASK and (lean or cost < WORTHWHILE * plain) else None

    @property
    def size(self) -> int:
        """The number of nodes."""
        return sum(len(row.tokens) - 1 - shared for row, shared in self.rows)

    @property
    def pairs(self) -> int:
        """About how many pairs of nodes attention computes."""
        if self.block is None:
            return self.size**2
        depths = sum((len(row.tokens) - 1) ** 2 - shared**2 for row, shared in self.rows) // 2
        return depths + self.size * min(self.block, self.size) // 2

    def log_probs(self, model: Any, wanted: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return log-probabilities and entropies of the completion tokens that `wanted` marks, else 0.

        Call it within `tree_kernels`.
        """
        ids, positions = np.zeros(self.size, int), np.zeros(self.size, int)
        labels, last_descendant = np.full(self.size, IGNORED), np.arange(self.size)
        marks, nodes = wanted.bool().cpu().numpy(), np.zeros(wanted.shape, int)
        path, size = np.zeros(0, int), 0
        for row, shared in self.rows:
            tokens = np.array(row.tokens)
            new = np.arange(size, size + len(tokens) - 1 - shared)
            path, size = np.concatenate([path[:shared], new]), size + len(new)
            ids[new], positions[new] = tokens[shared:-1], range(shared, len(path))
            last_descendant[path] = size - 1
            columns = marks[row.number].nonzero()[0]
            nodes[row.number, columns] = scored = path[row.prompt_length - 1 + columns]
            labels[scored] = tokens[row.prompt_length + columns]

        def tensor(array: Any) -> Tensor:
            return torch.from_numpy(array).to(wanted.device)

        if self.block:
            ends, labelled = torch.from_numpy(last_descendant), torch.from_numpy(labels != IGNORED)
            attention: dict[str, Any] = {"tree_blocks": Blocks(ends, labelled, self.block, wanted.device)}
        else:
            every = torch.arange(size, device=wanted.device)
            attention = {"attention_mask": visible(every, every, tensor(last_descendant))[None, None]}
        found = model(
            input_ids=tensor(ids[None]),
            position_ids=tensor(positions[None]),
            shift_labels=tensor(labels[None]),
            fused_lm_head=True,
            **attention,
        )

        def by_row(values: Tensor) -> Tensor:
            # Unlike indexing, `index_select` adds up its gradient in a fixed order.
            return values.flatten().index_select(0, tensor(nodes).flatten()).view(wanted.shape) * wanted

        return by_row(found.log_probs), None if found.entropy is None else by_row(found.entropy)


@contextmanager
def tree_kernels(model: Any, lean: bool) -> Iterator[None]:
    """Make the model compute trees meanwhile. The context must last through the backward pass."""
    with (
        any_mask(model, tree_attention.NAME if _takes_blocks(model) else "sdpa"),
        lean_layers(model) if lean else nullcontext(),
    ):
        yield


def _takes_blocks(model: Any) -> bool:
    """Return whether the model hands its further arguments to an attention of our choice."""
    inner = next(module for module in model.modules() if hasattr(type(module), "is_backend_compatible"))
    return bool(inner.is_backend_compatible())
