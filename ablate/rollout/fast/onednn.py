"""Large linear layers by oneDNN. Torch gives fp32 products to MKL, up to twice as slow on AMD."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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
