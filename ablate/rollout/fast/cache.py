"""Keys and values for a batch whose rows have lengths of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

GROWTH = 128  # the most columns that are added before they are needed


class RowCache:
    """A token's column is its position, so rows need no padding between turns, and can be copied whole.

    A model sees it as a transformers `Cache`. Beyond a row's end lie leftovers, which the mask hides.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stores: dict[int, list[Tensor]] = {}  # keys and values by layer: [row, head, column, feature]
        self._rows = self._columns = 0

    def select(self, sources: Sequence[int], columns: int) -> None:
        """Become a copy of the rows `sources`, with room for `columns`."""
        index = torch.tensor(sources, device=self._device)
        for stores in self._stores.values():  # one at a time, so that the cache is never held twice
            for which, old in enumerate(stores):
                stores[which] = new = old.new_zeros(len(sources), old.shape[1], columns, old.shape[3])
                new[:, :, : old.shape[2]] = old[:, :, :columns].index_select(0, index)
        self._rows, self._columns = len(sources), columns

    def move(self, targets: list[int], sources: list[int]) -> None:
        to, origin = (torch.tensor(rows, device=self._device) for rows in (targets, sources))
        for stores in self._stores.values():
            for store in stores:
                store.index_copy_(0, to, store.index_select(0, origin))

    def aim(self, first_row: int, positions: Tensor, length: int) -> Tensor:
        """Say where the next pass's tokens go, all below `length`, and get that pass's attention mask."""
        if length > self._columns:
            self.select(range(self._rows), length + min(length // 2, GROWTH))
        self._window = (slice(first_row, first_row + len(positions)), slice(None), slice(length))
        self._place = positions[:, None, :, None]
        return torch.arange(length, device=self._device) <= self._place

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        if layer not in self._stores:
            self._stores[layer] = [
                new.new_zeros(self._rows, new.shape[1], self._columns, new.shape[3]) for new in (keys, values)
            ]
        return [
            store[self._window].scatter_(2, self._place.expand_as(new), new)
            for store, new in zip(self._stores[layer], (keys, values), strict=True)
        ]

    def get_seq_length(self, *_: Any) -> int:
        """Models ask in order to count positions, which they are given."""
        return 0
