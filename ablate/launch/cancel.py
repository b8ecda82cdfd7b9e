"""Stops runs, wherever they are executed. Checkpoints stay."""

from ablate.launch.jobs import Job, jobs_of
from ablate.launch.slurm import queue
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.launches import Launch
from ablate.store.study import Study


def cancel_runs(study: Study, runs: list[Run]) -> int:
    """Returns the number of jobs that were stopped. What another arm or launch also needs goes on."""
    if study.plan.standalone:
        raise UserError(f"{study.plan.name} is an imported study, and has no jobs")
    if study.plan.dry_run:
        return 0
    others = [run for run in study.plan.runs if run not in runs]
    wanted_starts = {run.start for run in others}
    ids = {run.id for run in runs}

    def belongs(job: Job) -> bool:
        shared = job.stage != "train" and not job.step
        return job.run.start not in wanted_starts if shared else job.run.id in ids

    jobs = jobs_of(study)
    active = queue.active_submissions(study.store)
    queued = {launch.path for launch, _ in active}
    live = [launch for launch in Launch.all(study.store) if launch.path in queued or launch.driver_alive()]
    elsewhere = {
        job.key for launch in live if launch.order.study != study.path.name for job in jobs_of(launch.study)
    }
    chosen = [job for job in jobs if belongs(job) and job.outstanding() and job.key not in elsewhere]
    for job in chosen:
        job.folder.cancel()  # first, so that a collector does not resubmit what scancel ends

    keys, finished = {job.key for job in chosen}, {job.key for job in jobs if job.done()}
    doomed = [
        entry.slurm_job
        for launch, entry in active
        # An allocation that also holds other work stays, and so does the collector while any is left.
        if (keys & set(entry.jobs) and set(entry.jobs) <= keys | finished)
        or (not others and not entry.jobs and launch.order.study == study.path.name)
    ]
    if doomed:
        queue.slurm("scancel", "--quiet", *doomed)
    return len(chosen)
