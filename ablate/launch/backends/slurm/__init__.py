"""Runs jobs on SLURM. The command submits what fits, and from then on the jobs carry the study on."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ablate.launch.backends.base import Backend, Held, OnPoll, QueueUnreachable, release_claims
from ablate.launch.backends.slurm import queue, scripts, submission
from ablate.launch.backends.slurm.commands import PATIENCE_SECONDS, Refusal, says_full
from ablate.launch.backends.slurm.reasons import needs_the_user
from ablate.launch.backends.slurm.sbatch import Sbatch, refused
from ablate.launch.backends.slurm.site import ask_site
from ablate.launch.devices import Gpu
from ablate.scheduling.graph import STAGES
from ablate.scheduling.scheduler import Scheduler, outstanding
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.store.launches import Launch, Submission
from ablate.store.study import Study

FILE_POLL_SECONDS = 1
FILE_POLL_SECONDS_PER_JOB = 0.005  # a login node is shared
# So is the controller. Jobs record their own end, so it is asked only about killed and stuck ones.
FIRST_QUEUE_POLL_SECONDS, LAST_QUEUE_POLL_SECONDS = 8.0, 60.0


class Slurm(Backend):
    has_queue = True

    def validate(self, launcher: LauncherConfig) -> None:
        if launcher.runs_per_gpu > 1:
            raise UserError(
                "launcher.runs_per_gpu is for local GPUs; on SLURM, see launcher.jobs_per_allocation"
            )
        scripts.check_options(launcher)

    def check_machine(self, study: Study, launcher: LauncherConfig) -> None:
        root = str(study.store.root)
        for character in "%\\":  # SLURM reads the path of a job's log as a pattern
            if character in root:
                raise UserError(
                    f"jobs cannot keep logs under {root}, which has {character} in it; give another root="
                )
        if not all(map(shutil.which, ("sbatch", "squeue", "scontrol"))):
            raise UserError(
                "launcher=slurm, but sbatch is not on PATH; run this on the cluster, or use launcher=local"
            )

    def gpus(self, launcher: LauncherConfig) -> list[Gpu]:
        return [] if launcher.gpus_per_run == 0 else [Gpu("0")]

    def write_scripts(self, study: Study, launcher: LauncherConfig) -> Path:
        return submission.write_scripts(study, launcher)

    def submit(self, launch: Launch) -> None:
        from ablate.launch.backends.slurm.collector import begin_tally  # it imports the report

        launcher, plan, scheduler = launch.order.launcher, launch.study.plan, Scheduler.of(launch)
        one_per_arm = {(run.block, run.arm): run for run in plan.runs}.values()
        site = ask_site(launcher, max(plan.config_of(run).train.cpu_threads for run in one_per_arm))
        stages = {job.stage for job in outstanding(scheduler.look())}
        Sbatch(launch, site).require_grantable([stage for stage in STAGES if stage in stages])
        site.keep(launch)
        begin_tally(launch, scheduler)
        first = submission.Round(launch, scheduler, PATIENCE_SECONDS)
        try:
            with launch.turn(wait=True):
                first.take()
                _require_a_start(first)
        except BaseException:
            queue.cancel(launch.open_submissions())  # if that fails too, its error names them
            raise
        _leave_notes(launch, first)

    def follow(self, launch: Launch, on_poll: OnPoll) -> None:
        """Watch the launch from the login node. It goes on without this, wherever its jobs may submit."""
        scheduler = Scheduler.of(launch)
        asked, pause = time.monotonic(), FIRST_QUEUE_POLL_SECONDS
        while True:
            now = scheduler.look()
            on_poll(now)
            launches = submission.related_launches(launch, {job.key for job in outstanding(now)})
            if not any(other.open_submissions() for other in launches) and not _goes_on(launch, scheduler):
                break
            time.sleep(FILE_POLL_SECONDS + FILE_POLL_SECONDS_PER_JOB * len(outstanding(now)))
            if time.monotonic() - asked >= pause:
                claims = [job.folder.claims.live() for job, state in now.items() if state == "running"]
                with suppress(QueueUnreachable):
                    held = queue.Queue(patience=0).held(launches)
                    release_claims(claims, launches, held)
                    _note_what_waits(launch, held)
                asked, pause = time.monotonic(), min(2 * pause, LAST_QUEUE_POLL_SECONDS)
        on_poll(scheduler.look())

    def held(self, launches: Sequence[Launch], patience: float | None = None) -> list[Held]:
        if not shutil.which("squeue"):  # the root has been copied to another machine
            return []
        return queue.Queue(PATIENCE_SECONDS if patience is None else patience).held(launches)

    def cancel(self, entries: list[Submission]) -> None:
        queue.cancel(entries)


BACKEND = Slurm()


def _require_a_start(first: submission.Round) -> None:
    """Raise `UserError` unless what is queued will carry the study on."""
    if first.refusal is None:
        return
    stage, error = first.refusal
    if not isinstance(error, Refusal):
        left = "a job may be queued all the same" if first.launch.unanswered() else "nothing is left queued"
        raise QueueUnreachable(f"{error}; {left}. Run the command again; it finds any job that was queued")
    if not first.workers and says_full(error):
        raise UserError(
            f"SLURM takes no more of your jobs ({error}); run the command again once some have ended"
        )
    # A refusal in a site's own words is a limit on the number too, if a job of that kind was taken before.
    was_taken = any(entry.stage == stage for entry in first.submitted)
    if not (says_full(error) or was_taken or first.was_full):
        raise UserError(refused(stage, error))


def _leave_notes(launch: Launch, first: submission.Round) -> None:
    launcher, site = launch.order.launcher, first.site
    if first.refusal and not first.submitted:
        launch.note("stalled", "the queue was full when its command was last run")
        launch.note(
            "limit",
            "The queue is full with an earlier command's jobs. Unless this one keeps watching, run it "
            "again once they have ended.",
        )
    elif first.refusal or first.was_full:
        launch.note(
            "limit",
            f"SLURM takes only {len(first.submitted)} more of your jobs. They take the rest in turn, and "
            "submit more where a node may. If the study stalls, `ablate status` says what is left to do.",
        )
    earlier = [other for other in first.launches if other.order.launcher != launcher]
    kept = [e for other in earlier for e in other.open_submissions() if e in first.workers]
    if kept:
        launch.note(
            "settings",
            f"SLURM job {kept[0].slurm_job} and any others of an earlier command keep its launcher settings. "
            "To replace them, `ablate cancel` the study and run this command again.",
        )
    if site.collector_needs_gpu:
        launch.note(
            "collector",
            "SLURM refuses jobs without a GPU here, so the short job that makes the table holds a GPU; "
            "launcher.cpu_sbatch.partition sends that job to another partition.",
        )
    export = site.option(launcher, "export")
    if export and not export.upper().startswith("ALL"):
        launch.note(
            "export",
            f"With export={export}, jobs lack this shell's variables; export those that your code reads in "
            "launcher.setup, or set launcher.sbatch.export=ALL.",
        )
    gpus = scripts.overruled_gpus(launcher, site)
    if gpus:
        launch.note("gpus", f"{gpus}.")


def _note_what_waits(launch: Launch, held: list[Held]) -> None:
    stuck = next((one for one in held if one.why and needs_the_user(one.why)), None)
    launch.note("waiting", f"Pending: SLURM job {stuck.entry.slurm_job}. {stuck.why}." if stuck else None)


def _goes_on(launch: Launch, scheduler: Scheduler) -> bool:
    """Submit from here what the launch's last job could not. Return whether anything is queued."""
    if "stalled" not in launch.notes() or not outstanding(scheduler.look()):
        return False
    with launch.turn(wait=True):
        taken = submission.Round(launch, scheduler, PATIENCE_SECONDS)
        taken.take()
    return bool(taken.submitted)
