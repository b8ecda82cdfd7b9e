"""A run need not begin at step 0: it may be a fork, or a longer version of a run that is finished."""

from typing import Any

from ablate.dependencies.present import Present
from ablate.dependencies.records import Records
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Run
from ablate.store.checkpoints import Checkpoint
from ablate.store.study import Study
from ablate.train.resume import inherit, latest_whole, rewind

_BUDGET_FREE_SCHEDULES = ("constant", "constant_with_warmup")


def checkpoint_to_resume(study: Study, run: Run, present: Present) -> Checkpoint | None:
    """Leave in the run's folder the checkpoint to go on from, and nothing later."""
    folder, steps = study.run_folder(run), run.steps or 0
    resume = rewind(folder, steps)
    reached = resume.step if resume else 0
    records = Records(study.store)
    for source in map(study.store.run, _shorter_runs(study, run, records, present)):
        if source.done and (checkpoint := latest_whole(source, steps)) and checkpoint.step > reached:
            records.extend(run.id, records.entries(source.path.name))
            inherit(folder, source, checkpoint.step)
            resume, reached = folder.checkpoint(checkpoint.step), checkpoint.step
    if run.fork and reached < run.fork.step:
        parent = study.store.run(run.fork.run)
        checkpoint = latest_whole(parent, run.fork.step)
        if not checkpoint or checkpoint.step != run.fork.step:
            raise UserError(
                f"step {run.fork.step} of {run.fork.arm} is gone or damaged; fork from another step"
            )
        inherit(folder, parent, checkpoint.step)
        resume = folder.checkpoint(checkpoint.step)
    return resume


def register_family(study: Study, run: Run) -> None:
    """Offer a finished run to longer ones, unless a component has looked at where it ends."""
    if not study.run_folder(run).provenance().get("reads_budget"):
        for family in _families(study, run, Records(study.store)):
            study.store.remember(f"families/{family}", run.id, run.steps)


def family_of(config: Config, settings: dict[str, Any], seed: int) -> str | None:
    """An id for the runs whose settings differ in `max_steps` alone, if that decides only where they end."""
    trl = config.train.trl
    constant = trl.get("lr_scheduler_type", "constant") in _BUDGET_FREE_SCHEDULES
    if (
        not constant
        or 0 < trl.get("warmup_steps", 0) < 1
        or config.curriculum.order_by
        or config.train.command
    ):
        return None
    train = {key: value for key, value in settings["train"].items() if key != "max_steps"}
    return digest([settings | {"train": train}, seed])


def _shorter_runs(study: Study, run: Run, records: Records, present: Present) -> list[str]:
    """Those that today's code, files and variables would give again, the longest first."""
    wanted = records.read(run.id)
    if wanted and wanted.from_scratch:
        return []

    def is_good(other: str) -> bool:
        if records.is_retired(other) or study.store.run(other).provenance().get("start") != run.start:
            return False
        if wanted is None:
            return True
        made = records.read(other) or wanted
        same_servers = made.settings.get("traits") == wanted.settings.get("traits")
        return same_servers and not present.changes(made, records.entries(other), wanted)

    budgets: dict[str, int] = {}
    for family in _families(study, run, records):
        budgets |= study.store.recall_all(f"families/{family}")
    shorter = [other for other, steps in budgets.items() if steps < (run.steps or 0) and is_good(other)]
    return sorted(shorter, key=budgets.__getitem__, reverse=True)


def _families(study: Study, run: Run, records: Records) -> list[str]:
    """By its identity, under which runs without a record are found too, and by its record."""
    record = records.read(run.id)
    by_identity = family_of(study.plan.config_of(run), study.plan.setup_of(run).identity, run.seed)
    return [family for family in (by_identity, record.family if record else None) if family]
