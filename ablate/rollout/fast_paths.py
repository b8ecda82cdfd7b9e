"""Which models the fast paths can serve, and the fast path for linear layers."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ablate.rollout.backends.base import without_dropout
from ablate.spec.errors import one_line

_PROBE_ROWS = ([71, 72, 73, 74, 75, 76, 77], [71, 72, 73, 97, 98, 99, 100])
# The mean gap between log-probabilities that rounding explains. A wrong mask or position gives more.
_EXACT, _ROUNDED = 1e-3, 0.25  # SmolLM2 in bf16 shows 0.05, and 1.5 between two contexts

_verdicts: WeakKeyDictionary[Any, dict[str, bool]] = WeakKeyDictionary()


def probe_rows(model: Any) -> torch.Tensor:
    """Return two short rows with the same opening, of ids that the model has."""
    return torch.tensor(_PROBE_ROWS, device=model.device) % model.config.get_text_config().vocab_size


def reach(model: Any) -> float:
    """The longest row in which every token attends to all before it. A given mask knows no window."""
    config = model.config.get_text_config()
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return (getattr(config, "sliding_window", None) if windowed else None) or math.inf


def serves(model: Any, switch: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> bool:
    """Whether `fast` gives the log-probabilities of `plain`. It is tried once, and a refusal is logged."""
    verdicts = _verdicts.setdefault(model, {})
    if switch not in verdicts:
        reason = obstacle(model.config.get_text_config()) or _disagreement(model, fast, plain)
        verdicts[switch] = reason is None
        if reason:
            print(f"Taking the plain path instead of train.fast.{switch}: {reason}.", flush=True)
    return verdicts[switch]


def obstacle(config: Any) -> str | None:
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"the model has {', '.join(sorted(other))} layers"
    if config._attn_implementation != "sdpa":
        return f"it needs sdpa attention, and the model uses {config._attn_implementation}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "the model's positions depend on a row's length"
    return None


def _disagreement(model: Any, fast: Callable[[], Any], plain: Callable[[], Any]) -> str | None:
    with torch.no_grad(), without_dropout(model):
        expected = plain().float()
        try:
            gap = float((fast().float() - expected).abs().mean())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an architecture can refuse a given mask or cache in any way
            return f"the model does not take it ({one_line(error)})"
    exact = (
        model.device.type == "cpu" and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )
    return (
        None
        if gap < (_EXACT if exact else _ROUNDED)
        else f"log-probabilities differ by {gap:.2g} on two rows"
    )


LARGE = 100_000  # weights; in a smaller layer the call costs more than it saves


def pays_here() -> bool:
    info = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and info.exists() and "AuthenticAMD" in info.read_text()


def use_onednn(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.in_features * module.out_features >= LARGE:
            module.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        if not (hidden.is_cpu and hidden.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
            return super().forward(hidden)
        product = _Product.apply if torch.is_grad_enabled() else _product
        return product(hidden, self.weight, self.bias)


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(hidden if weight.requires_grad else None, weight)
        return _product(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = context.saved_tensors
        for_hidden, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _product(gradient, weight.T) if for_hidden else None,
            _product(rows.T, hidden.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
