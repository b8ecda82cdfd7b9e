"""Makes the backward pass of gated delta layers, such as Qwen3.5's, linear in the length of a row.

Without flash-linear-attention, transformers loops over a row's chunks in plain torch, and indexes tensors of
the whole row in each turn. The gradient of each such index is again as long as the row. Called for one short
segment after another, with the state carried over, the same function does work in proportion to the length.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ablate.rollout.runtime import Machine
from ablate.spec.errors import one_line
from ablate.spec.version import EXTRAS, install_hint, why_not_extra

SEGMENT = 512  # tokens. It is a multiple of transformers' chunk, so the chunks stay the same.
RULE = "torch_chunk_gated_delta_rule"  # in the module of each such architecture
_EXTRA = "linear-attention"

Rule = Callable[..., tuple[Tensor, Tensor | None]]


def speed_up_linear_attention(model: Any, machine: Machine) -> None:
    """Run the model's delta rule in segments, if it has one that no GPU kernel can train."""
    layers = [layer for layer in model.modules() if hasattr(layer, "head_k_dim")]
    for module, layer in {sys.modules[type(layer).__module__]: layer for layer in layers}.items():
        rule = vars(module).get(RULE)
        if rule is None or isinstance(rule, InSegments):
            continue
        # transformers has imported the kernel by now, unless it is missing or broken.
        if machine.device == "cuda" and "fla.ops.gated_delta_rule" in sys.modules:
            failure = kernel_failure(rule, layer, machine)
            if failure is None:
                continue
            print(f"Linear attention runs in plain torch, since its kernel fails here: {failure}", flush=True)
            rule = _without_kernel(rule)
        elif machine.device == "cuda":
            cause, fix = why_not_extra(_EXTRA) or "it cannot be imported", install_hint(EXTRAS[_EXTRA])
            print(f"Linear attention is faster with the extra {_EXTRA}, but {cause}; {fix}.", flush=True)
        setattr(module, RULE, InSegments(rule))


def kernel_failure(rule: Rule, layer: Any, machine: Machine) -> str | None:
    """Return the error of a forward and a backward pass through `rule`, or None.

    On an H100, the kernel refuses its backward pass under some releases of Triton. The heads are the
    layer's own, so that training does not have to compile the kernel again.
    """

    def filled(*shape: int, dtype: torch.dtype = machine.dtype) -> Tensor:
        size = (1, SEGMENT, *shape)
        return torch.full(size, 0.5, dtype=dtype, device=machine.device, requires_grad=True)

    heads = layer.num_v_heads
    query, key = filled(heads, layer.head_k_dim), filled(heads, layer.head_k_dim)
    value, decay, rate = filled(heads, layer.head_v_dim), filled(heads, dtype=torch.float32), filled(heads)
    try:
        output, _ = rule(query, key, value, g=-decay, beta=rate, use_qk_l2norm_in_kernel=True)
        output.sum().backward()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler has errors of its own
        return one_line(error)
    return None


def _without_kernel(rule: Rule) -> Rule:
    """Return transformers' own function below its wrappers, of which `kernels` adds one if installed."""
    if isinstance(rule, torch.nn.Module):
        rule = inspect.getclosurevars(type(rule).forward).nonlocals.get("func", rule)
    plain: Rule = inspect.unwrap(rule)
    return plain


@dataclass(frozen=True)
class InSegments:
    """Gives the results of `rule`, whose inputs have the shape [row, token, head, ...]."""

    rule: Rule

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        if query.shape[1] <= SEGMENT or not torch.is_grad_enabled() or options.get("cu_seqlens") is not None:
            return self.rule(query, key, value, g=g, beta=beta, **options)
        state, outputs = options.pop("initial_state", None), []
        wants_state = options.pop("output_final_state", False)
        segments = (tensor.split(SEGMENT, dim=1) for tensor in (query, key, value, g, beta))
        for *projections, decay, rate in zip(*segments, strict=True):
            carried = {"initial_state": state, "output_final_state": True}
            output, state = self.rule(*projections, g=decay, beta=rate, **carried, **options)
            outputs.append(output)
        return torch.cat(outputs, dim=1), state if wants_state else None
