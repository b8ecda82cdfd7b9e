"""What a launch backend does, and the lookup of the one that a launcher profile names."""

import importlib
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ablate.launch import backends
from ablate.launch.devices import Gpu, visible_gpus
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import States
from ablate.spec.config import Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.launcher import LauncherConfig
from ablate.store.claims import Claim
from ablate.store.launches import Launch, Submission
from ablate.store.root import Store
from ablate.store.study import Study

OnPoll = Callable[[States], None]


class QueueUnreachable(UserError):
    """A cluster's controller did not answer, which says nothing about the jobs."""


@dataclass(frozen=True)
class Held:
    """A submission that a queue still holds."""

    launch: Launch
    entry: Submission
    is_pending: bool
    why: str | None  # the queue's reason for that, and what to change


class Backend(ABC):
    """Gives the jobs of a launch a place to run. It asks the scheduler which, and a `Supervisor` runs them.

    Only `follow` is required. The methods from `held` on are for a backend that has a queue of its own.

    Example:
        class InTurn(Backend):
            def follow(self, launch: Launch, on_poll: OnPoll) -> None:
                scheduler, supervisor = Scheduler.of(launch), Supervisor(launch)
                while jobs := next_jobs(scheduler.look()):
                    supervisor.work_on(jobs[0])
                    on_poll(scheduler.look())

        BACKEND = InTurn()
    """

    has_queue = False  # whether its jobs go on when the command has ended

    def validate(self, launcher: LauncherConfig) -> None:  # noqa: B027
        """Raise `UserError` for a setting that this backend would ignore. A dry run calls this too."""

    def check_machine(self, study: Study, launcher: LauncherConfig) -> None:  # noqa: B027
        """Raise `UserError` if this machine cannot launch the study. Nothing has been written yet."""

    def check_gpus(self, study: Study, launcher: LauncherConfig) -> None:  # noqa: B027
        """Raise `UserError` if torch cannot use the jobs' GPUs. It is only called when there is work."""

    def gpus(self, launcher: LauncherConfig) -> list[Gpu]:
        """Return the GPUs that a job may get for itself. Of one on another machine, nothing is known."""
        if launcher.gpus_per_run == 0:
            return []
        return visible_gpus() or ([Gpu("0")] if launcher.gpus_per_run else [])

    def jobs_at_once(self, launcher: LauncherConfig, configs: list[Config], runs: int) -> int:
        """Return how many of `runs` would train at the same time, for an estimate."""
        return min(launcher.slots or runs, runs)

    def write_scripts(self, study: Study, launcher: LauncherConfig) -> Path | None:
        """Write, for a dry run, the scripts that would be submitted, and return their folder."""
        return None

    def submit(self, launch: Launch) -> None:  # noqa: B027
        """Hand the launch's missing jobs to the queue."""

    @abstractmethod
    def follow(self, launch: Launch, on_poll: OnPoll) -> None:
        """Return once the launch is over. Without a queue, this is also what runs its jobs.

        It calls `on_poll` with the jobs' states now and then, and once more at the end.
        """

    def held(self, launches: Sequence[Launch], patience: float | None = None) -> list[Held]:
        """Return these launches' submissions that have not ended, or raise `QueueUnreachable`.

        `patience` is for how many seconds to ask again, if not for the usual time.
        """
        return []

    def cancel(self, entries: list[Submission]) -> None:  # noqa: B027
        """Take these submissions out of the queue."""


def backend_for(launcher: LauncherConfig) -> Backend:
    """Return the backend that `launcher.kind` names, or raise `UserError`."""
    known = [module.name for module in pkgutil.iter_modules(backends.__path__) if module.name != "base"]
    if launcher.kind not in known:
        raise UserError(f"launcher.kind={launcher.kind}: no such kind; {suggest(launcher.kind, known)}")
    backend: Backend = importlib.import_module(f"{backends.__name__}.{launcher.kind}").BACKEND
    return backend


def active_submissions(store: Store, patience: float | None = None) -> list[Held]:
    """Return what any command has submitted for this root, and a queue still holds."""
    launches: dict[Backend, list[Launch]] = {}
    for launch in Launch.all(store):
        if launch.open_submissions() or launch.unanswered():
            launches.setdefault(backend_for(launch.order.launcher), []).append(launch)
    return [held for backend, own in launches.items() for held in backend.held(own, patience)]


def live_launches(store: Store, active: list[Held]) -> list[Launch]:
    """Return the launches that are at work on this machine, are among `active`, or may be queued.

    The last are another user's, or those of a queue that this machine cannot ask.
    """
    queued = {held.launch.path for held in active}
    launches = Launch.all(store)
    return [one for one in launches if one.path in queued or one.may_be_queued() or one.driver_alive()]


def survey(studies: Sequence[Study], patience: float | None = None) -> list[Held]:
    """Return the `active_submissions` of the studies' root, and free the claims of killed jobs."""
    studies = [study for study in studies if not study.plan.standalone]
    everyone = Launch.all(studies[0].store) if studies else []
    launches = [launch for launch in everyone if launch.submissions() or launch.unanswered()]
    if not launches:
        return []
    # Claims are read before the queue is, so that a job that starts in between is not taken for pending.
    claims = [claim for study in studies for claim in _claims(study)]
    active = active_submissions(studies[0].store, patience)
    release_claims(claims, launches, active)
    return active


def release_claims(
    claims: Iterable[Claim | None], launches: Sequence[Launch], listed: Sequence[Held]
) -> None:
    """Free those claims whose allocations are known to have ended, or are `listed` as pending again."""
    held = [
        claim for claim in claims if claim and claim.holder.slurm_job and claim.holder.user == os.getuid()
    ]
    if not held:
        return
    known = {entry.slurm_job for launch in launches for entry in launch.submissions()}
    is_open = {entry.slurm_job for launch in launches for entry in launch.open_submissions()}
    # Two clusters may give out one id.
    pending, running = ({h.entry.slurm_job for h in listed if h.is_pending == kind} for kind in (True, False))
    over = (known - is_open) | (pending - running)
    for claim in held:
        if claim.holder.slurm_job in over:
            claim.release()


def _claims(study: Study) -> list[Claim | None]:
    # Finished runs are left out first, since building their jobs would be a third of `status`.
    unfinished = [
        run
        for run in study.plan.runs
        if not all(study.is_evaluated(run, cell) for cell in run.start_cells + run.cells)
    ]
    return [job.folder.claims.live() for job in graph_of(study, runs=unfinished).values() if not job.done()]
