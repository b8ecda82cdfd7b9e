"""A model's forward pass over a cache whose rows have lengths of their own."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ablate.rollout.backends.base import unwrapped
from ablate.rollout.backends.projections import Step, in_place

GROWTH = 128  # the most columns that are added before they are needed
LEAN_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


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
        """Set where the next pass's tokens go, all below `length`, and return that pass's attention mask."""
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
        """Return 0. Models ask this only to count positions, and here they are given those."""
        return 0


class Forward(Protocol):
    def __call__(self, ids: Tensor, positions: Tensor, mask: Tensor, cache: RowCache, score: bool) -> Any:
        """Add `ids` to the cache. With `score`, return the logits that follow each row."""


def forward_arguments(model: Any) -> Collection[str]:
    """Return the names of the arguments that the model takes, also below an adapter."""
    inner = unwrapped(model)
    return inspect.signature(inner.forward).parameters


def cache_argument(model: Any) -> str:
    """Return the name by which the model takes a cache. Older transformers, and models' own code, differ."""
    return "past_key_values" if "past_key_values" in forward_arguments(model) else "cache"


class OwnForward:
    """The model's own forward pass."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache_name = model, cache_argument(model)

    def __call__(self, ids: Tensor, positions: Tensor, mask: Tensor, cache: RowCache, score: bool) -> Tensor:
        inputs = {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": mask,
            self._cache_name: cache,
        }
        return self._model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1]


class LeanForward:
    """The same arithmetic on the same weights, without the Python that surrounds it in transformers and PEFT.

    For a small model or a small batch, that Python is most of a token's time. `join` makes one function of
    the linear layers that have the same input.
    """

    def __init__(self, model: Any, join: Callable[..., Step] = in_place) -> None:
        model = unwrapped(model)
        body = model.model
        self._embed, self._rotary = body.embed_tokens, body.rotary_emb
        self._layers = [_Layer(layer, join) for layer in body.layers]
        self._norm, self._head = _norm(body.norm), join(model.lm_head)
        self._turns = torch.empty(0, device=model.device)

    def __call__(self, ids: Tensor, positions: Tensor, mask: Tensor, cache: RowCache, score: bool) -> Any:
        hidden = self._embed(ids)
        if mask.shape[-1] > len(self._turns):
            self._turns = self._turn_table(hidden, 2 * mask.shape[-1])
        cos, sin = self._turns[positions.unsqueeze(1)].chunk(2, dim=-1)
        for number, layer in enumerate(self._layers):
            queries, keys, values = layer.heads(hidden, cos, sin)
            keys, values = cache.update(keys, values, number)
            if layer is self._layers[-1] and not score:
                return None
            hidden = hidden + layer.attend(queries, keys, values, mask)
            hidden = hidden + layer.feed_forward(hidden)
        return self._head(self._norm(hidden[:, -1]))

    def _turn_table(self, hidden: Tensor, length: int) -> Tensor:
        """Return each position's cosines, then its sines with the signs that `_rotated` needs."""
        cos, sin = self._rotary(hidden, torch.arange(length, device=hidden.device)[None])
        first, second = sin[0].chunk(2, dim=-1)
        return torch.cat([cos[0], -first, second], dim=-1)


class _Layer:
    def __init__(self, layer: Any, join: Callable[..., Step]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._width, self._scale, self._activation = attention.head_dim, attention.scaling, mlp.act_fn.forward
        self._counts = [attention.config.num_attention_heads, attention.config.num_key_value_heads]
        self._before_attention = _norm(layer.input_layernorm)
        self._before_mlp = _norm(layer.post_attention_layernorm)
        self._qkv, self._o = (
            join(attention.q_proj, attention.k_proj, attention.v_proj),
            join(attention.o_proj),
        )
        self._gate_up, self._down = join(mlp.gate_proj, mlp.up_proj), join(mlp.down_proj)
        self._head_norms = (
            [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        )

    def heads(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each as [row, head, token, feature]."""
        heads = self._qkv(self._before_attention(hidden)).unflatten(-1, (-1, self._width)).transpose(1, 2)
        turned, values = heads.split_with_sizes([sum(self._counts), self._counts[1]], 1)
        if self._head_norms:
            parts = zip(self._head_norms, turned.split_with_sizes(self._counts, 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1)
        queries, keys = _rotated(turned, cos, sin).to(values.dtype).split_with_sizes(self._counts, 1)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        rows, _, tokens, _ = queries.shape
        if tokens == 1:  # the heads that share keys pass for several queries, so the keys are read once
            queries = queries.reshape(rows, keys.shape[1], -1, self._width)
        elif (copies := queries.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
        found = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=self._scale)
        return self._o((found if tokens == 1 else found.transpose(1, 2)).reshape(rows, tokens, -1))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_up(self._before_mlp(hidden)).chunk(2, -1)
        return self._down(self._activation(gate) * up)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def _norm(module: Any) -> Step:
    weight, epsilon = module.weight, module.variance_epsilon
    return lambda hidden: torch.rms_norm(hidden.to(weight.dtype), weight.shape, weight, epsilon)
