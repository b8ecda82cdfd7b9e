"""The local launcher. Each slot is a submitit job that takes work in turn, and is replaced if it dies."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import dropwhile, islice
from pathlib import Path

import submitit

from ablate.launch import environment, processes
from ablate.launch.devices import slot_devices
from ablate.launch.jobs import Job, jobs_of
from ablate.launch.supervisor import Supervisor
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.store.claims import Process
from ablate.store.launches import Launch
from ablate.store.logs import mask_output, private_mode
from ablate.store.study import Study

POLL_SECONDS = 0.2
POLL_SECONDS_PER_JOB = 0.005  # watching thousands of jobs must not take a core from them
GRACE_SECONDS = 15  # after Ctrl-C, for running steps to end in a checkpoint
NO_TIME_LIMIT_MINUTES = 10**7


def slots_for(study: Study, launcher: LauncherConfig) -> list[str]:
    configs = [
        study.plan.config_of(run).train for run in {(r.block, r.arm): r for r in study.plan.runs}.values()
    ]
    threads = max(train.cpu_threads for train in configs)
    slots = slot_devices(launcher, threads, cpu_only=all(train.device == "cpu" for train in configs))
    if not slots[0] and any(train.device == "cuda" for train in configs):
        raise UserError("train.device=cuda, but no GPU is visible; check CUDA_VISIBLE_DEVICES, or use auto")
    return slots


def drive(launch: Launch, on_poll: Callable[[], None]) -> None:
    """Keep the slots filled until nothing is left to do. However this ends, it leaves no process behind."""
    launch.set_driver(os.getpid())
    jobs = jobs_of(launch.study, launch.order.train)
    devices = slots_for(launch.study, launch.order.launcher)
    launch.submitit.mkdir(private_mode(launch.path), exist_ok=True)
    executor = submitit.LocalExecutor(launch.submitit)
    executor.update_parameters(timeout_min=NO_TIME_LIMIT_MINUTES, stderr_to_stdout=True)
    slots: dict[int, submitit.Job[None]] = {}
    deaths, left_before = 0, len(jobs)
    try:
        while jobs := [job for job in jobs if job.outstanding()]:
            deaths, left_before = deaths * (len(jobs) == left_before), len(jobs)
            for number, slot in list(slots.items()):
                if slot.done():
                    del slots[number]
                    deaths += 1
                    if deaths > len(devices) * (launch.order.launcher.retries + 1):
                        _give_up(jobs, slot)
                        return
            for number in range(min(len(devices), len(jobs))):
                if number not in slots:
                    with _slot_environment():
                        slots[number] = executor.submit(run_slot, launch.path, devices[number], len(devices))
            on_poll()
            time.sleep(POLL_SECONDS + len(jobs) * POLL_SECONDS_PER_JOB)
    finally:
        _shut_down(launch, list(slots.values()))


def run_slot(launch_path: Path, devices: str, slots: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = devices  # submitit has overwritten it
    launch, controller = Launch(launch_path), os.getppid()
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    signal.signal(signal.SIGINT, lambda *_: None)  # multiprocessing unblocks it when it first spawns
    mask_output()

    def stopping() -> bool:
        orphaned = os.getppid() != controller or not launch.driver_alive()
        return orphaned or bool(terminated) or launch.stop_request.exists()

    supervisor = Supervisor(launch, stopping)
    jobs = jobs_of(launch.study, launch.order.train)
    with closing(supervisor.workers):
        while not stopping() and (jobs := list(dropwhile(lambda job: not job.outstanding(), jobs))):
            free = (
                job
                for job in in_turn(jobs, slots)
                if job.wanted and job.state() == "pending" and job.readiness() == "ready"
            )
            if not any(supervisor.work_on(job, more_to_come=len(jobs) > 1) for job in free):
                supervisor.workers.get_ready()
                time.sleep(POLL_SECONDS)


def in_turn(jobs: list[Job], slots: int) -> list[Job]:
    """Towards the end all training goes first, so that evaluations are left to fill the idle slots."""
    training = (job for job in jobs if job.stage != "evaluate" and job.outstanding())
    ending = slots > 1 and not any(islice(training, 3 * slots, None))
    return sorted(jobs, key=lambda job: job.stage == "evaluate") if ending else jobs


@contextmanager
def _slot_environment() -> Iterator[None]:
    """A slot starts deaf to Ctrl-C, on which submitit would kill it before it has saved anything."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with environment.replaced(environment.for_jobs()):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _give_up(jobs: list[Job], slot: "submitit.Job[None]") -> None:
    last_line = (slot.stdout() or "").strip().rpartition("\n")[2]
    for job in jobs:
        if job.state() == "pending":
            job.folder.update(
                state="failed", error=f"the slots keep dying: {last_line} (see {slot.paths.stdout})"
            )


def _shut_down(launch: Launch, slots: list["submitit.Job[None]"]) -> None:
    controllers = [Process.of(int(slot.job_id)) for slot in slots if not slot.done()]
    try:
        with suppress(OSError):
            launch.stop_request.touch()
        busy = jobs_of(launch.study)
        deadline = time.monotonic() + GRACE_SECONDS
        mine = {process.pid for c in controllers for process in processes.descendants(c.pid)}
        while time.monotonic() < deadline and (busy := [job for job in busy if _held_by(job, mine)]):
            time.sleep(POLL_SECONDS / 4)
    finally:  # also on a second Ctrl-C
        processes.kill_trees(controller.pid for controller in controllers if controller.alive())


def _held_by(job: Job, pids: set[int]) -> bool:
    holder = job.folder.claims.holder()
    return bool(holder and holder.processes[0].pid in pids)
