"""Sets up TRL's own colocated vLLM engine as a user would for a CPU."""

import os
from typing import Any

from ablate.spec.launcher import LOOPBACK

_ON_A_CPU = {
    # TRL has no setting for these. vLLM would take the checkpoint's bf16, which most CPUs only emulate,
    # and would compile the model for longer than the run takes.
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**29,  # 11,000 of SmolLM2's tokens; a step has under 6,000
}


def use_vllm(on_gpu: bool) -> dict[str, Any]:
    """Prepare this process for an engine, and return the arguments of `GRPOConfig` that start it."""
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the trainer has the same threads
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    from trl.generation import vllm_generation
    from vllm import LLM

    # TRL's executor would open a port on all interfaces, which one process does not need.
    changes = {"distributed_executor_backend": "uni"} | ({} if on_gpu else _ON_A_CPU)
    vllm_generation.LLM = lambda **options: LLM(**options | changes)
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 512}
