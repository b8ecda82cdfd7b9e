"""One attempt at a job, in a process of its own, so that no state passes from one job to the next."""

import gc
import importlib
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from ablate.dependencies import watcher
from ablate.dependencies.planned import runs_users_code, watch
from ablate.dependencies.records import Records
from ablate.launch import distributed, services
from ablate.launch.environment import warning_signal
from ablate.launch.outcome import SUSPECT_NOTE, Outcome
from ablate.launch.processes import die_with, note_signals, restore_python_defaults
from ablate.scheduling.graph import Graph, Job, graph_of
from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.spec.secrets import hidden
from ablate.spec.version import __version__
from ablate.store.files import remove
from ablate.store.launches import Launch
from ablate.store.logs import flush_output, mask_output
from ablate.store.study import policy_of
from ablate.tasks.components.suspects import SUSPECTS
from ablate.trainers.base import trainer_for


def attempt(launch_path: Path, key: str, supervisor: int) -> NoReturn:
    """Do the job `key`, write its outcome, and end the process. This is the supervisor's child."""
    with suppress(PermissionError):  # a spare has its own session already
        os.setsid()
    die_with(supervisor)
    # Only the supervisor answers signals: it asks for a checkpoint first.
    ignored = {signal.SIGTERM, signal.SIGUSR2, warning_signal(), signal.SIGCONT}
    note_signals(*ignored)
    restore_python_defaults(ignored)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    launch, graph = opened(launch_path)
    job = graph[key]
    mask_output(job.folder.log)
    run_and_exit(job, lambda: _do(launch, job), ends_job=True)


@cache
def opened(launch_path: Path) -> tuple[Launch, Graph]:
    """Return a launch and its jobs. A large plan is read ahead of time, and once for all forks."""
    launch = Launch(launch_path)
    return launch, graph_of(launch.study)


def _do(launch: Launch, job: Job) -> None:
    number = job.folder.record().attempts
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {job.label}, attempt {number}", flush=True)
    planned_by = job.study.plan.versions["ablate"]
    if planned_by != __version__:
        raise UserError(
            f"ablate {planned_by} planned this job, and {__version__} is installed; run the command again"
        )
    launcher, trains = launch.order.launcher, job.stage == "train"
    spreads_itself = trains and not trainer_for(job.study.plan.config_of(job.run)).can.distribute
    spread = trains and launcher.distributed and not spreads_itself
    # Services listen on loopback, so where a run has several nodes, each starts its own.
    gpus = {} if spread and launcher.nodes > 1 else services.take_gpus(launcher.services_of(job.stage))
    if not (spread or spreads_itself) and os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]

    from ablate.launch.execution import Execution  # only now, since they import torch
    from ablate.rollout.runtime import take_device

    train = job.study.plan.config_of(job.run).train
    is_served = any(service.serves_model for service in launcher.services_of(job.stage).values())
    if not (spread or spreads_itself or is_served):
        take_device(train)
    execution = Execution(job, launcher, launch)
    with execution.services(gpus):
        watch_job(launch, job)  # the services, which have begun, are not watched
        if not spread:
            execution.whole()
            return
        if execution.prepare_training():
            distributed.run_nodes(launch, job)
    execution.finish_training()


def run_and_exit(job: Job, work: Callable[[], None], ends_job: bool) -> NoReturn:
    """Do `work` in the project's folder, and leave word of how it went. No thread can hold up the exit.

    Unless it `ends_job`, the process is one of several, and leaves word only of a failure.
    """
    outcome, began = Outcome(kind="done") if ends_job else None, time.monotonic()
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


def watch_job(launch: Launch, job: Job) -> None:
    """Record what this process uses, if the job runs the user's code. Call it in the project's folder."""
    plan, store = job.study.plan, job.study.store
    if job.stage == "evaluate":
        # Its cells take their journals from this one. Each has only its own benchmark in its id.
        journal = job.folder.path / ".journal"
        remove(journal)
        setups = [plan.setup_of(run) for run, _ in job.cells]
        planned = [{k: v for k, v in s.eval_inputs.items() if not k.startswith("data:")} for s in setups]
    else:
        journal = Records(store).journal(job.run.id if job.stage == "train" else policy_of(job.run, 0))
        planned = [plan.setup_of(job.run).inputs]
    if launch.variables.exists() and any(map(runs_users_code, planned)):
        watch(store, journal, launch.variables, planned, launch.snapshot)


def stand_by(launch_path: Path, orders: Connection, supervisor: int) -> None:
    """Import the libraries, and then wait for the key of a job to attempt."""
    os.setsid()  # at once, or a signal to the slot's group would end it in the middle of its imports
    die_with(supervisor)
    import_libraries()
    opened(launch_path)
    with suppress(EOFError):
        attempt(launch_path, orders.recv(), supervisor)


@cache
def import_libraries() -> None:
    """Import ahead of time all that a job needs."""
    gc.disable()  # what the imports create lives as long as the process
    for module in ("launch.execution", "trainers.trl.grpo"):
        importlib.import_module(f"ablate.{module}")
    from accelerate.utils import extract_model_from_parallel
    from torch.nn import Identity
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # What each job would otherwise do on its way: import DeepSpeed, and compile a thousand patterns.
    extract_model_from_parallel(Identity())
    get_checkpoint_conversion_mapping("llama")
    gc.freeze()
    gc.enable()
