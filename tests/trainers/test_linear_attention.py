"""The delta rule in segments gives transformers' numbers, for work that is linear in the length."""

import sys
from types import ModuleType

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.config import Config
from ablate.trainers import linear_attention
from ablate.trainers.linear_attention import (
    RULE,
    SEGMENT,
    InSegments,
    kernel_failure,
    speed_up_linear_attention,
)
from ablate.trainers.model_setup import load_trainable
from benchmarks.linear_attention import seconds
from tests.tiny_models import build_model, save_model

CPU, GPU = (Machine(device, "fp32", frozenset()) for device in ("cpu", "cuda"))


@pytest.fixture(autouse=True)
def whole(monkeypatch):
    """transformers' own rule, which is in place when a test begins."""
    rule = getattr(modeling_qwen3_5, RULE)
    rule = rule.rule if isinstance(rule, InSegments) else rule
    monkeypatch.setattr(modeling_qwen3_5, RULE, rule)
    return rule


class Written(TorchDispatchMode):
    """Counts the numbers that operations write."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.count += result.numel()
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_states_and_gradients_are_the_same(whole, dtype):
    torch.manual_seed(0)
    tokens = 2 * SEGMENT + 70
    projections = [torch.randn(2, tokens, 2, 16, dtype=dtype, requires_grad=True) for _ in range(3)]
    decay, rate = (torch.rand(2, tokens, 2, requires_grad=True) for _ in range(2))
    state, direction = torch.randn(2, 2, 16, 16, requires_grad=True), torch.randn(2, tokens, 2, 16)

    def results(rule):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, last = rule(*projections, g=-decay / 100, beta=rate, **options)  # a long memory
        loss = (output * direction).sum() + last.sum()
        return output, last, *torch.autograd.grad(loss, [*projections, decay, rate, state])

    torch.testing.assert_close(results(InSegments(whole)), results(whole), rtol=0, atol=0)


def test_a_trained_model_does_linear_work(tmp_path):
    folder = save_model(tmp_path, "qwen3_5")
    config = Config(task={"_target_": "none"}, model={"name": str(folder)})

    def growth(model):
        counts = []
        for tokens in (2 * SEGMENT, 4 * SEGMENT):
            output = model.model.layers[0].linear_attn(torch.ones(1, tokens, 32))
            with Written() as written:
                output.sum().backward()
            counts.append(written.count)
        return counts[1] / counts[0]

    assert growth(build_model("qwen3_5")) > 2.5
    assert growth(load_trainable(config, Policy.given(config), CPU)) < 2.05


def test_a_gpu_without_the_kernel_is_told_of_the_extra(capsys, monkeypatch, whole):
    model = build_model("qwen3_5")
    speed_up_linear_attention(build_model("llama"), GPU)
    speed_up_linear_attention(model, CPU)
    assert capsys.readouterr().out == ""

    monkeypatch.setattr(modeling_qwen3_5, RULE, whole)
    monkeypatch.delitem(sys.modules, "fla.ops.gated_delta_rule", raising=False)
    speed_up_linear_attention(model, GPU)
    assert "the extra linear-attention" in capsys.readouterr().out
    assert getattr(modeling_qwen3_5, RULE) == InSegments(whole)


@pytest.mark.parametrize("refuses", [False, True], ids=["working", "refusing"])
def test_a_kernel_is_kept_only_if_its_backward_pass_works(capsys, monkeypatch, whole, refuses):
    def in_torch(*tensors, **options):
        return whole(*tensors, **options)

    def backward(_):
        if refuses:
            raise RuntimeError("Please upgrade Triton")

    def kernel(query, key, value, g, beta):
        output, state = whole(query, key, value, g=g, beta=beta)
        output.register_hook(backward)
        return output, state

    package = ModuleType("kernel_package")
    package.delta_rule = kernel
    for name in ("kernel_package", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, package)
    wrapped = use_kernel_func_from_hub_with_fallback("delta_rule", "kernel_package")(in_torch)
    monkeypatch.setattr(modeling_qwen3_5, RULE, wrapped)
    monkeypatch.setattr(linear_attention, "kernel_failure", lambda *given: kernel_failure(*given[:2], CPU))

    speed_up_linear_attention(build_model("qwen3_5"), GPU)
    assert getattr(modeling_qwen3_5, RULE) == (InSegments(in_torch) if refuses else wrapped)
    assert ("Please upgrade Triton" in capsys.readouterr().out) == refuses


def test_the_benchmark_runs(whole):
    assert seconds(InSegments(whole), SEGMENT + 1, heads=1) > 0
