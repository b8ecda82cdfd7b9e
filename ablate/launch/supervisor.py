"""Sees one job through: claims it, watches each attempt, and decides whether there is another."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ablate.launch import processes, tracking, worker
from ablate.launch.meter import Meter, gpus_held
from ablate.launch.outcome import Outcome
from ablate.rollout.generators import VLLM, insists_on_vllm, why_not_vllm
from ablate.rollout.vllm.hosted import stop_host
from ablate.scheduling.graph import Job
from ablate.spec.nvidia import listed_ids
from ablate.store.claims import HEARTBEAT_SECONDS, Claim
from ablate.store.files import SCRATCH_SUFFIX, remove
from ablate.store.jobs import JobRecord, modified
from ablate.store.launches import Launch
from ablate.store.study import META, Study
from ablate.store.view import link_run
from ablate.trainers.base import trainer_for
from ablate.trainers.batches import smaller_sizes

POLL_SECONDS = 0.25
# Imports and loading a large model show no progress, and have at least this long.
STARTUP_SECONDS = 120
GATHER_SECONDS = 1800  # of training, beside which the minute that an engine takes to start is small


class Supervisor:
    """Runs jobs, one at a time. Each slot or allocation has one, and it alone answers signals.

    Args:
        stopping: Once this returns True, the job saves what it has and ends.
        slurm_job: The allocation that it runs in.
        deadline: A run saves and stops after its last step that ends before this Unix time.
        on_poll: It is called several times a second while a job runs.

    Example:
        with closing(Supervisor(launch)) as supervisor:
            supervisor.work_on(job)
    """

    def __init__(
        self,
        launch: Launch,
        stopping: Callable[[], bool] = lambda: False,
        slurm_job: str | None = None,
        deadline: float | None = None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._deadline, self._on_poll = deadline, on_poll
        self.was_interrupted = False  # whether a run has stopped for the deadline
        self.launch, self.stopping, self.slurm_job = launch, stopping, slurm_job
        self._start_method = _start_method(launch.order.launcher.worker)
        self._spare: tuple[BaseProcess, Connection] | None = None
        self._gathering_since: float | None = None

    def work_on(self, job: Job, more_to_come: bool = False) -> bool:
        """Run `job` until it ends or a stop is asked for. Return False if someone else has it."""
        claim = job.folder.claims.take(self.slurm_job)
        if claim is None:
            return False
        try:
            # Looked at under the claim, since another command may have just finished or failed it.
            if self._is_due(job):
                self._turn_to(job)
                with tracking.following(job):
                    while self._is_due(job):
                        outcome = self._attempt(job, claim, more_to_come)
                        if outcome is None or outcome.kind != "done":
                            stop_host()  # it may be what went wrong
                        if outcome is None:
                            break
                        self._settle(job, outcome)
            if job.done():
                _show_in_study(job)
        finally:
            claim.release()
        return True

    @property
    def gathers_evaluations(self) -> bool:
        """Whether training should go first for now, so that more checkpoints will share one vLLM engine."""
        return self._gathering_since is not None and time.monotonic() < self._gathering_since + GATHER_SECONDS

    def get_ready(self) -> None:
        """Begin the imports that the next job would wait for."""
        if self._start_method == "fork":
            worker.import_libraries()
            worker.opened(self.launch.path)
        elif self._start_method == "spare" and not (self._spare and self._spare[0].is_alive()):
            theirs, ours = multiprocessing.Pipe(duplex=False)
            arguments = (self.launch.path, theirs, os.getpid())
            process = multiprocessing.get_context("spawn").Process(target=worker.stand_by, args=arguments)
            process.start()
            self._spare = process, ours

    def close(self) -> None:
        stop_host()
        if self._spare:
            self._spare[0].kill()
            self._spare[0].join()
            self._spare = None

    def _turn_to(self, job: Job) -> None:
        """Keep the engine of the evaluations before for another, and free its memory for all else."""
        if job.stage == "evaluate":
            self._gathering_since = None
            return
        stop_host()
        config, setup = job.study.plan.config_of(job.run), job.study.plan.setup_of(job.run)
        on_gpu = config.train.device != "cpu" and bool(listed_ids())
        if self._gathering_since is None and not why_not_vllm(config, "evaluate", on_gpu, setup.has_choices):
            self._gathering_since = time.monotonic()

    def _is_due(self, job: Job) -> bool:
        return not (job.done() or job.folder.ended() or self.stopping() or self.was_interrupted)

    def _attempt(self, job: Job, claim: Claim, more_to_come: bool) -> Outcome | None:
        """Return how one attempt ended, or None if the job was cancelled or is now someone else's."""
        folder = job.folder
        for leftover in (folder.outcome, folder.stop_request, *folder.path.glob(f"**/.*{SCRATCH_SUFFIX}")):
            if leftover.parent != folder.claims.folder:
                remove(leftover)
        folder.hold_reserve()
        folder.set_deadline(self._deadline)
        record = folder.record()
        restarts = [*record.restarts, record.error] if record.error else record.restarts
        folder.update(state="running", error=None, restarts=restarts, attempts=record.attempts + 1)
        meter = Meter(job, gpus_held(self.launch.order.launcher, self.slurm_job))
        child = self._start_worker(job, more_to_come)
        assert child.pid
        family = set()
        try:
            claim.include(child.pid)
            stall = _StallWatch(job, self.launch.order.launcher.stall_minutes)
            renewed = time.monotonic()
            while not _has_ended(child):
                if folder.cancel_request.exists():
                    return None
                if self.stopping():
                    folder.stop_request.touch()
                meter.read()
                self._on_poll()
                cause = stall.cause()
                if cause:
                    return Outcome.killed(cause, folder)
                if time.monotonic() - renewed > HEARTBEAT_SECONDS:
                    renewed = time.monotonic()
                    family = set(processes.descendants(child.pid))  # once it is dead, they cannot be found
                    if not claim.renew():
                        return None
        finally:
            processes.kill_group(child.pid)
            processes.kill(family)
            child.kill()
            child.join()
            folder.free_reserve()
            meter.read(at_end=True)
            if job.stage != "evaluate":
                remove(job.run_folder.staging)
        return Outcome.read(folder) or Outcome.killed(_death(child.exitcode), folder)

    def _start_worker(self, job: Job, more_to_come: bool) -> BaseProcess:
        self.get_ready()
        if self._spare is None:
            context = multiprocessing.get_context("fork" if self._start_method == "fork" else "spawn")
            arguments = (self.launch.path, job.key, os.getpid())
            child: BaseProcess = context.Process(target=worker.attempt, args=arguments)  # type: ignore[attr-defined]
            child.start()
            return child
        (child, orders), self._spare = self._spare, None
        with orders, suppress(OSError):  # a spare that has died counts as a crashed attempt
            orders.send(job.key)
        if more_to_come:
            self.get_ready()
        return child

    def _settle(self, job: Job, outcome: Outcome) -> None:
        """Record the job's state after an attempt. It is pending if there is to be another."""
        folder, record = job.folder, job.folder.record()
        if record.failed_in_rollouts:
            folder.update(failed_in_rollouts=False)
        if outcome.kind == "killed":  # so it could not say so itself
            folder.add_to_log(f"Attempt {record.attempts} ended: {outcome.cause}")
        if outcome.kind == "done" and job.done():
            folder.update(state="done", crashes=0, seconds=outcome.seconds, ended=time.time())
        elif outcome.kind == "interrupted" or (outcome.kind == "killed" and self.stopping()):
            folder.update(state="pending")
            self.was_interrupted = self._deadline is not None
        elif outcome.kind == "killed":
            crashes = 1 if job.reached() > record.reached else record.crashes + 1
            given_up = crashes > self.launch.order.launcher.retries
            error = f"{outcome.cause} ({crashes} times in a row)" if crashes > 1 else outcome.cause
            state = "failed" if given_up else "pending"
            folder.update(state=state, error=error, crashes=crashes, reached=job.reached())
        elif outcome.kind == "no_vllm" and not record.without_vllm:
            folder.update(**_without_vllm(outcome.cause))
        elif outcome.kind == "out_of_memory":
            folder.update(**{"state": "failed", "error": outcome.cause} | _after_out_of_memory(job, record))
        else:
            folder.update(state="diverged" if outcome.kind == "diverged" else "failed", error=outcome.cause)


def _after_out_of_memory(job: Job, record: JobRecord) -> dict[str, Any]:
    plan, used = job.study.plan, job.run_folder.provenance().get("numerics") or {}
    dependence = plan.setup_of(job.run).split_dependence
    config, has_engine = plan.config_of(job.run), job.stage == "train" and used.get("backend") == VLLM
    if not has_engine:
        return smaller_sizes(config, job.stage, record, used, dependence)
    changes = {} if record.failed_in_rollouts else smaller_sizes(config, job.stage, record, used, dependence)
    if changes.get("state") == "pending" or (changes and insists_on_vllm(config)):
        return changes
    if insists_on_vllm(config) or job.run_folder.checkpoints():  # a resume keeps its generator
        return {"error": "out of memory beside vLLM's engine; add --dry_run to see what would fit"}
    return _without_vllm("it leaves too little memory") | {"micro_batch": None, "micro_batch_tokens": None}


def _without_vllm(cause: str) -> dict[str, Any]:
    error = f"vLLM cannot be used: {cause}; generating without it"
    return {"state": "pending", "error": error, "without_vllm": cause}


class _StallWatch:
    """Tells when an attempt has shown no progress for too long."""

    def __init__(self, job: Job, minutes: float | None) -> None:
        self._folder, self._minutes = job.folder, minutes
        trainer = trainer_for(job.study.plan.config_of(job.run))
        self._reports_progress = job.stage != "train" or trainer.can.report_progress
        self._stamp, self._since = self._read_stamp(), time.monotonic()
        self._started = False

    def cause(self) -> str | None:
        stamp = self._read_stamp()
        if stamp != self._stamp:
            self._stamp, self._since, self._started = stamp, time.monotonic(), True
        if self._minutes is None:
            return None
        allowed = max(60 * self._minutes, 0 if self._started else STARTUP_SECONDS)
        is_stalled = time.monotonic() - self._since > allowed
        return f"no progress for {self._minutes:g} minutes" if is_stalled else None

    def _read_stamp(self) -> float:
        return self._folder.progress_stamp() if self._reports_progress else modified(self._folder.log)


def _start_method(asked: str) -> str:
    """Return how an attempt gets a process with the libraries imported.

    `fork` copies this process. That is unsafe where the imports may have touched CUDA, so there a `spare`
    process does them while the job before is still at work. `fresh` starts from nothing.
    """
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    can_fork = sys.platform == "linux" and (devices == "" or version("torch").endswith("+cpu"))
    if asked == "auto" and can_fork:
        return "fork"
    if asked == "fresh" or "," in (devices or ""):  # an attempt divides its GPUs up before any import
        return "fresh"
    return "spare"


def _has_ended(child: BaseProcess) -> bool:
    child.join(POLL_SECONDS)
    return child.exitcode is not None


def _death(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"the process ended with status {exit_code}"
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"the process was killed by {signal.Signals(-exit_code).name}{hint}"


def _show_in_study(job: Job) -> None:
    """Link the new results into the study's folder, as that study is planned now."""
    if (job.study.path / META).exists():
        study = Study.open(job.study.path)
        for run in study.plan.runs:
            if run.id == job.run.id and not study.plan.dry_run:
                link_run(study, run)
