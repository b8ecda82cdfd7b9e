"""The local slots: which GPUs, or how many shares of the CPU."""

import os
import shutil
import subprocess

from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig, cpu_cores


def visible_gpus() -> list[str]:
    """As this process would number or name them, without initialising CUDA."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",")]
        valid = next((n for n, name in enumerate(names) if name in ("", "-1", "NoDevFiles")), len(names))
        return list(dict.fromkeys(names[:valid]))  # CUDA too stops at the first invalid entry
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []


def slot_devices(launcher: LauncherConfig, threads: int, cpu_only: bool = False) -> list[str]:
    """`CUDA_VISIBLE_DEVICES` for each slot. `threads` is what one process uses on the CPU."""
    on_cpu = cpu_only or launcher.gpus_per_run == 0
    for_services = any(service.gpus for service in launcher.services.values())
    gpus = [] if on_cpu and not for_services else visible_gpus()
    own = 0 if on_cpu and for_services else launcher.gpus_per_run or launcher.processes_per_node
    each = max(launcher.gpus_of(stage, own) for stage in ("warm_start", "train", "evaluate"))
    if for_services and each > len(gpus):
        raise UserError(
            f"a job and its services need {each} GPUs, but {len(gpus)} are visible; "
            "check CUDA_VISIBLE_DEVICES and launcher.services.NAME.gpus"
        )
    if not gpus and not launcher.gpus_per_run:
        return [""] * (launcher.slots or max(1, cpu_cores() // (threads * launcher.processes_per_node)))
    if each > len(gpus):
        raise UserError(
            f"launcher.gpus_per_run={each}, but {len(gpus)} GPUs are visible; "
            "check CUDA_VISIBLE_DEVICES, or use launcher.processes for CPU processes"
        )
    groups = [",".join(gpus[first : first + each]) for first in range(0, len(gpus) - each + 1, each)]
    return (groups * launcher.runs_per_gpu)[: launcher.slots]
