"""The schema of a launcher profile, which enters no run's id, and the addresses of its services."""

import os
import re
import shlex
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from ablate.spec.errors import SecretInConfig, UserError
from ablate.spec.schema import Count, Positive, Section, Whole

LOOPBACK = "127.0.0.1"
SERVICE = "service:"
Words = Annotated[list[str], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v or [])]


def cpu_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_one_line(key: str, value: str) -> None:
    """Refuse a value that would not stay within its `#SBATCH` line."""
    if re.search(r"[\x00-\x08\x0a-\x1f]", value):
        raise UserError(
            f"{key}={value!r}: sbatch does not accept a line break or control character; remove it"
        )


class ServiceConfig(Section):
    """A server that is started beside each job of its stages, and stopped with it."""

    # The command that starts the server; it contains `{port}`, and may contain `{python}` and `{model}`.
    command: str
    gpus: Whole = 0  # GPUs for the server, in addition to the job's
    health: Annotated[str, Field(pattern="^/")] = "/health"  # the job starts once a GET of this path succeeds
    startup_seconds: Positive = 900.0  # how long the server may take to start
    # The kinds of job that get this server.
    stages: list[Literal["warm_start", "train", "evaluate"]] = ["train", "evaluate"]

    @field_validator("command")
    @classmethod
    def _takes_a_port(cls, command: str) -> str:
        if not any("{port}" in word for word in shlex.split(command)):
            raise ValueError("each job picks a free port, so write {port} where the command takes it")
        return command

    @property
    def serves_model(self) -> bool:
        """Whether it is given the checkpoint, which only an evaluation has."""
        return "{model}" in self.command


class LauncherConfig(Section):
    kind: str = "local"  # `local`, `slurm`, or another module of `ablate.launch.backends`
    slots: Count | None = None  # the most jobs, or SLURM allocations, that run at once
    gpus_per_run: Whole | None = None  # GPUs on each node for one training run; 0 for none
    runs_per_gpu: Count = 1  # how many runs share one GPU
    # The memory of one GPU in GB, for when planning cannot see the GPU.
    gpu_gb: Annotated[Positive, Field(le=2000)] | None = None
    processes: Count | None = None  # training processes on a node that has no GPUs
    nodes: Count = 1  # nodes for one training run
    accelerate: str | None = None  # `ddp`, `zero2`, `zero3`, or your own accelerate config
    # How a job's process gets its imports: `spare` imports ahead of time, and `auto` forks if it can.
    worker: Literal["auto", "spare", "fresh"] = "auto"
    retries: Whole = 3  # the most retries in a row of a killed job that has saved no new checkpoint
    stall_minutes: Positive | None = 60.0  # restarts a job that makes no step for this many minutes
    # Servers to start beside each job, by name.
    services: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], ServiceConfig] = {}

    partition: str | None = None  # the SLURM partition
    account: str | None = None  # the SLURM account
    qos: str | None = None  # the SLURM quality of service
    constraint: str | None = None  # the SLURM constraint on nodes
    timeout_min: Count = 240  # the SLURM time limit, in minutes
    signal_delay_s: Whole = 120  # seconds before the time limit that a run keeps for saving
    mem_gb: Positive | None = None  # memory to request from SLURM, in GB; if unset, a share of a node
    cpus_per_task: Count | None = None  # CPU cores to request from SLURM; if unset, a share of a node
    setup: list[str] = []  # shell lines that run first in a SLURM job
    sbatch: dict[str, Any] = {}  # other sbatch options, for all jobs
    cpu_sbatch: dict[str, Any] = {}  # other sbatch options, for the job that makes the table
    jobs_per_allocation: Count = 1  # how many short jobs are submitted as one SLURM allocation
    max_array_size: Count | None = None  # larger SLURM arrays are split; if unset, the site's limit
    rounds: Whole = 3  # how often missing work is submitted again while nothing makes progress
    # For a container: `srun SRUN_ARGS WRAPPER PYTHON -m ...` starts a job.
    srun_args: Words = []  # further arguments for `srun`
    wrapper: Words = []  # a command that runs Python in a container, such as `apptainer exec IMAGE`
    python: str | None = None  # the path of Python in the container

    def services_of(self, stage: str) -> dict[str, ServiceConfig]:
        return {
            name: service
            for name, service in self.services.items()
            if (stage == "evaluate" if service.serves_model else stage in service.stages)
        }

    def gpus_of(self, stage: str, per_run: int) -> int:
        """Return the GPUs that a job needs on a node, with its services. Only training takes several."""
        services = self.services_of(stage).values()
        own = per_run if stage == "train" else min(per_run, 1)
        if any(service.serves_model for service in services):
            own = 0
        return own + sum(service.gpus for service in services)

    @property
    def processes_per_node(self) -> int:
        return self.processes or self.gpus_per_run or 1

    @property
    def world_size(self) -> int:
        return self.processes_per_node * self.nodes

    @property
    def distributed(self) -> bool:
        return self.world_size > 1 or self.accelerate is not None


def service_variable(name: str) -> str:
    """Return the environment variable in which a job and its children find a service's URL."""
    return f"ABLATE_{name.upper()}_URL"


def command_variable(name: str) -> str:
    """Return the environment variable in which a job finds the command that started a service."""
    return f"ABLATE_{name.upper()}_COMMAND"


def service_name(address: str | None) -> str | None:
    return address.removeprefix(SERVICE) if address and address.startswith(SERVICE) else None


def resolve(address: str) -> str:
    name = service_name(address)
    if name is None:
        return address
    if url := os.environ.get(service_variable(name)):
        return url
    raise UserError(f"{address} is not running beside this job; see launcher.services.{name}.stages")


def _checked(address: str) -> str:
    if service_name(address):
        return address
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected http://HOST:PORT, or service:NAME")
    if parts.username or parts.password or parts.query:
        raise SecretInConfig(
            "configs are saved, so a URL must not contain a password or query; use api_key_env"
        )
    return address.rstrip("/")


Address = Annotated[str, AfterValidator(_checked)]  # a URL, or `service:NAME` for a server beside the job
