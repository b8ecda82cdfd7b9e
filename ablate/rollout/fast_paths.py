"""What the fast paths need of a model, and whether one gives the same numbers as the plain path."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ablate.rollout.backends.base import without_dropout
from ablate.spec.errors import one_line

_PROBE_ROWS = ([71, 72, 73, 74, 75, 76, 77], [71, 72, 73, 97, 98, 99, 100])
# The mean gap between log-probabilities that rounding explains. A wrong mask or position gives more.
_EXACT, _ROUNDED = 1e-3, 0.25  # SmolLM2 in bf16 shows 0.05, and 1.5 between two contexts

_verdicts: WeakKeyDictionary[Any, dict[str, bool]] = WeakKeyDictionary()


@contextmanager
def any_shape() -> Iterator[None]:
    """Leave out cuDNN's attention meanwhile, which makes a plan for each shape that is new to it."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@contextmanager
def any_mask(model: Any, attention: str = "sdpa") -> Iterator[None]:
    """Make the model follow a given mask of `any_shape` meanwhile, which flash attention cannot.

    The context must last through a backward pass, in which checkpointed layers are computed again.
    """
    configs = (vars(module).get("config") for module in model.modules())
    asked = [(c, c._attn_implementation) for c in configs if getattr(c, "_attn_implementation", None)]
    others = [(config, kind) for config, kind in asked if kind != attention]
    for config, _ in others:
        config._attn_implementation = {"": attention}  # this form leaves its sub-configs alone
    try:
        with any_shape():
            yield
    finally:
        for config, kind in others:
            config._attn_implementation = {"": kind}


def probe_rows(model: Any) -> torch.Tensor:
    """Return two short rows with the same opening, of ids that the model has."""
    return torch.tensor(_PROBE_ROWS, device=model.device) % model.config.get_text_config().vocab_size


def reach(model: Any) -> float:
    """Return the longest row that fits the model's sliding window. The fast paths know no window."""
    config = model.config.get_text_config()
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return (getattr(config, "sliding_window", None) if windowed else None) or math.inf


def agrees(model: Any, switch: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> bool:
    """Return whether `fast` gives the log-probabilities of `plain`, and print the reason if it does not.

    It is tried once for each model and `switch` of `train.fast`.
    """
    verdicts = _verdicts.setdefault(model, {})
    if switch not in verdicts:
        reason = obstacle(model) or disagreement(model, any_mask(model)(fast), plain)
        verdicts[switch] = reason is None
        if reason:
            print(f"Taking the plain path instead of train.fast.{switch}: {reason}.", flush=True)
    return verdicts[switch]


def obstacle(model: Any) -> str | None:
    """Return why the fast paths cannot serve this model, or None."""
    config = model.config.get_text_config()
    other = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other:
        return f"the model has {', '.join(sorted(other))} layers"
    caps_scores = getattr(config, "attn_logit_softcapping", None)  # sdpa would leave the cap out
    if config._attn_implementation != "sdpa" and (caps_scores or not model._supports_sdpa):
        return (
            f"it needs sdpa attention, which cannot stand in for this model's {config._attn_implementation}"
        )
    return position_obstacle(model)


def position_obstacle(model: Any) -> str | None:
    """Return why a row cannot be computed in pieces, where a few short rows would not show it."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_length = rope.get("rope_type") in ("dynamic", "longrope")
    return "the model's positions depend on a row's length" if by_length else None


def disagreement(model: Any, fast: Callable[[], Any], plain: Callable[[], Any]) -> str | None:
    """Return how the log-probabilities of `fast` differ from those of `plain`, if beyond rounding."""
    with torch.no_grad(), without_dropout(model):
        expected = plain().float()
        try:
            gap = float((fast().float() - expected).abs().mean())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an architecture can refuse a given mask or cache in any way
            return f"the model does not take it ({one_line(error)})"
    in_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    allowed = _EXACT if in_fp32 and model.device.type == "cpu" else _ROUNDED
    return None if gap < allowed else f"log-probabilities differ by {gap:.2g} on two rows"
