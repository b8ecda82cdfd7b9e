"""The device and precision for this machine, and a record of what a result was computed on."""

import os
import platform
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ablate.rollout import fast_paths
from ablate.spec.config import TrainConfig
from ablate.spec.errors import UserError
from ablate.spec.version import library_versions

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Machine:
    device: str
    precision: str
    fast: frozenset[str]  # the fast paths that are switched on

    @classmethod
    def choose(cls, train: TrainConfig, fast_before: Collection[str] | None = None) -> "Machine":
        """bf16 only on a GPU that has it: a CPU that emulates it is up to ten times slower than in fp32."""
        gpu = train.device != "cpu" and torch.cuda.is_available()
        if train.device == "cuda" and not gpu:
            raise UserError("train.device=cuda, but torch sees no GPU here; install a CUDA build of torch")
        automatic = "bf16" if gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        fast = train.fast.chosen(fast_before) - ({"onednn"} if gpu or not fast_paths.pays_here() else set())
        return cls(
            "cuda" if gpu else "cpu", automatic if train.precision == "auto" else train.precision, fast
        )

    def prepare(self, model: Any) -> None:
        """Give a loaded model this machine's faster kernels."""
        if "onednn" in self.fast and model is not None:
            fast_paths.use_onednn(model)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def describe(self) -> dict[str, Any]:
        return {
            "hardware": torch.cuda.get_device_name() if self.device == "cuda" else _processor(),
            "versions": library_versions(),
            "backend": "transformers",
            "precision": self.precision,
            "fast_paths": sorted(self.fast),
        }


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for any process that the job starts


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
