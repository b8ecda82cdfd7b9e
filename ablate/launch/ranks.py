"""The processes of one distributed run: a node starts `accelerate launch`, which starts the ranks.

    python -m ablate.launch.ranks node|rank LAUNCH JOB RENDEZVOUS
    python -m ablate.launch.ranks accelerate RENDEZVOUS ARGUMENT ...

They meet through files in the folder RENDEZVOUS. torchrun's own store asks for no password, and listens on
every interface. Neither torchrun nor accelerate takes another, so it is replaced where torch creates it.
"""

import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from ablate.launch import services
from ablate.launch.devices import hide_gpus_not_given
from ablate.launch.distributed import run_ranks
from ablate.launch.extensions import guard_builds
from ablate.launch.processes import die_with
from ablate.launch.worker import run_and_exit
from ablate.scheduling.graph import Job, graph_of
from ablate.store.launches import Launch
from ablate.store.logs import mask_output
from ablate.trainers.base import Killed


def node(launch: Launch, job: Job, rendezvous: Path) -> None:
    """Run this node's services and ranks."""
    hide_gpus_not_given(launch.order.launcher)
    wanted = launch.order.launcher.services_of(job.stage)
    with services.running(wanted, services.take_gpus(wanted), job.folder):
        status = run_ranks(launch, job, rendezvous)
        if status:
            raise Killed(f"a training process ended with status {status}")


def accelerate(rendezvous: Path) -> None:
    """Be `accelerate launch`, with the arguments in `sys.argv`."""
    from accelerate.commands import launch
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    def store(host: str, port: int, nodes: int, is_master: bool, timeout: timedelta, **_: Any) -> Any:
        return _file_store(rendezvous / "nodes", timeout)

    vars(static_tcp_rendezvous)["TCPStore"] = store
    launch.main()


def rank(launch: Launch, job: Job, rendezvous: Path) -> None:
    """Train as one of the run's processes."""
    mask_output()  # for keys that the user's code sets in this process

    from ablate.rollout.runtime import take_device

    # First, or an encoder or a reward model would load onto the GPU of rank 0.
    take_device(job.study.plan.config_of(job.run).train, int(os.environ.get("LOCAL_RANK", 0)))

    guard_builds()

    from ablate.launch.execution import Execution

    def store(host: str, port: int, rank: int, world_size: int, timeout: timedelta, *_: Any) -> Any:
        return _file_store(rendezvous / "ranks", timeout)

    # `torch.distributed.rendezvous` is also the name of a function.
    vars(importlib.import_module("torch.distributed.rendezvous"))["_create_c10d_store"] = store
    Execution(job, launch.order.launcher, launch).train()


def _file_store(path: Path, timeout: timedelta) -> Any:
    from torch.distributed import FileStore

    store = FileStore(str(path), -1)  # with no count of its users, none of them deletes the file
    store.set_timeout(timeout)
    return store


def main() -> None:
    role = sys.argv.pop(1)
    if role == "accelerate":
        accelerate(Path(sys.argv.pop(1)))
        return
    die_with(os.getppid())
    launch_path, key, rendezvous = sys.argv[1:]
    launch = Launch(Path(launch_path))
    job, work = graph_of(launch.study)[key], node if role == "node" else rank
    run_and_exit(job, lambda: work(launch, job, Path(rendezvous)), ends_job=False)


if __name__ == "__main__":
    main()
