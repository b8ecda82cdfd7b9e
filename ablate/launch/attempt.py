"""One attempt at a job, in a process of its own, so that no state passes from one job to the next.

Run as a module, it is one node or one rank of a run on several processes.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ablate.dependencies import watcher
from ablate.launch import distributed, services
from ablate.launch.environment import warning_signal
from ablate.launch.jobs import Job, jobs_of
from ablate.launch.outcome import SUSPECT_NOTE, Outcome
from ablate.launch.processes import die_with, restore_python_defaults
from ablate.launch.watching import watch_job
from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.spec.secrets import hidden
from ablate.spec.version import __version__
from ablate.store.launches import Launch
from ablate.store.logs import flush_output, mask_output
from ablate.tasks.components.suspects import SUSPECTS
from ablate.trainers.base import Killed


def attempt(launch_path: Path, key: str, supervisor: int) -> NoReturn:
    """The entry point of the supervisor's child."""
    with suppress(PermissionError):  # a spare has its own session already
        os.setsid()
    die_with(supervisor)
    # Only the supervisor answers signals: it asks for a checkpoint first.
    ignored = {signal.SIGTERM, signal.SIGUSR2, warning_signal(), signal.SIGCONT}
    for number in ignored:
        signal.signal(number, lambda *_: None)
    restore_python_defaults(ignored)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    launch, job = _find(launch_path, key)
    mask_output(job.folder.log)
    _report(job, lambda: _lead(launch, job), final=True)


def _lead(launch: Launch, job: Job) -> None:
    print(
        f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {job.label}, attempt {job.folder.record().attempts}",
        flush=True,
    )
    if (planned := job.study.plan.versions["ablate"]) != __version__:
        raise UserError(
            f"ablate {planned} planned this job, and {__version__} is installed; run the command again"
        )
    launcher = launch.order.launcher
    scripted = job.stage == "train" and job.study.plan.config_of(job.run).train.command
    spread = job.stage == "train" and launcher.distributed and not scripted
    # Services listen on loopback, so where a run has several nodes, each starts its own.
    gpus = {} if spread and launcher.nodes > 1 else services.take_gpus(launcher.services_of(job.stage))
    if not (spread or scripted) and (devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices.split(",")[0]

    from ablate.launch.execute import Execution

    execution = Execution(job, launcher, launch)
    with execution.services(gpus):
        watch_job(launch, job)  # the services, which have begun, are not watched
        if not spread:
            execution.whole()
            return
        if execution.prepare_training():
            distributed.run_nodes(launch, job)
    execution.finish_training()


def _node(launch: Launch, job: Job, rendezvous: Path) -> None:
    wanted = launch.order.launcher.services_of(job.stage)
    with services.running(wanted, services.take_gpus(wanted), job.folder):
        if status := distributed.run_ranks(launch, job, rendezvous):
            raise Killed(f"a training process ended with status {status}")


def _rank(launch: Launch, job: Job, rendezvous: Path) -> None:
    mask_output()  # for keys that the user's code sets in this process

    from ablate.launch.execute import Execution
    from ablate.launch.ranks import meet_in

    meet_in(rendezvous)
    Execution(job, launch.order.launcher, launch).train()


def _find(launch_path: Path, key: str) -> tuple[Launch, Job]:
    launch = Launch(launch_path)
    return launch, next(job for job in jobs_of(launch.study) if job.key == key)


def _report(job: Job, work: Callable[[], None], final: bool) -> NoReturn:
    """Do `work` in the project's folder, and leave word of how it went. No thread can hold up the exit."""
    outcome, began = Outcome(kind="done") if final else None, time.monotonic()
    try:
        project = Path(job.study.plan.project or ".")
        os.chdir(project)
        usercode.import_from(project)
        SUSPECTS.keep_note(job.folder.path / SUSPECT_NOTE)
        work()
    except BaseException as error:
        outcome = Outcome.of(error, job.folder)
        job.folder.free_reserve()
        with suppress(OSError):
            print(outcome.cause if outcome.kind == "interrupted" else traceback.format_exc(), flush=True)
    watcher.finish()
    with suppress(OSError):
        if outcome:
            outcome.seconds = time.monotonic() - began
            outcome.cause = hidden(outcome.cause)
            outcome.write(job.folder)
    flush_output()
    os._exit(0 if outcome is None or outcome.kind in ("done", "interrupted") else 1)


def main(role: str, launch_path: str, key: str, rendezvous: str) -> None:
    die_with(os.getppid())
    launch, job = _find(Path(launch_path), key)
    if role == "node":
        _report(job, lambda: _node(launch, job, Path(rendezvous)), final=False)
    _report(job, lambda: _rank(launch, job, Path(rendezvous)), final=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
