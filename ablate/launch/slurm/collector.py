"""The last job of a round. It has no GPU: it resubmits what is missing, or else writes the table."""

import time
from pathlib import Path

import submitit

from ablate.launch.jobs import Job, jobs_of
from ablate.launch.slurm import queue
from ablate.launch.slurm.submission import submit_missing
from ablate.launch.wrap_up import wrap_up
from ablate.store.launches import Launch
from ablate.store.logs import mask_output
from ablate.store.study import Study

POLL_SECONDS = 5


def collect(launch_path: Path, idle_rounds: int, progress_before: int) -> None:
    mask_output()
    launch = Launch(launch_path)
    jobs = jobs_of(launch.study, launch.order.train)
    queue.release_ended(launch.study)
    while any((holder := job.folder.claims.holder()) and not holder.slurm_job for job in jobs):
        time.sleep(POLL_SECONDS)  # a local command is at work on one of them

    # A run that is longer than the time limit needs many rounds, so only those that gain nothing count.
    idle_rounds = 0 if progress_of(jobs) > progress_before else idle_rounds + 1
    missing = [job for job in jobs if job.outstanding()]
    if missing and idle_rounds <= launch.order.launcher.rounds:
        submit_missing(launch, idle_rounds, submitter=submitit.JobEnvironment().job_id)
        return
    error = f"SLURM ended it {idle_rounds} times without progress; see the logs in {launch.submitit}"
    for job in missing:
        if job.state() == "pending" and job.readiness() == "ready":
            job.folder.update(state="failed", error=error)
    wrap_up(Study.open(launch.study.path))


def progress_of(jobs: list[Job]) -> int:
    return sum(job.reached() for job in jobs)
