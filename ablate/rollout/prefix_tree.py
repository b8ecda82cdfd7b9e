"""The token sequences that a beam search may spell, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

UNFINISHED = -1


@dataclass(frozen=True)
class PrefixTree:
    """Node 0 is the root, and a node's children are adjacent. A leaf is its own only child."""

    token: torch.Tensor  # the one that leads to each node
    first_child: torch.Tensor
    child_count: torch.Tensor
    sequence: torch.Tensor  # the number of the sequence that a leaf completes
    depth: int

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "PrefixTree":
        """No sequence may begin with another, which holds once each has its end token."""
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
        columns = torch.tensor(table).T.contiguous()
        return cls(columns[0], columns[1], columns[2], columns[3], max(map(len, sequences)))

    def to(self, device: torch.device) -> "PrefixTree":
        token, first, count = (t.to(device) for t in (self.token, self.first_child, self.child_count))
        return PrefixTree(token, first, count, self.sequence.to(device), self.depth)

    def children(self, nodes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each node's children along a new last axis, and which of those places hold one."""
        counts = self.child_count[nodes]
        offsets = torch.arange(int(counts.max()), device=nodes.device)
        real = offsets < counts[..., None]
        return self.first_child[nodes][..., None] + offsets * real, real
