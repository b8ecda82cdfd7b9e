"""Keeps padding from moving the tokens of a model with absolute positions, such as GPT-2.

TRL pads prompts on the left, and passes no positions. Such a model would then be trained on other
log-probabilities than those that it sampled from.
"""

from typing import Any


def counts_padding(model: Any) -> bool:
    """Return whether padding on the left changes this model's output, unless it is given positions."""
    return bool(_backbones(model))


def count_positions_from_mask(model: Any) -> None:
    """Make each row's first real token the position 0, in every call that gives no positions."""
    for backbone in _backbones(model):
        backbone.register_forward_pre_hook(_with_positions, with_kwargs=True)


def _backbones(model: Any) -> list[Any]:
    """Return the layers that own a table of positions. OPT and its kin read the mask themselves."""
    return [module for module in model.modules() if "wpe" in dict(module.named_children())]


def _with_positions(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs.get("attention_mask")
    given = kwargs.get("position_ids") is not None or kwargs.get("past_key_values") is not None
    if given or mask is None or mask.ndim != 2:
        return args, kwargs
    return args, kwargs | {"position_ids": (mask.long().cumsum(dim=1) - 1).clamp(min=0)}
