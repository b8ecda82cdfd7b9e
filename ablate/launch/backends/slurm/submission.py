"""Submits the jobs that are missing, as far as they fit. The command does so first, and then its jobs."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from ablate.launch.backends.base import QueueUnreachable, release_claims
from ablate.launch.backends.slurm import queue
from ablate.launch.backends.slurm.commands import Refusal, says_full
from ablate.launch.backends.slurm.sbatch import Sbatch
from ablate.launch.backends.slurm.scripts import COLLECT, script
from ablate.launch.backends.slurm.site import Site
from ablate.scheduling.graph import STAGES, Job, graph_of
from ablate.scheduling.scheduler import Scheduler, States, outstanding
from ablate.spec.launcher import LauncherConfig, require_one_line
from ablate.store.files import write_text
from ablate.store.launches import Launch, Submission
from ablate.store.study import Study

LIMIT_TRUSTED_SECONDS = 1800  # a refusal may come from a limit that the user's whole group shares

Allocations = list[list[str]]  # the keys of the jobs that each begins with


@dataclass
class Round:
    """One look at the queue, and the submissions that follow from it. Hold the launch's `turn` for it.

    Args:
        leaving: The allocation that takes this round and is about to end.
    """

    launch: Launch
    scheduler: Scheduler
    patience: float
    leaving: str | None = None
    submitted: list[Submission] = field(default_factory=list)
    refusal: tuple[str, QueueUnreachable] | None = None  # the first stage that did not fit, and why
    was_full: bool = False  # whether the collector fitted only in the place of another job
    _in_queue: int | None = None  # all of the user's jobs
    _pending: set[str] = field(default_factory=set)
    _of_other_studies: list[Submission] = field(default_factory=list)

    @cached_property
    def site(self) -> Site:
        return Site.of(self.launch)

    @cached_property
    def _queue(self) -> queue.Queue:
        return queue.Queue(self.patience)

    @cached_property
    def _unfinished(self) -> list[Job]:
        return [job for job, state in self.scheduler.look().items() if state != "done"]

    @cached_property
    def launches(self) -> list[Launch]:
        return related_launches(self.launch, {job.key for job in self._unfinished})

    @cached_property
    def held(self) -> list[Submission]:
        """The submissions that work on this launch's jobs. If SLURM does not answer, the records tell."""
        claims = [job.folder.claims.live() for job in self._unfinished]
        listed = []
        with suppress(QueueUnreachable):
            listed = self._queue.held(self.launches)
            self._in_queue = len(self._queue.jobs(self.site.cluster))
        release_claims(claims, self.launches, listed)
        self._pending = {held.entry.slurm_job for held in listed if held.is_pending}
        keys, holders = {job.key for job in self._unfinished}, {c.holder.slurm_job for c in claims if c}
        found = self.launch.open_submissions()
        for other in self.launches[1:]:
            workers = [entry for entry in other.open_submissions() if entry.stage != COLLECT]
            if other.order.study != self.launch.order.study:
                workers = [e for e in workers if keys & set(e.jobs) or e.slurm_job in holders]
                self._of_other_studies += workers
            found += workers
        return [entry for entry in found if entry.slurm_job != self.leaving]

    @property
    def workers(self) -> list[Submission]:
        return [entry for entry in (*self.held, *self.submitted) if entry.stage != COLLECT]

    @property
    def has_collector(self) -> bool:
        return any(entry.stage == COLLECT for entry in (*self.held, *self.submitted))

    def take(self, left_out: Collection[str] = ()) -> None:
        """Submit allocations for the jobs that have none, and a collector if there is none."""
        covered = {key for entry in self.workers for key in entry.jobs}
        now, launcher = self.scheduler.look(), self.launch.order.launcher
        warm_starts = {job.key for job in outstanding(now) if job.stage == "warm_start"}
        due = [job for job in submittable(now) if job.key not in covered and job.key not in left_out]
        for stage in STAGES:
            starting = [entry for entry in self.workers if warm_starts & set(entry.jobs)]
            if warm_starts and not starting and stage != "warm_start":
                due = [job for job in due if now[job] == "ready"]
            before = [] if stage == "warm_start" else starting
            in_slots = sum(e not in before and e not in self._of_other_studies for e in self.workers)
            free = launcher.slots and max(0, launcher.slots - in_slots)
            self._fill(stage, allocations_of(due, stage, launcher)[:free], before)
        if outstanding(now) and not self.has_collector and (self.workers or not self.refusal):
            self._add_collector()
        self.site.keep(self.launch)
        if self.submitted:
            self.launch.note("stalled", None)

    def _fill(self, stage: str, waiting: Allocations, before: list[Submission]) -> None:
        """Submit as many as SLURM takes. It refuses an array as a whole, so that is halved until it fits."""
        size = self.launch.order.launcher.max_array_size or self.site.max_array_size
        while waiting and not self.refusal:
            size = min(size, len(waiting), self._room() - (not self.has_collector and bool(self.workers)))
            if size < 1:
                self.refusal = stage, Refusal(f"too many jobs; the limit is {self.site.most_jobs}")
                return
            try:
                self._submit(stage, waiting[:size], before)
                waiting = waiting[size:]
            except QueueUnreachable as error:
                if size > 1 and isinstance(error, Refusal):
                    size //= 2
                    continue
                self.refusal = stage, error
                self._learn(error)

    def _room(self) -> int:
        site = self.site
        is_stale = time.time() - site.refused_at > LIMIT_TRUSTED_SECONDS
        if site.most_jobs is None or self._in_queue is None or is_stale:
            return 10**9
        return max(site.most_jobs - self._in_queue, 0 if self.workers else 1)  # only SLURM may stall a study

    def _learn(self, error: QueueUnreachable) -> None:
        if says_full(error) and self._in_queue:
            self.site.most_jobs, self.site.refused_at = self._in_queue, time.time()

    def _add_collector(self) -> None:
        """Submit the job that follows all others. In a full queue it takes the place of a pending one."""
        for may_displace in (True, False):
            try:
                self._submit(COLLECT, [[]], self.workers)
                self.was_full = not may_displace
                return
            except QueueUnreachable as error:
                self._learn(error)
                is_full = says_full(error) or (isinstance(error, Refusal) and self.submitted)
                if not (may_displace and is_full and self._displace_one()):
                    self.refusal = self.refusal or (COLLECT, error)
                    return

    def _displace_one(self) -> bool:
        own = {entry.slurm_job for entry in self.launch.submissions()}
        pending = [e for e in self.workers if e in self.submitted or e.slurm_job in self._pending & own]
        if len(self.workers) < 2 or not pending:
            return False
        last = pending[-1]  # if this one has started, so have the others
        with suppress(QueueUnreachable):
            if queue.cancel_pending(last, self.patience):
                queue.Queue(self.patience).held([self.launch])
        if last in self.launch.open_submissions():
            return False
        (self.submitted if last in self.submitted else self.held).remove(last)
        self._in_queue = self._in_queue and self._in_queue - 1
        return True

    def _submit(self, stage: str, allocations: Allocations, before: list[Submission]) -> None:
        after = dict.fromkeys(e.slurm_job.partition("_")[0] for e in before if e.cluster == self.site.cluster)
        entries = Sbatch(self.launch, self.site, self.patience).submit(stage, allocations, list(after))
        self.submitted += entries
        if self._in_queue is not None:
            self._in_queue += len(entries)


def submittable(now: States) -> list[Job]:
    """Return the jobs that could start once the warm starts have ended.

    An evaluation is left to the allocation that makes its checkpoint, or submitted once that exists. So is a
    run that goes on from another one's steps.
    """
    trains = any(job.stage == "train" for job in outstanding(now))

    def follows_warm_start(job: Job) -> bool:
        return not (job.waits_for or job.shares) and (job.stage == "train" or not (trains or job.step))

    ready = (
        job
        for job, state in now.items()
        if state == "ready" or (state == "waiting" and follows_warm_start(job))
    )
    return [job for job in ready if job.wanted]


def allocations_of(jobs: list[Job], stage: str, launcher: LauncherConfig) -> Allocations:
    keys, each = [job.key for job in jobs if job.stage == stage], launcher.jobs_per_allocation
    return [keys[first : first + each] for first in range(0, len(keys), each)]


def related_launches(launch: Launch, keys: set[str]) -> list[Launch]:
    """Return the launch, and those of other commands that are queued and have some of these jobs too."""
    others = (other for other in Launch.all(launch.study.store) if other.path != launch.path)
    return [launch, *(other for other in others if other.open_submissions() and keys & _keys_of(other.path))]


@lru_cache(maxsize=64)
def _keys_of(path: Path) -> frozenset[str]:
    launch = Launch(path)
    return frozenset(key for key, job in graph_of(launch.study, launch.order.train).items() if job.wanted)


def write_scripts(study: Study, launcher: LauncherConfig) -> Path:
    """Write a script of each kind that launching would submit, for reading, and return their folder."""
    require_one_line("root", str(study.store.root))
    folder, logs = study.path / "sbatch", study.store.launches / "LAUNCH" / "logs"
    for stale in folder.glob("*.sh"):
        stale.unlink()
    missing = [
        job for job, state in Scheduler.of_study(study).look().items() if state not in ("done", "spare")
    ]
    site = Site.unasked()

    def sizes() -> Iterator[tuple[str, int]]:
        most = launcher.max_array_size or site.max_array_size
        for stage in STAGES:
            count = len(allocations_of(missing, stage, launcher)[: launcher.slots])
            yield from ((stage, min(most, count - first)) for first in range(0, count, most))
        yield COLLECT, 1

    names: list[str] = []
    for number, (stage, size) in enumerate(sizes(), 1):
        after = [name for name in names if stage == COLLECT or (stage == "train" and "warm_start" in name)]
        names.append(f"{number}_{stage}")
        words = [str(study.path), "LAUNCH", names[-1]]
        write_text(
            folder / f"{names[-1]}.sh",
            script(launcher, site, study.path.name, stage, after, words, logs, size),
        )
    return folder
