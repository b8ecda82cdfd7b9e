"""What a SLURM allocation executes."""

import signal
from contextlib import closing, suppress
from pathlib import Path

import submitit

from ablate.launch.environment import warning_signal
from ablate.launch.jobs import jobs_of
from ablate.launch.slurm.queue import SlurmUnreachable, slurm
from ablate.launch.supervisor import Supervisor
from ablate.store.launches import Launch
from ablate.store.logs import mask_output


def run_jobs(launch_path: Path, keys: list[str]) -> None:
    """Do those of the jobs that can be done now. Waiting for any other would hold a GPU idle."""
    # submitit's own handler would leave in the middle of a step. These only ask for the next checkpoint.
    received: set[int] = set()
    for number in (warning_signal(), signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda caught, _: received.add(caught))
    mask_output()

    launch, slurm_job = Launch(launch_path), submitit.JobEnvironment().job_id
    supervisor = Supervisor(launch, lambda: bool(received), slurm_job)
    jobs = [job for job in jobs_of(launch.study) if job.key in keys]
    before = sum(job.reached() for job in jobs)
    with closing(supervisor.workers):
        for job in jobs:
            if not received and job.outstanding() and job.readiness() == "ready":
                supervisor.work_on(job, more_to_come=job is not jobs[-1])

    # After SIGTERM, whether the job comes back is SLURM's decision. The others warn of the time limit.
    warned = bool(received) and signal.SIGTERM not in received
    unfinished = any(job.outstanding() for job in jobs)
    if warned and unfinished and sum(job.reached() for job in jobs) > before:
        with suppress(SlurmUnreachable):  # where requeueing is forbidden, the collector resubmits
            slurm("scontrol", "requeue", slurm_job)
