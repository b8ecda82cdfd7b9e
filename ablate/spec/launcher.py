"""The schema of a launcher profile. Nothing here enters a run's id."""

import os
from typing import Any, Literal

from ablate.spec.schema import Count, Positive, Section, Whole


def cpu_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LauncherConfig(Section):
    kind: Literal["local", "slurm"] = "local"
    slots: Count | None = None
    gpus_per_run: Whole | None = None
    runs_per_gpu: Count = 1
    processes: Count | None = None
    nodes: Count = 1
    accelerate: str | None = None
    retries: Whole = 3
    stall_minutes: Positive | None = 60.0

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    timeout_min: Count = 240
    signal_delay_s: Whole = 120
    mem_gb: Positive | None = None
    cpus_per_task: Count | None = None
    setup: list[str] = []
    sbatch: dict[str, Any] = {}
    cpu_sbatch: dict[str, Any] = {}
    jobs_per_allocation: Count = 1
    max_array_size: Count | None = None
    rounds: Whole = 3

    @property
    def processes_per_node(self) -> int:
        return self.processes or self.gpus_per_run or 1

    @property
    def world_size(self) -> int:
        return self.processes_per_node * self.nodes

    @property
    def distributed(self) -> bool:
        return self.world_size > 1 or self.accelerate is not None
