"""Runs jobs on this machine. Each slot is a process that takes jobs in turn, and is replaced if it dies.

Run as a module, it is one slot.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from ablate.launch import environment, processes
from ablate.launch.backends.base import Backend, OnPoll
from ablate.launch.devices import require_usable, visible_gpus
from ablate.launch.supervisor import Supervisor
from ablate.scheduling.graph import STAGES, Job
from ablate.scheduling.scheduler import Scheduler, States, next_jobs, outstanding
from ablate.spec.config import Config, TrainConfig
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig, cpu_cores
from ablate.spec.nvidia import VISIBLE
from ablate.store.launches import Launch
from ablate.store.logs import mask_output, open_private
from ablate.store.study import Study

POLL_SECONDS = 0.2
POLL_SECONDS_PER_JOB = 0.005  # watching thousands of jobs must not take a core from them
GRACE_SECONDS = 15  # after Ctrl-C, for running steps to end in a checkpoint
_QUEUE_KEYS = (
    "partition", "account", "qos", "constraint", "timeout_min", "signal_delay_s", "mem_gb", "cpus_per_task",
    "nodes", "setup", "sbatch", "cpu_sbatch", "jobs_per_allocation", "max_array_size", "rounds",
    "srun_args", "wrapper", "python",
)  # fmt: skip


class Local(Backend):
    def validate(self, launcher: LauncherConfig) -> None:
        for key in _QUEUE_KEYS:
            if getattr(launcher, key) != getattr(LauncherConfig(), key):
                raise UserError(
                    f"launcher.{key} has no effect on a local launch; add launcher=slurm, or `extends: slurm`"
                )

    def check_machine(self, study: Study, launcher: LauncherConfig) -> None:
        slots_for(study, launcher)

    def check_gpus(self, study: Study, launcher: LauncherConfig) -> None:
        if any(train.device != "cpu" for train in _train_configs(study)):
            # A slot's last GPUs are its services'.
            slots = [slot.split(",")[: launcher.processes_per_node] for slot in slots_for(study, launcher)]
            require_usable(gpu for gpu in self.gpus(launcher) if any(gpu.id in slot for slot in slots))

    def jobs_at_once(self, launcher: LauncherConfig, configs: list[Config], runs: int) -> int:
        threads = max(config.train.cpu_threads for config in configs)
        try:
            devices = slot_devices(launcher, threads, all(config.train.device == "cpu" for config in configs))
        except UserError:  # the launch is meant for a larger machine
            return launcher.slots or 1
        fitting = len(set(devices)) if devices[0] else cpu_cores() // (threads * launcher.processes_per_node)
        return max(1, min(len(devices), fitting))

    def follow(self, launch: Launch, on_poll: OnPoll) -> None:
        """Keep the slots filled until nothing is left to do. However this ends, no process stays behind."""
        scheduler = Scheduler.of(launch)
        devices = slots_for(launch.study, launch.order.launcher)
        most_deaths = len(devices) * (launch.order.launcher.retries + 1)
        slots: dict[int, Slot] = {}
        deaths = left_before = 0
        try:
            while left := len(outstanding(now := scheduler.look())):
                on_poll(now)
                if left != left_before:  # only deaths without progress count
                    deaths, left_before = 0, left
                dead = [slots.pop(number) for number, slot in list(slots.items()) if slot.has_ended()]
                deaths += len(dead)
                if deaths > most_deaths:
                    _give_up(now, dead[-1])
                    break
                for number in range(min(len(devices), left)):
                    if number not in slots:
                        slots[number] = Slot.start(launch, number, devices)
                time.sleep(POLL_SECONDS + left * POLL_SECONDS_PER_JOB)
        finally:
            _shut_down(launch, list(slots.values()), list(scheduler.graph.values()))
        on_poll(scheduler.look())


BACKEND = Local()


@dataclass
class Slot:
    process: "subprocess.Popen[bytes]"
    log: Path

    @classmethod
    def start(cls, launch: Launch, number: int, devices: list[str]) -> "Slot":
        log = launch.log_folder() / f"slot_{number}.out"
        arguments = [str(launch.path), str(len(devices)), str(os.getpid())]
        with os.fdopen(open_private(log), "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, *arguments],
                env=environment.for_jobs() | {VISIBLE: devices[number]},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # or Ctrl-C would end it before it has saved anything
            )
        return cls(process, log)

    def has_ended(self) -> bool:
        return self.process.poll() is not None


def run_slot(launch: Launch, slots: int, driver: int) -> None:
    """Take the best job that is ready, again and again, until none is left or a stop is asked for."""
    received = processes.note_signals(signal.SIGTERM, signal.SIGINT)
    mask_output()

    def stopping() -> bool:
        return os.getppid() != driver or bool(received) or launch.stop_request.exists()

    scheduler = Scheduler.of(launch)
    with closing(Supervisor(launch, stopping)) as supervisor:
        while not stopping() and (left := len(outstanding(now := scheduler.look()))):
            jobs = next_jobs(now, slots, training_first=supervisor.gathers_evaluations)
            if not any(supervisor.work_on(job, more_to_come=left > 1) for job in jobs):
                supervisor.get_ready()
                time.sleep(POLL_SECONDS + left * POLL_SECONDS_PER_JOB)


def slots_for(study: Study, launcher: LauncherConfig) -> list[str]:
    """Return `CUDA_VISIBLE_DEVICES` for each slot of a study."""
    configs = _train_configs(study)
    threads = max(train.cpu_threads for train in configs)
    slots = slot_devices(launcher, threads, cpu_only=all(train.device == "cpu" for train in configs))
    if not slots[0] and any(train.device == "cuda" for train in configs):
        raise UserError("train.device=cuda, but no GPU is visible; check CUDA_VISIBLE_DEVICES, or use auto")
    return slots


def slot_devices(launcher: LauncherConfig, threads: int, cpu_only: bool = False) -> list[str]:
    """Return `CUDA_VISIBLE_DEVICES` for each slot. `threads` is what one process uses on the CPU."""
    on_cpu = cpu_only or launcher.gpus_per_run == 0
    for_services = any(service.gpus for service in launcher.services.values())
    gpus = [] if on_cpu and not for_services else [gpu.id for gpu in visible_gpus()]
    own = 0 if on_cpu and for_services else launcher.gpus_per_run or launcher.processes_per_node
    each = max(launcher.gpus_of(stage, own) for stage in STAGES)
    if for_services and each > len(gpus):
        raise UserError(
            f"a job and its services need {each} GPUs, but {len(gpus)} are visible; "
            "check CUDA_VISIBLE_DEVICES and launcher.services.NAME.gpus"
        )
    if not gpus and (on_cpu or not launcher.gpus_per_run):
        return [""] * (launcher.slots or max(1, cpu_cores() // (threads * launcher.processes_per_node)))
    if each > len(gpus):
        raise UserError(
            f"launcher.gpus_per_run={each}, but {len(gpus)} GPUs are visible; "
            "check CUDA_VISIBLE_DEVICES, or use launcher.processes with train.device=cpu for CPU processes"
        )
    if own > 1 and any(gpu.is_slice for gpu in visible_gpus()):
        raise UserError(
            f"launcher.gpus_per_run={own}, but NCCL cannot join MIG slices; "
            "set it to 1, or name whole GPUs in CUDA_VISIBLE_DEVICES"
        )
    groups = [",".join(gpus[first : first + each]) for first in range(0, len(gpus) - each + 1, each)]
    return (groups * launcher.runs_per_gpu)[: launcher.slots]


def _train_configs(study: Study) -> list[TrainConfig]:
    one_per_arm = {(run.block, run.arm): run for run in study.plan.runs}.values()
    return [study.plan.config_of(run).train for run in one_per_arm]


def _give_up(now: States, slot: Slot) -> None:
    last_line = slot.log.read_text(errors="replace").strip().rpartition("\n")[2]
    for job in outstanding(now):
        if now[job] != "running":
            job.folder.update(state="failed", error=f"the slots keep dying: {last_line} (see {slot.log})")


def _shut_down(launch: Launch, slots: list[Slot], jobs: list[Job]) -> None:
    """Give the slots time to save their jobs, and then kill them."""
    pids = [slot.process.pid for slot in slots if not slot.has_ended()]
    try:
        with suppress(OSError):
            launch.stop_request.touch()
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and (jobs := [job for job in jobs if _held_by(job, pids)]):
            time.sleep(POLL_SECONDS / 4)
    finally:  # also on a second Ctrl-C
        processes.kill_trees(slot.process.pid for slot in slots if not slot.has_ended())
        for slot in slots:
            slot.process.wait()


def _held_by(job: Job, pids: list[int]) -> bool:
    holder = job.folder.claims.holder()
    return bool(holder and holder.processes[0].pid in pids)


if __name__ == "__main__":
    run_slot(Launch(Path(sys.argv[1])), slots=int(sys.argv[2]), driver=int(sys.argv[3]))
