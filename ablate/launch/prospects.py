"""Why a study's jobs wait in a queue, and whether anything will still carry the study on."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ablate.launch.backends.base import Held, QueueUnreachable, backend_for, survey
from ablate.report.units import counted
from ablate.scheduling.scheduler import Scheduler, outstanding
from ablate.store.launches import Launch
from ablate.store.study import Study

PATIENCE_SECONDS = 10


@dataclass
class Prospect:
    """What the queue says of one study."""

    held: list[Held] = field(default_factory=list)  # of the whole root, since studies share jobs
    is_queued: bool = False  # also if the queue has not answered
    notes: list[str] = field(default_factory=list)
    stalled: str | None = None  # the cause, and the command that goes on

    def by_job(self) -> dict[str, Held]:
        return {key: held for held in self.held for key in held.entry.jobs}


def prospects(studies: Sequence[Study]) -> list[Prospect]:
    """Ask the queue once for all studies of one root."""
    try:
        held = survey(studies, PATIENCE_SECONDS)
    except QueueUnreachable as error:
        note = f"The queue has not answered ({error}), so its jobs are taken to go on."
        return [Prospect([], True, [note]) if _has_submissions(study) else Prospect() for study in studies]
    return [_prospect(study, held) for study in studies]


def stall(launch: Launch) -> str | None:
    """Return why a launch with nothing in the queue has not finished, and how to go on; None if it has."""
    now = Scheduler.of(launch).look()
    if not outstanding(now) or "running" in now.values():
        return None
    unknown = f"its jobs were cancelled or could not start; their logs are in {launch.log_folder()}"
    plan = launch.study.plan
    command = f"`{shlex.join(plan.command)}` in {plan.project}" if plan.command else "its command again"
    left = counted(len(outstanding(now)), "job")
    return f"Stalled with {left} left: {launch.notes().get('stalled', unknown)}. To go on, run {command}"


def _prospect(study: Study, held: list[Held]) -> Prospect:
    launches = _launches(study)
    own = [one for one in held if one.launch.order.study == study.path.name]
    if own:
        notes = [
            text for topic, text in own[-1].launch.notes().items() if topic not in ("waiting", "stalled")
        ]
        pending: dict[str, list[str]] = {}
        for one in own:
            if one.why:
                pending.setdefault(one.why, []).append(one.entry.slurm_job)
        for why, jobs in pending.items():
            more = f" and {len(jobs) - 1} more" if len(jobs) > 1 else ""
            notes.append(f"Pending: SLURM job {jobs[0]}{more}. {why}.")
        return Prospect(held, True, notes)
    last = launches[-1] if launches else None
    if (
        last
        and backend_for(last.order.launcher).has_queue
        and not (last.driver_alive() or last.open_submissions())
    ):
        return Prospect(held, stalled=stall(last))
    return Prospect(held)


def _launches(study: Study) -> list[Launch]:
    everyone = [] if study.plan.standalone else Launch.all(study.store)
    return [launch for launch in everyone if launch.order.study == study.path.name]


def _has_submissions(study: Study) -> bool:
    return any(launch.open_submissions() for launch in _launches(study))
