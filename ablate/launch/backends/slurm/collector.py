"""The job that follows all others, without a GPU: it submits what is missing, or else writes the table."""

import os
import signal
import time
from pathlib import Path

from ablate.launch.backends.slurm.commands import PATIENCE_SECONDS, Refusal, says_full
from ablate.launch.backends.slurm.submission import Round
from ablate.launch.environment import warning_signal
from ablate.launch.processes import note_signals
from ablate.launch.session import wrap_up
from ablate.scheduling.scheduler import Scheduler, next_jobs, outstanding
from ablate.store.files import try_json, write_json
from ablate.store.launches import Launch, Submission
from ablate.store.study import Study

POLL_SECONDS = 5


def collect(launch: Launch, entry: Submission) -> bool:
    """Carry the study on, or end it. Return whether this job should be requeued, to try again later."""
    received = note_signals(warning_signal(), signal.SIGTERM)  # at work, it needs only moments more
    scheduler = Scheduler.of(launch)
    while _runs_elsewhere(scheduler):
        if received:
            return signal.SIGTERM not in received
        time.sleep(POLL_SECONDS)
    with launch.turn(wait=True):
        taken = Round(launch, scheduler, PATIENCE_SECONDS, leaving=entry.slurm_job)
        if outstanding(scheduler.look()) and (taken.workers or not _gives_up(launch, scheduler, entry)):
            taken.take()
    if taken.submitted or (outstanding(scheduler.look()) and taken.workers):
        launch.mark_ended([entry.slurm_job])
        return False
    if taken.refusal:
        error = taken.refusal[1]
        launch.note("stalled", f"its last job could submit no more ({error})")
        has_rounds = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < launch.order.launcher.rounds
        if says_full(error) or (has_rounds and not isinstance(error, Refusal)):  # this will pass
            return True
    wrap_up(Study.open(launch.study.path))
    launch.mark_ended([entry.slurm_job])
    return False


def _runs_elsewhere(scheduler: Scheduler) -> bool:
    """Return whether a local command, or another user's, is at work on one of the jobs."""
    holders = (job.folder.claims.holder() for job, state in scheduler.look().items() if state == "running")
    return any(holder and (not holder.slurm_job or holder.user != os.getuid()) for holder in holders)


def _gives_up(launch: Launch, scheduler: Scheduler, entry: Submission) -> bool:
    """Count this round, and fail the jobs if too many in a row have gained nothing.

    A run that is longer than the time limit needs many rounds, so only those count.
    """
    before, progress = try_json(_tally(launch)) or {}, _progress(scheduler)
    is_requeued = before.get("by") == entry.slurm_job
    idle = 0 if progress > before.get("progress", 0) else before.get("idle", 0) + (not is_requeued)
    write_json(_tally(launch), {"progress": progress, "idle": idle, "by": entry.slurm_job})
    if idle <= launch.order.launcher.rounds:
        return False
    error = f"SLURM ended it {idle} times without progress; see the logs in {launch.log_folder()}"
    now = scheduler.look()
    # A run that has only waited for the beginning of another has not had its turn.
    untried = {job for job, state in now.items() if state == "waiting" and job.shares}
    while jobs := [job for job in next_jobs(scheduler.look()) if job not in untried]:
        for job in jobs:
            job.folder.update(state="failed", error=error)
    if not next_jobs(scheduler.look()):
        return True
    write_json(_tally(launch), {"progress": progress, "idle": 0, "by": entry.slurm_job})
    return False


def begin_tally(launch: Launch, scheduler: Scheduler) -> None:
    write_json(_tally(launch), {"progress": _progress(scheduler)})


def _tally(launch: Launch) -> Path:
    return launch.path / "rounds.json"


def _progress(scheduler: Scheduler) -> int:
    return sum(job.reached() for job in scheduler.graph.values())
