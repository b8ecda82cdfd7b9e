"""Spreads one training run over several processes, GPUs or nodes, through `accelerate launch`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from ablate.launch.environment import interpreter, outside_slurm_job
from ablate.launch.outcome import Outcome
from ablate.launch.processes import free_port
from ablate.scheduling.graph import Job
from ablate.spec.errors import UserError
from ablate.spec.launcher import LOOPBACK
from ablate.spec.nvidia import VISIBLE
from ablate.spec.reader import read_yaml
from ablate.store.files import remove, scratch_beside, write_text
from ablate.store.launches import Launch
from ablate.store.logs import private_mode
from ablate.trainers.base import Killed

# The supervisor is itself a step of one task. The new step shares its allocation, but not its shape.
_ALLOCATION = ("SLURM_JOB", "SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_NODE")
_RANKS = "ablate.launch.ranks"


def run_nodes(launch: Launch, job: Job) -> None:
    """Train on every node of the allocation, and return only if all of them finished."""
    rendezvous = scratch_beside(job.folder.path / "rendezvous")
    rendezvous.mkdir(private_mode(job.folder.path))
    try:
        if launch.order.launcher.nodes == 1:
            status = run_ranks(launch, job, rendezvous)
        else:
            status = _run_step(launch, job, rendezvous)
    finally:
        remove(rendezvous)
    if status or Outcome.read(job.folder):  # a rank's own account, if it left one, is the one that counts
        raise Killed(f"a training process ended with status {status}")


def _run_step(launch: Launch, job: Job, rendezvous: Path) -> int:
    nodes = launch.order.launcher.nodes
    step = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit", "--overlap"]
    if not shutil.which("srun"):
        raise UserError(
            "a run on several nodes calls srun, which its container lacks; bind SLURM's commands into it"
        )
    python = interpreter(launch.order.launcher, sys.executable)
    command = ["srun", *step, "--export=ALL", *python, *_entry("node", launch, job, rendezvous)]
    environment = outside_slurm_job(keep=_ALLOCATION)
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False).returncode


def run_ranks(launch: Launch, job: Job, rendezvous: Path) -> int:
    """Start this node's processes, which find all others through files in the folder `rendezvous`."""
    import torch

    from ablate.rollout.cuda import take_gpu

    launcher, train = launch.order.launcher, job.study.plan.config_of(job.run).train
    node = int(os.environ["SLURM_NODEID"]) if launcher.nodes > 1 else 0
    profile = read_profile(Path(launcher.accelerate)) if launcher.accelerate else {}
    environment = os.environ | {"OMP_NUM_THREADS": str(train.cpu_threads)}
    layout = {"num_machines": launcher.nodes, "num_processes": launcher.world_size, "machine_rank": node}
    # Nothing listens at this address, but accelerate asks for one that is free.
    meeting = {"main_process_ip": LOOPBACK, "main_process_port": free_port(), "rdzv_backend": "static"}
    settings = {"distributed_type": "MULTI_GPU", **profile, **layout, **meeting}
    for key in ("gpu_ids", "mixed_precision"):  # they would overrule the slot's GPUs and `train.precision`
        settings.pop(key, None)
    # Where torch sees no GPU, `take_gpu` raises if the job has one. Otherwise only the ranks start CUDA.
    if train.device == "cpu" or not (torch.cuda.is_available() or take_gpu(train.device)):
        # accelerate starts CPU processes only through MPI, but its GPU launcher is plain torchrun.
        environment |= {VISIBLE: "", "DS_ACCELERATOR": "cpu"}
        if settings["distributed_type"] != "DEEPSPEED":
            environment["ACCELERATE_USE_CPU"] = "true"
    if launcher.nodes == 1 and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
        environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    path = job.folder.path / f".accelerate-{node}.yaml"
    write_text(path, yaml.safe_dump(settings))
    command = [sys.executable, "-m", _RANKS, "accelerate", str(rendezvous), f"--config_file={path}"]
    command += _entry("rank", launch, job, rendezvous)
    return subprocess.run(command, env=environment, check=False).returncode


def _entry(role: str, launch: Launch, job: Job, rendezvous: Path) -> list[str]:
    return ["-m", _RANKS, role, str(launch.path), job.key, str(rendezvous)]


def read_profile(path: Path) -> dict[str, Any]:
    """Read an Accelerate config, in which `no` is also the name of a choice."""
    choices = ("mixed_precision", "distributed_type", "downcast_bf16", "dynamo_backend")
    return read_yaml(path, lambda keys: str if set(keys[-1:]) & set(choices) else bool)
