"""The device, precision and kernels for this machine, and a record of what a result was computed on."""

import os
import platform
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ablate.rollout.cuda import take_gpu
from ablate.rollout.generators import VLLM, vllm_version
from ablate.spec.config import TrainConfig
from ablate.spec.version import library_versions

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGE_LAYER = 100_000  # weights; in a smaller layer the call to oneDNN costs more than it saves


@dataclass(frozen=True)
class Machine:
    """How a job computes here."""

    device: str
    precision: str
    fast: frozenset[str]  # the fast paths that are switched on

    @classmethod
    def choose(cls, train: TrainConfig, fast_before: Collection[str] | None = None) -> "Machine":
        """Resolve the `auto` settings. `fast_before` are the fast paths that a resumed run began with."""
        gpu = take_gpu(train.device)
        precision: str = train.precision
        if precision == "auto":  # emulated bf16 is up to ten times slower than fp32
            precision = "bf16" if gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        fast = train.fast.chosen(fast_before) - {VLLM}  # it is recorded as the backend
        if gpu or not (torch.backends.mkldnn.is_available() and "AuthenticAMD" in _cpu_info()):
            fast -= {"onednn"}
        return cls("cuda" if gpu else "cpu", precision, fast)

    def prepare(self, model: Any) -> None:
        """Give a loaded model this machine's faster kernels."""
        if "onednn" in self.fast and model is not None:
            for module in model.modules():
                if type(module) is nn.Linear and module.in_features * module.out_features >= LARGE_LAYER:
                    module.__class__ = OneDnnLinear

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def describe(self, vllm: bool = False) -> dict[str, Any]:
        """Return the record that is kept with each run and score."""
        return {
            "hardware": torch.cuda.get_device_name() if self.device == "cuda" else _processor(),
            "versions": library_versions() | ({VLLM: vllm_version()} if vllm else {}),
            "backend": VLLM if vllm else "transformers",
            "precision": self.precision,
            "fast_paths": sorted(self.fast),
        }


def take_device(train: TrainConfig, index: int | None = None) -> None:
    """Take the job's GPU, if it has one, and say in its log what it computes on. A job does this first."""
    take_gpu(train.device, index)
    machine = Machine.choose(train)
    hardware = machine.describe()["hardware"]
    print(f"Computing on {machine.device} ({hardware}) in {machine.precision}.", flush=True)


def use_threads(threads: int) -> None:
    """Set the CPU threads of this process, and of any that it starts."""
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def _cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def _processor() -> str:
    lines = (line for line in _cpu_info().splitlines() if line.startswith("model name"))
    return next((line.partition(":")[2].strip() for line in lines), platform.machine())


class OneDnnLinear(nn.Linear):
    """A linear layer that multiplies with oneDNN, which on AMD CPUs is faster than torch's default."""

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
