"""The linear layers of the lean forward pass, in the form in which a few rows pass through them fastest.

Decoding reads every weight for each token. torch's own kernels first rearrange those weights, on each call,
which on a CPU takes longer than the product. So layers with the same input are joined and arranged once.
All of this works on copies: the model's weights are never written to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from ablate.rollout.runtime import LARGE_LAYER, OneDnnLinear

Step = Callable[[Tensor], Tensor]

MOST_PACKED_WEIGHTS = 2_000_000_000  # a larger model is not held twice
_USUAL_ROWS = 16  # oneDNN chooses its layout for these, and takes any number
_HALF_STEP = 2.0**-25  # what fp16 may take from a number near 0. The sums of fp32 lose more.

# A checksum and a copy of joined layers' weights, by the first of them. Under LoRA one serves all steps.
_half_copies: WeakKeyDictionary[Any, tuple[list[float], Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Parts:
    """A linear layer, and the two factors and the scale of its LoRA if it has one."""

    base: Any
    down: Any = None
    up: Any = None
    scale: float = 0.0


def can_pack(model: Any) -> bool:
    """Return whether `packed` suits this model. In 16 bits, merging would round a young adapter away."""
    in_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_fp32 and model.device.type == "cpu" and model.num_parameters() <= MOST_PACKED_WEIGHTS


def in_place(*layers: Any) -> Step:
    """Return a function that gives the outputs of `layers` side by side, from the weights as they lie."""
    steps = [_quick_call(layer) for layer in layers]
    return steps[0] if len(steps) == 1 else lambda hidden: torch.cat([step(hidden) for step in steps], -1)


@torch.no_grad()
def packed(*layers: Any) -> Step:
    """Return what `in_place` does, as one product with a copy of the weights that the layers have now."""
    parts = [_parts_of(layer) for layer in layers]
    if not all(_is_plain(part.base) for part in parts):
        return in_place(*layers)
    is_large = sum(part.base.weight.numel() for part in parts) >= LARGE_LAYER
    half = _half_copy([part.base for part in parts]) if is_large else None
    if half is not None:
        return _with_adapters(half, [part for part in parts if part.down is not None], parts)
    weight, bias = torch.cat([_merged(part) for part in parts]), _joined_bias([part.base for part in parts])
    if not (is_large and torch.backends.mkldnn.is_available()):
        return partial(functional.linear, weight=weight, bias=bias)
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda hidden: torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")


def _half_copy(layers: Sequence[Any]) -> Any:
    """Return the weights for FBGEMM, which stores 16 bits and computes in 32, or None if they would change.

    Most models are published in 16 bits, so until all their weights are trained half the bytes will do.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    checksum = [float(tensor.sum()) for layer in layers for tensor in layer.parameters()]
    known, copy = _half_copies.pop(layers[0], (None, None))
    if known != checksum:
        if not all(_fits_half(rows) for layer in layers for rows in layer.weight.split(256)):
            return None
        weight = torch.cat([layer.weight for layer in layers])
        copy = torch.ops.quantized.linear_prepack_fp16(weight, _joined_bias(layers))
    _half_copies[layers[0]] = checksum, copy
    return copy


def _fits_half(weight: Tensor) -> bool:
    return bool(weight.half().float().sub_(weight).abs_().max() <= _HALF_STEP)


def _with_adapters(half: Any, adapted: Sequence[_Parts], parts: Sequence[_Parts]) -> Step:
    """Return the product with `half`, plus that with all adapters. Merged, they would need 32 bits."""
    product = torch.ops.quantized.linear_dynamic_fp16.default
    if not adapted:
        return lambda hidden: product(hidden, half)
    down = torch.cat([part.down.weight for part in adapted]).T.float().contiguous()
    blocks = (
        down.new_empty(0, part.base.out_features)
        if part.up is None
        else part.scale * part.up.weight.T.float()
        for part in parts
    )
    up = torch.block_diag(*blocks)

    def project(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        return product(rows, half).addmm_(rows @ down, up).unflatten(0, hidden.shape[:-1])

    return project


def _merged(part: _Parts) -> Tensor:
    if part.down is None:
        return part.base.weight
    return torch.addmm(part.base.weight, part.up.weight.float(), part.down.weight.float(), alpha=part.scale)


def _joined_bias(layers: Sequence[Any]) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    return torch.cat([n.weight.new_zeros(n.out_features) if n.bias is None else n.bias for n in layers])


def _is_plain(module: Any) -> bool:
    return type(module) in (nn.Linear, OneDnnLinear) and "forward" not in vars(module)


def plain_adapter(module: Any) -> str | None:
    """Return the name of the module's LoRA, if it has just one, which only adds a product of two matrices."""
    if type(module).__module__ != "peft.tuners.lora.layer" or len(module.active_adapters) != 1:
        return None
    name: str = module.active_adapters[0]
    if module.merged or module.disable_adapters or module.lora_variant or name not in module.lora_A:
        return None
    return name if isinstance(module.base_layer, nn.Linear) and module.lora_B[name].bias is None else None


def _parts_of(module: Any) -> _Parts:
    """Take a layer with a plain LoRA apart. Any other module stays whole."""
    name = plain_adapter(module)
    if name is None:
        return _Parts(module)
    return _Parts(module.base_layer, module.lora_A[name], module.lora_B[name], module.scaling[name])


def _quick_call(module: Any) -> Step:
    """Return a call of a linear layer, or of one with a plain LoRA, without the Python around it."""
    if type(module) is nn.Linear and _is_plain(module):
        return partial(functional.linear, weight=module.weight, bias=module.bias)
    part = _parts_of(module)
    if part.down is None:
        return module.forward if isinstance(module, nn.Linear) else module  # type: ignore[no-any-return]
    base, down, up = map(_quick_call, (part.base, part.down, part.up))
    dtype = part.down.weight.dtype
    return lambda hidden: base(hidden).add_(up(down(hidden.to(dtype))), alpha=part.scale)
