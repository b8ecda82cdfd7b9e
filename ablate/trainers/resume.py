"""Where a run goes on from: its own last checkpoint, that of its parent, or that of a shorter run."""

from collections.abc import Callable
from typing import Any

from ablate.dependencies.present import Present
from ablate.dependencies.records import Records
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Run
from ablate.store.files import discard, remove, sync
from ablate.store.runs import Checkpoint, RunFolder
from ablate.store.study import Study
from ablate.trainers.base import trainer_for

_BUDGET_FREE_SCHEDULES = ("constant", "constant_with_warmup")


def checkpoint_to_resume(study: Study, run: Run, present: Present) -> Checkpoint | None:
    """Return the checkpoint to go on from, and leave it as the newest one in the run's folder."""
    folder, steps = study.run_folder(run), run.steps or 0
    resume = rewind(folder, steps)
    reached = resume.step if resume else 0
    records = Records(study.store)
    for source in map(study.store.run, _shorter_runs(study, run, records, present)):
        checkpoint = _latest_resumable(source, steps) if source.done else None
        if checkpoint and checkpoint.step > reached:
            records.extend(run.id, records.entries(source.path.name))
            inherit(folder, source, checkpoint.step)
            resume, reached = folder.checkpoint(checkpoint.step), checkpoint.step
    if run.fork and reached < run.fork.step:
        parent = study.store.run(run.fork.run)
        checkpoint = _latest_resumable(parent, run.fork.step)
        if not checkpoint or checkpoint.step != run.fork.step:
            raise UserError(
                f"step {run.fork.step} of {run.fork.arm} is gone or damaged; fork from another step"
            )
        inherit(folder, parent, checkpoint.step)
        resume = folder.checkpoint(checkpoint.step)
    return resume


def has_shorter_run(study: Study, run: Run, present: Present) -> bool:
    """Return whether a finished run is stored that this one can go on from."""
    shorter = _shorter_runs(study, run, Records(study.store), present)
    return any(study.store.run(other).done for other in shorter)


def rewind(folder: RunFolder, last_step: int) -> Checkpoint | None:
    """Drop all that lies beyond the newest checkpoint that training can go on from, and return that one."""
    remove(folder.staging)
    found = None
    for checkpoint in reversed(folder.checkpoints()):
        if checkpoint.resumable or checkpoint.step == last_step:
            damage = checkpoint.damage()
            if not damage:
                found = checkpoint
                break
            print(f"The checkpoint of step {checkpoint.step} is damaged ({damage}); trying an earlier one.")
        discard(checkpoint.path)
    kept = [record for record in folder.read_metrics() if found and record["step"] <= found.step]
    folder.write_metrics(kept)
    folder.trajectories.drop_after(found.step if found else 0)
    return found


def inherit(
    folder: RunFolder, source: RunFolder, step: int, keeps: Callable[[int], bool] = lambda _: True
) -> None:
    """Give `folder` the history of `source` up to `step`. The files are shared, and `source` is untouched.

    `keeps` tells by its step whether a checkpoint is wanted.
    """
    remove(folder.origin)  # it was about the steps that are being replaced
    folder.write_metrics([record for record in source.read_metrics() if record["step"] <= step])
    sync(folder.metrics)  # a checkpoint must never be ahead of the log
    folder.trajectories.share_from(source.trajectories, step)
    made = source.provenance()
    changes = [change for change in made.get("numerics_changed", []) if change["step"] < step]
    folder.add_provenance(numerics=made.get("numerics"), numerics_changed=changes, continues=source.path.name)
    if made.get("reads_budget"):
        folder.add_provenance(reads_budget=True)
    # The newest first: should this be interrupted, the run never goes on from an earlier step than meant.
    for checkpoint in reversed(source.checkpoints()):
        if checkpoint.step <= step and keeps(checkpoint.step):
            checkpoint.copy_to(folder.checkpoint(checkpoint.step))


def record_numerics(folder: RunFolder, numerics: dict[str, Any], resume: Checkpoint | None) -> None:
    """Record what the arithmetic depends on, such as threads, and which of it a resume had to change."""
    made = folder.provenance() if resume else {}
    before, changes = made.get("numerics") or numerics, made.get("numerics_changed", [])
    keys = [key for key in numerics if key in before and numerics[key] != before[key]]
    if resume and keys:
        print(
            f"Resuming with other {', '.join(keys)}: the result will differ from that of an "
            "uninterrupted run."
        )
        changes = [*changes, {"step": resume.step, "keys": keys}]
    folder.add_provenance(numerics=numerics, numerics_changed=changes)


def register_family(study: Study, run: Run) -> None:
    """Let longer runs go on from this finished one, unless a component has read where it ends."""
    if not study.run_folder(run).provenance().get("reads_budget"):
        for family in _families(study, run, Records(study.store)):
            study.store.remember(f"families/{family}", run.id, run.steps)


def family_of(config: Config, settings: dict[str, Any], seed: int) -> str | None:
    """Return an id for all runs that differ only in `max_steps`, or None if that changes earlier steps."""
    if depends_on_end(config) or not trainer_for(config).can.resume:
        return None
    train = {key: value for key, value in settings["train"].items() if key != "max_steps"}
    return digest([settings | {"train": train}, seed])


def depends_on_end(config: Config) -> bool:
    """Return whether `max_steps` has a say in a run's earlier steps, by its rates or its order of data."""
    trl = config.train.trl
    constant = trl.get("lr_scheduler_type", "constant") in _BUDGET_FREE_SCHEDULES
    return not constant or 0 < trl.get("warmup_steps", 0) < 1 or bool(config.curriculum.order_by)


def _latest_resumable(folder: RunFolder, at_most: int) -> Checkpoint | None:
    candidates = (c for c in reversed(folder.checkpoints()) if c.step <= at_most and c.resumable)
    return next((checkpoint for checkpoint in candidates if not checkpoint.damage()), None)


def _shorter_runs(study: Study, run: Run, records: Records, present: Present) -> list[str]:
    """Return the family's shorter runs that today's inputs would give again, the longest first."""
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
    """Return the run's family by its identity, which also finds runs without a record, and by its record."""
    record = records.read(run.id)
    by_identity = family_of(study.plan.config_of(run), study.plan.setup_of(run).identity, run.seed)
    return [family for family in (by_identity, record.family if record else None) if family]
