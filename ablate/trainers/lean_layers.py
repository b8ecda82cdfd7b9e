"""The layers of Llama and its kin over a tree, on a CPU in fp32, with few passes over memory.

It is the same arithmetic on the same weights. An adapter's product is added in place, less is kept for the
backward pass, and the last layer computes only the tokens that have a loss.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ablate.rollout.backends.projections import plain_adapter
from ablate.rollout.runtime import OneDnnLinear
from ablate.trainers.tree_attention import Blocks

_LAYERS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_lean_layers(model: Any) -> bool:
    """Return whether `lean_layers` can serve this model, if it computes without autocast."""
    in_fp32 = all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
    return in_fp32 and bool(_layers(model))


@contextmanager
def lean_layers(model: Any) -> Iterator[None]:
    """Replace the forward pass of the model's layers meanwhile."""
    layers = _layers(model)
    for layer in layers:
        layer.forward = partial(_forward, layer, layer is layers[-1])
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _layers(model: Any) -> list[Any]:
    """Return transformers' own layers of these kinds. A model's own code may use their names for others."""
    named = (module for module in model.modules() if type(module).__name__ in _LAYERS)
    return [m for m in named if type(m).__module__.startswith("transformers.") and "forward" not in vars(m)]


def _forward(
    layer: Any,
    is_last: bool,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    tree_blocks: Blocks,
    **_: Any,
) -> Tensor:
    attention, mlp, hidden = layer.self_attn, layer.mlp, hidden_states.squeeze(0)
    cos, sin = (turns[0, :, None] for turns in position_embeddings)

    def heads(name: str, normed: Tensor) -> Tensor:
        found = _project(getattr(attention, f"{name}_proj"), normed).unflatten(1, (-1, attention.head_dim))
        norm = getattr(attention, f"{name}_norm", None)
        return found if norm is None else _normed(norm, found)

    normed = _normed(layer.input_layernorm, hidden)
    keys, values = _Rotation.apply(heads("k", normed), cos, sin), heads("v", normed)
    if is_last:
        nodes = tree_blocks.labelled_nodes
        hidden, normed, cos, sin = (tensor.index_select(0, nodes) for tensor in (hidden, normed, cos, sin))
    queries = _Rotation.apply(heads("q", normed), cos, sin)
    dropout = attention.attention_dropout if attention.training else 0.0
    attended = tree_blocks.attend(queries, keys, values, attention.scaling, dropout)
    hidden = hidden + _project(attention.o_proj, attended.flatten(1))

    normed = _normed(layer.post_attention_layernorm, hidden)
    gate, up = _project(mlp.gate_proj, normed), _project(mlp.up_proj, normed)
    hidden = hidden + _down(mlp, gate, up)
    if is_last:
        hidden = hidden.new_zeros(hidden_states.shape[1:]).index_copy(0, nodes, hidden)
    return hidden.unsqueeze(0)


def _project(module: Any, hidden: Tensor) -> Tensor:
    """Return what the module would. Only one plain LoRA is computed here."""
    name = plain_adapter(module)
    if name is None:
        return _linear(module, hidden)
    return _adapted(module, name, hidden, _linear(module.lora_A[name], module.lora_dropout[name](hidden)))


def _down(mlp: Any, gate: Tensor, up: Tensor) -> Tensor:
    module = mlp.down_proj
    if mlp.config.hidden_act != "silu":
        return _project(module, mlp.act_fn(gate) * up)
    name = plain_adapter(module)
    if name is None or not isinstance(module.lora_dropout[name], nn.Identity):
        return _project(module, _Gated.apply(gate, up, None)[0])
    return _adapted(module, name, *_Gated.apply(gate, up, module.lora_A[name].weight))


def _adapted(module: Any, name: str, hidden: Tensor, low: Tensor) -> Tensor:
    found = _linear(module.base_layer, hidden)
    return found.addmm_(low, module.lora_B[name].weight.T, alpha=module.scaling[name])


def _linear(module: Any, hidden: Tensor) -> Tensor:
    """Call the module. For this many rows, oneDNN is the faster only where it has AVX-512."""
    if isinstance(module, OneDnnLinear) and not _HAS_AVX512:
        return nn.Linear.forward(module, hidden)
    return module(hidden)


def _normed(module: Any, hidden: Tensor) -> Tensor:
    if not type(module).__name__.endswith("RMSNorm"):  # an adapter may hold a trained copy
        return module(hidden)
    return _Norm.apply(hidden, module.weight, module.variance_epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = context.saved_tensors
        scaled = gradient * scale
        products = scaled * hidden
        along = (products @ weight).unsqueeze(-1) * scale.square() / hidden.shape[-1]
        of_weight = products.flatten(0, -2).sum(0) if context.needs_input_grad[1] else None
        return scaled.mul_(weight).addcmul_(hidden, along, value=-1), of_weight, None


class _Gated(torch.autograd.Function):
    """Returns `silu(gate) * up` and its product with an adapter's first matrix. It keeps only its inputs."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, down: Tensor | None) -> tuple[Tensor, Tensor | None]:
        context.save_for_backward(gate, up, down)
        gated = silu(gate).mul_(up)
        return gated, None if down is None else gated @ down.T

    @staticmethod
    def backward(context: Any, gradient: Tensor, of_low: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, down = context.saved_tensors
        opened, of_down = silu(gate), None
        if down is not None:
            gradient, of_down = gradient.addmm(of_low, down), of_low.T @ (opened * up)
        return torch.ops.aten.silu_backward(gradient * up, gate), opened.mul_(gradient), of_down


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, turned = heads.shape[-1] // 2, heads * cos
    turned[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-direction)
    turned[..., half:].addcmul_(heads[..., :half], sin[..., half:], value=direction)
    return turned
