"""What a launch learns before its first job: the site's limits and nodes, and the user's variables."""

import getpass
import os
import re
import sys
from typing import Self

from pydantic import BaseModel

from ablate.launch.backends.base import QueueUnreachable
from ablate.launch.backends.slurm.commands import call, on_cluster, seconds_in, settings_of
from ablate.spec.launcher import LauncherConfig
from ablate.store.files import try_model, write_json
from ablate.store.launches import Launch

# sbatch lets these beat a script's own lines, so they are taken from it and count as defaults.
VARIABLES = {
    **{
        f"SBATCH_{name.upper().replace('-', '_')}": name
        for name in (
            *(
                "account",
                "partition",
                "qos",
                "constraint",
                "reservation",
                "wckey",
                "export",
                "clusters",
                "gres",
            ),
            *("gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"),
        )
    },
    "SBATCH_MEM_PER_NODE": "mem",
    "SLURM_CLUSTERS": "clusters",
}
OVERRULED = tuple(
    f"SBATCH_{name}"
    for name in ("ARRAY_INX", "SIGNAL", "OUTPUT", "ERROR", "OPEN_MODE", "WAIT", "JOB_NAME", "TIMELIMIT")
)
# Jobs need these to find ablate and the models, also where the site gives them an empty environment.
_CARRIED = ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")
MOST_CORES_PER_GPU, MOST_MEGABYTES_PER_GPU = 8, 65536
_USABLE_MEMORY = 0.9  # a node keeps some for itself


class Share(BaseModel):
    """The part of a node that goes with one GPU, or with one process where there is none."""

    cores: int
    megabytes: int


class Site(BaseModel):
    python: str = sys.executable  # that of the command
    options: dict[str, str] = {}  # from the command's `VARIABLES`
    variables: dict[str, str] = {}
    cluster: str | None = None  # where the launch's jobs go, once that is known
    max_array_size: int = 1001
    share: Share | None = None
    collector_needs_gpu: bool = False
    most_minutes: tuple[float, str] | None = None  # with what sets that limit
    most_jobs: int | None = None  # that this user may have in the queue
    refused_at: float = 0.0  # when a refusal showed that

    @classmethod
    def of(cls, launch: Launch) -> Self:
        return try_model(cls, launch.path / "site.json") or cls()

    def keep(self, launch: Launch) -> None:
        write_json(launch.path / "site.json", self.model_dump())

    @classmethod
    def unasked(cls) -> Self:
        """Return what is known without a word from SLURM."""
        options = {option: os.environ[name] for name, option in VARIABLES.items() if os.environ.get(name)}
        return cls(options=options, variables={n: os.environ[n] for n in _CARRIED if n in os.environ})

    def option(self, launcher: LauncherConfig, name: str) -> str | None:
        """Return the value that training's script gives an option such as `partition`."""
        value = launcher.sbatch.get(name) or getattr(launcher, name, None) or self.options.get(name)
        return None if value is None else str(value)

    def clusters(self, launcher: LauncherConfig) -> str | None:
        return self.option(launcher, "clusters") or self.option(launcher, "cluster")


def ask_site(launcher: LauncherConfig, threads: int) -> Site:
    """Return what the cluster says of itself. `threads` are those of one process of a run."""
    site = Site.unasked()
    named = site.clusters(launcher)
    if named and ("," in named or named == "all"):  # SLURM picks one for the first job
        return site
    settings = settings_of(named)
    site.cluster = settings.get("ClusterName")
    sizes = [settings.get("MaxArraySize"), *re.findall(r"max_array_tasks=(\d+)", str(settings))]
    site.max_array_size = max(1, min((int(size) for size in sizes if size), default=site.max_array_size))
    nodes = _nodes(site, launcher)
    site.share = _share(nodes, launcher, threads)
    limits = (
        _accounting_limits(site, launcher) if "slurmdbd" in settings.get("AccountingStorageType", "") else []
    )
    enforced = limits if "limits" in settings.get("AccountingStorageEnforce", "") else []
    # Which of several limits counts depends on the site, so only the widest is certain.
    walls = [(seconds / 60, whose) for whose, wall, _ in enforced if (seconds := seconds_in(wall))]
    of_partitions = [(seconds_in(node[4]), f"the partition {node[0].rstrip('*')}") for node in nodes]
    may_exceed = any("PartitionTimeLimit" in flags for *_, flags in limits)
    bounds = [max(walls)] if walls else []
    if nodes and not may_exceed and all(seconds for seconds, _ in of_partitions):
        bounds.append(max(((seconds or 0) / 60, whose) for seconds, whose in of_partitions))
    site.most_minutes = min(bounds, default=None)
    return site


def _nodes(site: Site, launcher: LauncherConfig) -> list[list[str]]:
    """Return the partition, cores, memory, GPUs and time limit of each kind of node that a job may get."""
    partition = site.option(launcher, "partition")
    options = ["--noheader", "--exact", "--all", "--format=%P|%c|%m|%G|%l"]
    try:
        lines = call("sinfo", *on_cluster(site.cluster), *options, patience=0).splitlines()
    except QueueUnreachable:
        return []
    rows = [line.strip().split("|") for line in lines if line.count("|") == 4]
    if partition:
        return [row for row in rows if row[0].rstrip("*") in partition.split(",")]
    return [row for row in rows if row[0].endswith("*")]


def _share(nodes: list[list[str]], launcher: LauncherConfig, threads: int) -> Share | None:
    """Return what the smallest node has for each GPU, so that no job keeps another from a free one."""
    shares = []
    for _, cores, megabytes, gres, _ in nodes:
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)*:(\d+)", gres)))
        if cores.isdigit() and megabytes.isdigit() and int(cores) and (gpus or launcher.gpus_per_run == 0):
            parts = max(1, int(cores) / threads) if launcher.gpus_per_run == 0 else gpus
            shares.append((int(cores) / parts, _USABLE_MEMORY * int(megabytes) / parts))
    if not shares:
        return None
    cores_each, memory_each = map(min, zip(*shares, strict=True))
    return Share(
        cores=max(1, min(int(cores_each + 1e-9), MOST_CORES_PER_GPU)),
        megabytes=min(int(memory_each), MOST_MEGABYTES_PER_GPU),
    )


def _accounting_limits(site: Site, launcher: LauncherConfig) -> list[tuple[str, str, str]]:
    """Return whose limit, its wall time and its flags, for each account and QOS that may hold for a job."""

    def rows(*query: str) -> list[list[str]]:
        text = call("sacctmgr", "--noheader", "--parsable2", "show", *query, patience=0)
        return [line.split("|") for line in text.splitlines() if line.count("|") == 2]

    account, qos = site.option(launcher, "account"), site.option(launcher, "qos")
    where = [
        f"user={getpass.getuser()}",
        f"cluster={site.cluster}",
        *([f"account={account}"] if account else []),
    ]
    try:
        accounts = rows("assoc", *where, "format=Account,MaxWall,QOS")
        every_qos = rows("qos", "format=Name,MaxWall,Flags")
        partitions = call(
            "scontrol", *on_cluster(site.cluster), "--oneliner", "show", "partition", patience=0
        )
    except QueueUnreachable:  # many sites keep users from asking
        return []
    names = qos.split(",") if qos else [name for row in accounts for name in row[2].split(",")]
    possible = [row for row in every_qos if row[0] in names]
    of_partitions = [row for row in every_qos if row[0] in re.findall(r" QoS=(\S+)", partitions)]
    # A limit is certain only if every account has one, or every QOS that the job may get.
    is_certain = any(group and all(row[1] for row in group) for group in (accounts, possible))
    found = [(f"the account {name}", wall, "") for name, wall, _ in accounts]
    found += [(f"the QOS {name}", wall, flags) for name, wall, flags in (*possible, *of_partitions)]
    return [(whose, wall if is_certain else "", flags) for whose, wall, flags in found]
