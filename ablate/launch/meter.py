"""Meters what each attempt at a job takes of the GPUs."""

import os
import time

from ablate.scheduling.graph import Job
from ablate.spec.launcher import LauncherConfig
from ablate.spec.nvidia import VISIBLE
from ablate.store.jobs import Spent

READ_SECONDS, WRITE_SECONDS = 1, 10


def gpus_held(launcher: LauncherConfig, slurm_job: str | None) -> float:
    """Return the GPUs that this slot or allocation keeps from others, whether or not its job uses all."""
    own = len([gpu for gpu in os.environ.get(VISIBLE, "").split(",") if gpu])
    return own * int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if slurm_job else own / launcher.runs_per_gpu


class Meter:
    """Records the time of one attempt, and how much of it would be lost if it ended now."""

    def __init__(self, job: Job, gpus: float) -> None:
        self._job, self._gpus = job, gpus
        self._earlier = job.folder.spent()
        self._began = self._saved = self._read = self._written = time.monotonic()
        self._reached, self._stamp = job.reached(), job.folder.progress_stamp()
        self._start: float | None = None  # how long it took to get to work

    def read(self, at_end: bool = False) -> None:
        now = time.monotonic()
        if not self._gpus or (now - self._read < READ_SECONDS and not at_end):
            return
        self._read = now
        if self._start is None and self._job.folder.progress_stamp() != self._stamp:
            self._start = now - self._began
        reached = self._job.reached()
        if reached > self._reached:
            self._reached, self._saved = reached, now
        if at_end or now - self._written > WRITE_SECONDS:
            self._written = now
            restart = min(self._start or 0, self._saved - self._began) if self._earlier else 0
            attempt = Spent(gpus=self._gpus, seconds=now - self._began, lost=now - self._saved + restart)
            if at_end and self._job.done():
                attempt.lost = restart
            self._job.folder.write_spent([*self._earlier, attempt])
