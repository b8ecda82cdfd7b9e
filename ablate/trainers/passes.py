"""Cuts a micro-batch into the forward passes of the loss, each of a bounded number of tokens."""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor


@dataclass(frozen=True)
class Pass:
    """The part of a padded micro-batch that one forward pass holds."""

    rows: slice
    columns: slice  # of the prompts and completions side by side
    width: int  # the last of those columns, which hold completions

    def whole_rows(self, padded: Tensor) -> Tensor:
        return padded[self.rows, self.columns]

    def completions(self, padded: Tensor) -> Tensor:
        return padded[self.rows, : self.width]


def split(mask: Tensor, width: int, tokens: int | None, at_least: int = 1, multiple: int = 1) -> list[Pass]:
    """Return passes of adjacent rows, each without the padding that all its rows have.

    Args:
        mask: Marks the real tokens. Prompts are padded on the left, and completions on the right.
        width: The columns of the completions.
        tokens: The most that a pass holds, with its padding. A longer row has a pass to itself.
        at_least: The fewest passes, which is at most the number of rows.
        multiple: Prompts and completions stay padded to a multiple of this.
    """
    limit, middle = tokens or math.inf, mask.shape[1] - width
    # Other shapes round differently. Trimming would gain a small run on a CPU little, and change its result.
    if mask.is_cpu and mask.numel() <= limit and at_least == 1:
        return [Pass(slice(0, len(mask)), slice(None), width)]
    prompts, completions = (
        [multiple * math.ceil(max(1, length) / multiple) for length in side.sum(1).tolist()]
        for side in mask.split([middle, width], dim=1)
    )

    cuts = [0]
    for end in range(2, len(mask) + 1):
        rows = slice(cuts[-1], end)
        if (end - rows.start) * (max(prompts[rows]) + max(completions[rows])) > limit:
            cuts.append(end - 1)
    cuts.append(len(mask))
    while len(cuts) <= at_least:
        first, end = max(pairwise(cuts), key=lambda ends: ends[1] - ends[0])
        cuts = sorted([*cuts, (first + end) // 2])

    def trimmed(rows: slice) -> Pass:
        left, right = max(prompts[rows]), max(completions[rows])
        return Pass(rows, slice(middle - left, middle + right), right)

    return [trimmed(slice(first, end)) for first, end in pairwise(cuts)]
