"""Asks SLURM what it holds, with one `squeue` for all jobs. `sacct` is absent or late on many sites."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath

from ablate.launch.backends.base import Held, QueueUnreachable
from ablate.launch.backends.slurm.commands import PATIENCE_SECONDS, call, call_once, on_cluster, seconds_in
from ablate.launch.backends.slurm.reasons import explain
from ablate.store.launches import Launch, Submission

# After this long, a script that sbatch was given and that SLURM does not list has not been queued.
UNANSWERED_SECONDS = 600
PUT_OFF_SECONDS = 120  # more than it takes to ask for a job's state and to cancel it


@dataclass(frozen=True)
class Listed:
    state: str
    seconds_left: float | None
    reason: str
    script: str  # the name of its file, without the suffix


@dataclass
class Queue:
    """This user's jobs on each cluster, by their ids. Array elements are listed one by one."""

    patience: float = PATIENCE_SECONDS
    _jobs: dict[tuple[str, ...], dict[str, Listed]] = field(default_factory=dict)

    def jobs(self, cluster: str | None) -> dict[str, Listed]:
        where = tuple(on_cluster(cluster, self.patience)) if cluster else ()
        if where not in self._jobs:
            options = ["--noheader", "--all", "--array", "--format=%i|%T|%L|%r|%o", f"--user={os.getuid()}"]
            lines = call("squeue", *where, *options, patience=self.patience).splitlines()
            rows = (line.split("|", 4) for line in lines if line.count("|") >= 4)
            self._jobs[where] = {
                job.strip(): Listed(state, seconds_in(left), reason, PurePath(script).stem)
                for job, state, left, reason, script in rows
            }
        return self._jobs[where]

    def held(self, launches: Iterable[Launch]) -> list[Held]:
        """Return the launches' submissions that are in the queue, and record that the others have ended."""
        # Read before the queue is, so that a job that is submitted in between is not taken for ended.
        known = [(launch, launch.open_submissions(), launch.unanswered()) for launch in launches]
        held = []
        for launch, entries, unanswered in known:
            for array in unanswered:
                entries += self.adopt(launch, array)
            for entry in entries:
                listed = self.jobs(entry.cluster).get(entry.slurm_job)
                if listed is None:
                    launch.mark_ended([entry.slurm_job])
                    continue
                why = explain(listed.reason) if listed.state == "PENDING" else None
                held.append(Held(launch, entry, is_pending=listed.state == "PENDING", why=why))
        return held

    def adopt(self, launch: Launch, name: str) -> list[Submission]:
        """Record an array whose sbatch gave no answer, if SLURM has queued it all the same."""
        array = launch.array(name)
        if array is None:
            return []
        for cluster in array.clusters:
            job = next((job for job, listed in self.jobs(cluster).items() if listed.script == name), None)
            if job:
                return launch.add_submissions(name, job.partition("_")[0], cluster)
        if time.time() - array.asked > UNANSWERED_SECONDS:
            launch.forget_array(name)
        return []


def cancel_pending(entry: Submission, patience: float = PATIENCE_SECONDS) -> bool:
    """Cancel a job unless it has started, and return whether it was cancelled.

    Its start is put off first, so that it cannot start between the look and the cancelling. Unlike a hold,
    that wears off by itself if this process is killed.
    """
    where = on_cluster(entry.cluster, patience) if entry.cluster else []
    with suppress(QueueUnreachable):  # SLURM refuses this for a job that has started
        call_once(
            "scontrol", *where, "update", f"JobId={entry.slurm_job}", f"StartTime=now+{PUT_OFF_SECONDS}"
        )
    listed = Queue(patience).jobs(entry.cluster).get(entry.slurm_job)
    if listed is None or listed.state != "PENDING":
        return False
    cancel([entry], patience)
    return True


def cancel(entries: Sequence[Submission], patience: float = PATIENCE_SECONDS) -> None:
    """Cancel these jobs. With a filter such as `--state`, scancel would end an element's whole array."""
    for cluster in {entry.cluster for entry in entries}:
        ids = [entry.slurm_job for entry in entries if entry.cluster == cluster]
        try:
            call(
                "scancel",
                *(on_cluster(cluster, patience) if cluster else ()),
                "--quiet",
                *ids,
                patience=patience,
            )
        except QueueUnreachable as error:
            raise QueueUnreachable(f"{error}; the jobs {' '.join(ids)} are still queued") from None
