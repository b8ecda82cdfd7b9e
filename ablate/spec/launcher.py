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

    command: str  # with {port}, and perhaps {python} and {model}
    gpus: Whole = 0
    health: Annotated[str, Field(pattern="^/")] = "/health"
    startup_seconds: Positive = 900.0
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
    kind: str = "local"  # a module of `ablate.launch.backends`
    slots: Count | None = None
    gpus_per_run: Whole | None = None
    runs_per_gpu: Count = 1
    gpu_gb: Annotated[Positive, Field(le=2000)] | None = None  # of one GPU, where planning cannot see it
    processes: Count | None = None
    nodes: Count = 1
    accelerate: str | None = None
    worker: Literal["auto", "spare", "fresh"] = "auto"  # how an attempt's process comes by its imports
    retries: Whole = 3
    stall_minutes: Positive | None = 60.0
    services: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], ServiceConfig] = {}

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
    # For a container: `srun SRUN_ARGS WRAPPER PYTHON -m ...` starts a job.
    srun_args: Words = []
    wrapper: Words = []
    python: str | None = None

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
