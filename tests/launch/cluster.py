"""A real SLURM on loopback: 4 CPUs, 2 GPUs in name, and a partition that preempts."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from ablate.store.launches import Launch
from ablate.store.root import Store
from tests.project import TOY

SANDBOX = Path(__file__).with_name("slurm-sandbox")
ON_SLURM = (*TOY, "launcher=slurm", "train.device=cpu")  # the GPUs are allocated, but exist in name only
ENFORCING = "AccountingStorageEnforce=limits,qos"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf"}

    def __call__(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, check=check)
        return done.stdout.split()

    def jobs(self, *filters):
        return self("squeue", "--noheader", "--array", "--format=%i", *filters)

    def administer(self, words):
        self("sacctmgr", "--immediate", *words.split())

    def restart(self):
        subprocess.run([SANDBOX, "restart", self.folder], check=True)


def free_ports(count):
    for first in range(16817 + os.getpid() % 500 * 10, 30000, 10):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


@contextmanager
def running_cluster(*flags, extra="", second_node=False, beside=None):
    folder = tempfile.mkdtemp(prefix="slurm-")
    settings = {"PORT": free_ports(3), "EXTRA": extra, "SECOND_NODE": "1" * second_node}
    settings["BESIDE"] = beside.folder if beside else ""
    env = os.environ | {f"SLURM_SANDBOX_{name}": str(value) for name, value in settings.items()}
    try:
        up = subprocess.run([SANDBOX, "up", folder, *flags], env=env, capture_output=True, text=True)
        assert up.returncode == 0, f"SLURM did not start: {up.stderr}"
        yield Cluster(folder)
    finally:
        subprocess.run([SANDBOX, "down", folder], capture_output=True)
        shutil.rmtree(folder)


@pytest.fixture
def start_cluster(project, require):
    """The project's commands go to the first cluster that is started."""
    with ExitStack() as clusters:

        def start(*flags, **options):
            needed = ["slurmctld", "slurmd", "munged", *["slurmdbd", "mariadbd"] * len(flags)]
            installed = all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in needed)
            require(installed and os.geteuid() == 0, f"starting SLURM needs root and {', '.join(needed)}")
            cluster = clusters.enter_context(running_cluster(*flags, **options))
            project.env = cluster.env | project.env
            return cluster

        yield start


def submissions(project):
    return [entry for launch in Launch.all(Store(project.root)) for entry in launch.submissions()]


def wrap(project, command, before="", after=""):
    """Put shell lines around one of SLURM's commands, as a site does. Returns the file that logs its calls.

    They have the number of this call in $calls.
    """
    log = project.write(f"site-packages/bin/{command}.calls", "")
    quoted = shlex.quote(str(log))
    counting = f"""calls=$(flock {quoted} sh -c 'date +%s >>"$0"; wc -l <"$0"' {quoted})"""
    lines = ["#!/bin/bash", counting, before, f'{shutil.which(command)} "$@" || exit', after]
    project.write(f"site-packages/bin/{command}", "\n".join(lines)).chmod(0o755)
    project.env["PATH"] = f"{log.parent}:{os.environ['PATH']}"
    return log


def fail_every_fourth_squeue(project):
    failure = 'echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2; exit 1'
    return wrap(project, "squeue", f"((calls % 4)) || {{ {failure}; }}")


def refusal_beyond(limit):
    """Lines for sbatch that refuse, in a site's own words, to queue more jobs than `limit`."""
    return f"""
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "${{@: -1}}")
        queued=$({shutil.which("squeue")} -hr | wc -l)
        ((queued + ${{last:-0}} < {limit})) || {{ echo "Quota exceeded." >&2; exit 1; }}
    """


NOT_FROM_NODES = (
    '[[ -z $ABLATE_ALLOCATED_AT ]] || { echo "sbatch: error: Access/permission denied" >&2; exit 1; }'
)
