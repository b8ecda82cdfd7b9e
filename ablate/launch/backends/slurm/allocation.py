"""What an allocation does: its own jobs, then those that have no allocation, and it submits what fits."""

import os
import signal
import time
from collections import Counter
from contextlib import closing, suppress

from ablate.launch.backends.base import QueueUnreachable, release_claims
from ablate.launch.backends.slurm.queue import Queue
from ablate.launch.backends.slurm.scripts import BEGAN, COLLECT, minutes, shape, warning_seconds
from ablate.launch.backends.slurm.submission import Round, related_launches
from ablate.launch.devices import hide_gpus_not_given
from ablate.launch.environment import warning_signal
from ablate.launch.processes import note_signals
from ablate.launch.session import wrap_up
from ablate.launch.supervisor import Supervisor
from ablate.scheduling.graph import Job
from ablate.scheduling.scheduler import Scheduler, States, outstanding
from ablate.store.jobs import modified
from ablate.store.launches import Launch, Submission
from ablate.store.study import Study

# While jobs run, one of a launch's allocations takes a round this often. A young launch moves faster.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 60
LOOK_SECONDS = 10  # short jobs are taken from one look at the graph for this long, or ten times its own cost
PATIENCE_SECONDS = 5  # the GPU waits meanwhile


class Allocation:
    def __init__(self, launch: Launch, entry: Submission) -> None:
        self._launch, self._entry, self._launcher = launch, entry, launch.order.launcher
        self._received = note_signals(warning_signal(), signal.SIGUSR2, signal.SIGTERM)
        self._scheduler = Scheduler.of(launch)
        self._deadline = _end_of(launch, entry) - warning_seconds(self._launcher)
        self._latest: tuple[Job, int] | None = None  # the job that it took last, and how far that was
        self._progressed = False
        self._next_tick = 0.0
        self._takes_smaller = False  # whether it takes jobs that need fewer GPUs than it has

    def work(self) -> bool:
        """Take jobs until none is ready or the time is up. Return whether it should be requeued."""
        hide_gpus_not_given(self._launcher)
        job_id, stopping = self._entry.slurm_job, lambda: bool(self._received)
        with closing(Supervisor(self._launch, stopping, job_id, self._deadline, self._tick)) as supervisor:
            while not self._is_over(supervisor) and (self._take_some(supervisor) or self._finds_no_place()):
                pass
            ran_out = self._is_over(supervisor)
        if signal.SIGTERM in self._received:  # whether it comes back is SLURM's decision
            return False
        if ran_out and self._has_progressed() and self._takeable(self._scheduler.look()):
            self._launch.note("stalled", "a job reached its time limit, and SLURM did not requeue it")
            return True
        self._leave()
        return False

    def _is_over(self, supervisor: Supervisor) -> bool:
        is_late = self._latest is not None and time.time() > self._deadline
        return bool(self._received) or supervisor.was_interrupted or is_late

    def _take_some(self, supervisor: Supervisor) -> bool:
        """Work on what one look at the graph offers, and return whether that was anything."""
        began = time.monotonic()
        jobs, worked = self._takeable(self._scheduler.look()), False
        until = time.monotonic() + max(LOOK_SECONDS, 10 * (time.monotonic() - began))
        for job in jobs:
            if worked and (time.monotonic() > until or self._is_over(supervisor)):
                break
            if not job.done():
                self._progressed, self._latest = self._has_progressed(), (job, job.reached())
                worked |= supervisor.work_on(job, more_to_come=job.stage == "train" or job is not jobs[-1])
        return worked

    def _takeable(self, now: States) -> list[Job]:
        """Return its own jobs that can start, and then those that no allocation was submitted for."""
        me, launches = self._entry, related_launches(self._launch, {job.key for job in outstanding(now)})
        others = [e for launch in launches for e in launch.open_submissions() if e.slurm_job != me.slurm_job]
        covered = {key for entry in others for key in entry.jobs}
        running = [job for job, state in now.items() if state == "running"]
        holders = {job: job.folder.claims.holder() for job in running}
        # One that seems to run may be its own, from before it was requeued.
        left_behind = [job for job, holder in holders.items() if holder and holder.slurm_job == me.slurm_job]
        ready = [*left_behind, *(job for job, state in now.items() if state == "ready")]
        is_awaited = any(me.slurm_job.partition("_")[0] in e.after for e in others if e.stage != COLLECT)
        free = (job for job in ready if job.key not in covered and self._fits(job))
        further = (job for job in free if job.stage == me.stage or not is_awaited)
        return list(dict.fromkeys([*(job for job in ready if job.key in me.jobs), *further]))

    def _fits(self, job: Job) -> bool:
        has, needs = (shape(self._launcher, stage) for stage in (self._entry.stage, job.stage))
        if job.stage == "train" and self._launcher.distributed and self._entry.stage != "train":
            return False  # it may lack the cores
        return has == needs or (self._takes_smaller and has[0] >= needs[0] and has[1] >= needs[1])

    def _finds_no_place(self) -> bool:
        """Submit the smaller jobs. Return True if there is no place for them, so that it takes them."""
        if self._takes_smaller:
            return False
        self._takes_smaller = True
        if not self._takeable(self._scheduler.look()):
            return False
        taken = self._round(wait=True, leaving=True)
        return not (taken and any(entry.stage == "evaluate" for entry in taken.workers))

    def _has_progressed(self) -> bool:
        return self._progressed or bool(self._latest and self._latest[0].reached() > self._latest[1])

    def _tick(self) -> None:
        """Take a round if it is time. Without progress it does not, or two could resubmit each other."""
        if time.monotonic() < self._next_tick:
            return
        self._next_tick = time.monotonic() + 1
        age = time.time() - modified(self._launch.path / "order.json")
        pause = min(LONGEST_PAUSE_SECONDS, max(SHORTEST_PAUSE_SECONDS, age / 10))
        if time.time() - self._launch.last_round() > pause and self._has_progressed():
            self._round(wait=False, leaving=False)

    def _round(self, wait: bool, leaving: bool) -> Round | None:
        launch, job_id = self._launch, self._entry.slurm_job if leaving else None
        with suppress(OSError), launch.turn(wait) as has_turn:  # a full disk is the job's to report
            if has_turn:
                taken = Round(launch, self._scheduler, PATIENCE_SECONDS if leaving else 0, job_id)
                # A job whose allocations keep dying is left to the collector, which counts the rounds.
                tries = Counter(key for entry in launch.submissions() for key in entry.jobs)
                taken.take(left_out={key for key, count in tries.items() if count > self._launcher.rounds})
                return taken
        return None

    def _leave(self) -> None:
        """Hand on what is left. Where no collector could be queued, the last allocation makes the table."""
        launch, me = self._launch, self._entry
        now, entries = self._scheduler.look(), [entry for entry in launch.open_submissions() if entry != me]
        covered = {key for entry in entries for key in entry.jobs}
        has_collector = any(entry.stage == COLLECT for entry in entries)
        has_no_place = any(state == "ready" and job.key not in covered for job, state in now.items())
        if outstanding(now) and (has_no_place or not has_collector) and self._has_progressed():
            taken = self._round(wait=True, leaving=True)
            if taken and taken.refusal and not (taken.workers or taken.has_collector):
                launch.note("stalled", f"its last job could submit no more ({taken.refusal[1]})")
        is_last = launch.open_submissions() == [me]
        if not is_last:  # first, so that of two that leave together one sees that it is the last
            launch.mark_ended([me.slurm_job])
        if is_last or not launch.open_submissions():
            wrap_up(Study.open(launch.study.path))
            launch.mark_ended([me.slurm_job])


def _end_of(launch: Launch, entry: Submission) -> float:
    """Return when SLURM will end this allocation, as a Unix time. The site may have lowered its limit."""
    began = float(os.environ.get(BEGAN) or time.time())
    end = float(os.environ.get("SLURM_JOB_END_TIME") or 0)  # since SLURM 23.02
    if end <= began:
        end = began + 60 * minutes(launch.order.launcher)
        with suppress(QueueUnreachable):
            listed = Queue(patience=0).jobs(None).get(entry.slurm_job)
            end = time.time() + listed.seconds_left if listed and listed.seconds_left else end
    return end


def note_ended_before(launch: Launch, entry: Submission) -> None:
    """Record which of the jobs that this one has waited for were killed, and free what they have claimed."""
    launches = Launch.all(launch.study.store) if entry.after else []

    def awaited(other: Launch) -> list[str]:
        same_cluster = (e.slurm_job for e in other.open_submissions() if e.cluster == entry.cluster)
        return [job for job in same_cluster if job.partition("_")[0] in entry.after]

    launches = list(filter(awaited, launches))
    if not launches:
        return
    running = (job for job, state in Scheduler.of(launch).look().items() if state == "running")
    claims = [job.folder.claims.live() for job in running]
    try:
        Queue(PATIENCE_SECONDS).held(launches)  # somebody may have lifted the dependency
    except QueueUnreachable:
        for other in launches:
            other.mark_ended(awaited(other))
    release_claims(claims, launches, [])
