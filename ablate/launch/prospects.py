"""Why a study's jobs wait in a queue, and whether anything will still carry the study on."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ablate.launch.backends.base import Held, QueueUnreachable, backend_for, survey
from ablate.report.results import grouped
from ablate.report.units import counted
from ablate.scheduling.scheduler import Scheduler, outstanding
from ablate.store.jobs import modified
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
        note = (
            f"The queue has not answered ({error}), so ablate assumes that the study's jobs are still there."
        )
        return [Prospect([], True, [note]) if _has_submissions(study) else Prospect() for study in studies]
    return [_prospect(study, held) for study in studies]


def stall(study: Study, train: Collection[str] | None, launch: Launch | None) -> str | None:
    """Return why a study with nothing in the queue has work left, and how to go on; None if it has none."""
    now = Scheduler.of_study(study, train).look()
    if not outstanding(now) or "running" in now.values():
        return None
    cause = "its jobs were cancelled or could not start"
    if launch:
        cause = launch.notes().get("stalled", f"{cause}; their logs are in {launch.log_folder()}")
    plan = study.plan
    command = f"`{shlex.join(plan.command)}` in {plan.project}" if plan.command else "its command again"
    return f"Stalled with {counted(len(outstanding(now)), 'job')} left: {cause}. To go on, run {command}"


def _prospect(study: Study, held: list[Held]) -> Prospect:
    own = [one for one in held if one.launch.order.study == study.path.name]
    if own:
        return Prospect(held, True, _notes(own))
    plan, launches = study.plan, _launches(study)
    if plan.standalone or plan.dry_run or any(one.driver_alive() or one.may_be_queued() for one in launches):
        return Prospect(held)
    last = launches[-1] if launches else None  # `gc` may have removed them
    kinds = (arm.setup.config.get("launcher", {}).get("kind") for arm in plan.arms if arm.setup)
    was_queued = backend_for(last.order.launcher).has_queue if last else "slurm" in kinds
    if not was_queued or (last and last.cancelled.exists()):
        return Prospect(held)
    asked = [launch.order.train for launch in launches]
    train = None if None in asked or not asked else {run for runs in asked for run in runs or ()}
    stalled = stall(study, train, last)
    is_unreported = last and modified(study.path / "ablation_summary.json") < modified(
        last.path / "order.json"
    )
    if is_unreported and not stalled and not outstanding(Scheduler.of_study(study, train).look()):
        command = shlex.join(["ablate", "report", str(study.path)])
        stalled = f"Its jobs have ended without a table. To write it, run `{command}`"
    return Prospect(held, stalled=stalled)


def _notes(own: list[Held]) -> list[str]:
    told = own[-1].launch.notes()
    notes = [text for topic, text in told.items() if topic not in ("waiting", "stalled")]
    if "stalled" in told and not any(one.entry.jobs for one in own):
        notes.append(f"Held up, since {told['stalled']}. Its collector tries again.")
    pending = grouped((one.why, one.entry.slurm_job) for one in own)
    for why, jobs in pending.items():
        more = f" and {len(jobs) - 1} more" if len(jobs) > 1 else ""
        notes.append(f"Pending: SLURM job {jobs[0]}{more}. {why}.")
    return notes


def _launches(study: Study) -> list[Launch]:
    everyone = [] if study.plan.standalone else Launch.all(study.store)
    return [launch for launch in everyone if launch.order.study == study.path.name]


def _has_submissions(study: Study) -> bool:
    return any(launch.open_submissions() for launch in _launches(study))
