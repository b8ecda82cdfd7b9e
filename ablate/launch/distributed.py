"""One training run on several processes, GPUs or nodes, through `accelerate launch`."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from ablate.launch.environment import outside_slurm_job
from ablate.launch.jobs import Job
from ablate.launch.outcome import Outcome
from ablate.launch.processes import free_port
from ablate.spec.address import LOOPBACK
from ablate.spec.reader import read_yaml
from ablate.store.files import write_text
from ablate.store.launches import Launch
from ablate.train.endings import Killed

# The supervisor is itself a step of one task. The new step shares its allocation, but not its shape.
_ALLOCATION = ("SLURM_JOB", "SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_NODE")


def run_nodes(launch: Launch, job: Job) -> None:
    """Train on every node of the allocation, and return only if all of them finished."""
    nodes = launch.order.launcher.nodes
    host = LOOPBACK if nodes == 1 else socket.gethostname()
    rendezvous = (host, str(free_port()))
    if nodes == 1:
        status = run_ranks(launch, job, *rendezvous)
    else:
        step = [
            f"--nodes={nodes}",
            f"--ntasks={nodes}",
            "--ntasks-per-node=1",
            "--kill-on-bad-exit",
            "--overlap",
        ]
        command = ["srun", *step, sys.executable, *_entry("node", launch, job), *rendezvous]
        status = subprocess.run(
            command, env=outside_slurm_job(keep=_ALLOCATION), stdin=subprocess.DEVNULL, check=False
        ).returncode
    if status or Outcome.read(job.folder):  # a rank's own account, if it left one, is the one that counts
        raise Killed(f"a training process ended with status {status}")


def run_ranks(launch: Launch, job: Job, host: str, port: str) -> int:
    """Start this node's processes."""
    import torch

    launcher, train = launch.order.launcher, job.study.plan.config_of(job.run).train
    node = int(os.environ["SLURM_NODEID"]) if launcher.nodes > 1 else 0
    profile = read_profile(Path(launcher.accelerate)) if launcher.accelerate else {}
    environment = os.environ | {"OMP_NUM_THREADS": str(train.cpu_threads)}
    layout = {"num_machines": launcher.nodes, "num_processes": launcher.world_size, "machine_rank": node}
    meeting = {"main_process_ip": host, "main_process_port": int(port), "rdzv_backend": "static"}
    settings = {"distributed_type": "MULTI_GPU", **profile, **layout, **meeting}
    if train.device == "cpu" or not torch.cuda.is_available():
        # accelerate starts CPU processes only through MPI, but its GPU launcher is plain torchrun.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        if settings["distributed_type"] != "DEEPSPEED":
            environment["ACCELERATE_USE_CPU"] = "true"
    if launcher.nodes == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    path = job.folder.path / f".accelerate-{node}.yaml"
    write_text(path, yaml.safe_dump(settings))
    module = "ablate.launch.one_node" if launcher.nodes == 1 else "accelerate.commands.launch"
    command = [sys.executable, "-m", module, f"--config_file={path}"]
    return subprocess.run([*command, *_entry("rank", launch, job)], env=environment, check=False).returncode


def _entry(role: str, launch: Launch, job: Job) -> list[str]:
    return ["-m", "ablate.launch.attempt", role, str(launch.path), job.key]


def read_profile(path: Path) -> dict[str, Any]:
    """An Accelerate config, in which `no` is also the name of a choice."""
    choices = ("mixed_precision", "distributed_type", "downcast_bf16", "dynamo_backend")
    return read_yaml(path, lambda keys: str if set(keys[-1:]) & set(choices) else bool)
