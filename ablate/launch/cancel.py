"""Stops runs, wherever they are executed. Checkpoints stay."""

from collections import defaultdict

from ablate.launch.backends.base import Backend, active_submissions, backend_for, live_launches
from ablate.scheduling.graph import Job, graph_of
from ablate.scheduling.scheduler import Scheduler, States, outstanding
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.launches import Submission
from ablate.store.study import Study


def cancel_runs(study: Study, runs: list[Run]) -> tuple[int, list[str]]:
    """Stop the jobs of `runs` that nothing else needs. Return how many, and the studies that keep any."""
    if study.plan.standalone:
        raise UserError(f"{study.plan.name} is an imported study, and has no jobs")
    if study.plan.dry_run:
        return 0, []
    others = [run for run in study.plan.runs if run not in runs]
    wanted_starts = {run.start for run in others}
    ids = {run.id for run in runs}

    def belongs(job: Job) -> bool:
        shared = job.stage != "train" and not job.step
        return job.run.start not in wanted_starts if shared else job.run.id in ids

    now = Scheduler.of_study(study).look()
    active = active_submissions(study.store)
    live = live_launches(study.store, active)
    for launch in live if not others else ():
        if launch.order.study == study.path.name:
            launch.cancelled.touch()
    sharing = [one for one in live if one.order.study != study.path.name and not one.cancelled.exists()]
    of_other_studies = {key: launch.order.study for launch in sharing for key in graph_of(launch.study)}
    kept_for = {of_other_studies[j.key] for j in outstanding(now) if belongs(j) and j.key in of_other_studies}
    ours = {job for job in now if belongs(job) and job.key not in of_other_studies}
    chosen = [job for job in outstanding(now) if job in ours]
    # A look that is just ending must not start the next seeds.
    spare = [job for job in ours if chosen and now[job] == "spare" and job.stage == "train"]
    for job in (*chosen, *(job for job in spare if not job.done())):
        job.folder.cancel()  # first, so that a collector does not resubmit what the queue ends

    keys = {job.key for job in chosen}
    over = keys | {job.key for job, state in now.items() if state == "done"}
    doomed: dict[Backend, list[Submission]] = defaultdict(list)
    for held in active:
        # An allocation that also holds other work stays, and so does one that no collector would replace.
        first = set(held.entry.jobs)
        is_followed = any(one.launch.path == held.launch.path and not one.entry.jobs for one in active)
        has_no_other_work = keys & first and first <= over and (is_followed or held.launch.cancelled.exists())
        is_idle = (
            not others and held.launch.order.study == study.path.name and not first & of_other_studies.keys()
        )
        if (has_no_other_work and not _is_at_other_work(held.entry, now, keys)) or is_idle:
            doomed[backend_for(held.launch.order.launcher)].append(held.entry)
    for backend, submissions in doomed.items():
        backend.cancel(submissions)
    return len(chosen), sorted(kept_for)


def _is_at_other_work(entry: Submission, now: States, cancelled: set[str]) -> bool:
    """Return whether an allocation has taken on a job that goes on."""
    running = (job for job, state in now.items() if state == "running" and job.key not in cancelled)
    return any(
        (holder := job.folder.claims.holder()) and holder.slurm_job == entry.slurm_job for job in running
    )
