"""What the commands say of runs that train their beginning once."""

from collections.abc import Collection

from ablate.report.units import counted
from ablate.scheduling.graph import Job
from ablate.scheduling.scheduler import OUTSTANDING, Scheduler, States, outstanding
from ablate.scheduling.sharing import leaders
from ablate.store.study import Study


def saving_lines(study: Study, train: Collection[str] | None) -> list[str]:
    """Return what a launch says of the steps that its runs will share, if there are any."""
    now = _states(study, train)
    todo, awaited = [job for job in outstanding(now) if job.stage == "train"], _awaited(now)
    got = (
        awaited[job][1] if job in awaited else max(job.run_folder.offered_steps(), default=0) for job in todo
    )
    shared = [step for step in got if step]
    if not shared:
        return []
    steps = sum((job.run.steps or 0) - job.run_folder.last_saved_step() for job in todo)
    return [
        f"{counted(len(shared), 'run')} will share the first steps of another run: {steps - sum(shared):,} "
        f"steps in place of {steps:,}."
    ]


def sharing_notes(study: Study) -> dict[str, str]:
    """Return by a run's id which beginning it waits for, or has got."""
    now, labels = _states(study, None), {run.id: run.label for run in study.plan.runs}
    notes = {
        job.run.id: f"waits for step {step} of {leader.run.label}"
        for job, (leader, step) in _awaited(now).items()
    }
    for job in now:
        if shared := job.shares and job.run_folder.provenance().get("shared"):
            notes[job.run.id] = f"steps 1 to {shared['step']} from {labels.get(shared['run'], shared['run'])}"
    return notes


def _states(study: Study, train: Collection[str] | None) -> States:
    if study.plan.standalone or not leaders(study.plan, study.plan.runs):
        return {}
    return Scheduler.of_study(study, train).look()


def _awaited(now: States) -> dict[Job, tuple[Job, int]]:
    """Return for each waiting job the longest beginning that is still to come, and who will train it."""
    coming = {job.key: job for job, state in now.items() if state in OUTSTANDING}
    found: dict[Job, tuple[Job, int]] = {}
    for job in (job for job, state in now.items() if state == "waiting"):
        share = next((share for share in job.shares if share.maker in coming and not share.exists()), None)
        if share:
            leader = coming[share.maker]
            first, step = found.get(leader, (leader, 0))  # it may wait for the same steps
            found[job] = first if step >= share.step else leader, share.step
    return found
