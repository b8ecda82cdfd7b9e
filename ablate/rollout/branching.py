"""Next-token logits for many continuations of each prompt, with the prompt computed once."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

# Architectures that follow any attention mask and position ids. Others place tokens by their index.
_FOLLOW_MASKS = ("llama", "mistral", "qwen2", "qwen3")


class Branches:
    """A batch of prompts, each with as many branches as `extend` last gave it."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], pad: int) -> None:
        self._model, longest = model, max(map(len, prompts))
        ids = torch.tensor([[pad] * (longest - len(p)) + p for p in prompts], device=model.device)
        self._position = torch.tensor([[len(p)] for p in prompts], device=model.device)
        mask = (torch.arange(longest, device=model.device) >= longest - self._position).long()
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepted = inspect.signature(inner.forward).parameters
        self.logits = self._forward(ids, mask, (mask.cumsum(1) - 1).clamp(min=0), None, last_only=True)
        self._seen = mask.bool()[:, None]  # the cached tokens of each prompt's each branch
        self.in_one_row = (
            model.config.model_type in _FOLLOW_MASKS
            and model.config._attn_implementation in ("sdpa", "eager")
            and all(type(layer) is DynamicLayer for layer in self._cache.layers)
        )

    def extend(self, parents: torch.Tensor, tokens: torch.Tensor) -> None:
        """Replace the branches by these: for each prompt, the numbers of old ones and a token for each."""
        seen = self._seen.gather(1, parents[..., None].expand(-1, -1, self._seen.shape[2]))
        grow = self._in_one_row if self.in_one_row else self._in_own_rows
        self.logits, self._seen = grow(seen, parents, tokens, self._position.expand_as(tokens))
        self._position = self._position + 1

    def _in_one_row(
        self, seen: torch.Tensor, _: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The new tokens stand side by side, and each sees its own ancestors. The cache is never copied."""
        own = torch.eye(tokens.shape[1], dtype=torch.bool, device=seen.device)
        seen = torch.cat([seen, own.expand(len(tokens), -1, -1)], dim=2)
        dtype = self._cache.layers[0].values.dtype
        mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
        return self._forward(tokens, mask[:, None], positions, self._cache), seen

    def _in_own_rows(
        self, seen: torch.Tensor, parents: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each branch gets a copy of its parent's cache, which also suits recurrent and sliding layers."""
        first_rows = torch.arange(len(parents), device=seen.device)[:, None] * self._seen.shape[1]
        self._cache.reorder_cache((first_rows + parents).flatten())
        seen = torch.nn.functional.pad(seen, (0, 1), value=True)
        ids, mask = tokens.reshape(-1, 1), seen.flatten(0, 1).long()
        return self._forward(ids, mask, positions.reshape(-1, 1), self._cache).view(*tokens.shape, -1), seen

    def _forward(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        cache: Any,
        last_only: bool = False,
    ) -> torch.Tensor:
        optional = {"position_ids": positions, "logits_to_keep": int(last_only)}
        options = {name: value for name, value in optional.items() if name in self._accepted}
        # A model with code of its own may still have the older name.
        options["past_key_values" if "past_key_values" in self._accepted else "cache"] = cache
        output = self._model(input_ids=ids, attention_mask=mask, use_cache=True, **options)
        self._cache = output.cache
        return output.logits[:, -1:] if last_only else output.logits
