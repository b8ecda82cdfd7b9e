"""A run need not begin at step 0: it may be a fork, or a longer version of a run that is finished."""

from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Run
from ablate.store.checkpoints import Checkpoint
from ablate.store.study import Study
from ablate.train.resume import inherit, latest_whole, rewind

_BUDGET_FREE_SCHEDULES = ("constant", "constant_with_warmup")


def checkpoint_to_resume(study: Study, run: Run) -> Checkpoint | None:
    """Leave in the run's folder the checkpoint to go on from, and nothing later."""
    folder, steps = study.run_folder(run), run.steps or 0
    resume = rewind(folder, steps)
    reached = resume.step if resume else 0
    for source in map(study.store.run, _shorter_runs(study, run)):
        if source.done and (checkpoint := latest_whole(source, steps)) and checkpoint.step > reached:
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
    if (family := _family(study, run)) and not study.run_folder(run).provenance().get("reads_budget"):
        study.store.remember(f"families/{family}", run.id, run.steps)


def _shorter_runs(study: Study, run: Run) -> list[str]:
    """Longest first."""
    family = _family(study, run)
    budgets = study.store.recall_all(f"families/{family}") if family else {}
    shorter = (run_id for run_id, steps in budgets.items() if steps < run.steps)
    return sorted(shorter, key=budgets.__getitem__, reverse=True)


def _family(study: Study, run: Run) -> str | None:
    """An id for the runs that differ in `max_steps` alone, if that decides only where they end."""
    config, identity = study.plan.config_of(run), study.plan.setup_of(run).identity
    trl = config.train.trl
    constant = trl.get("lr_scheduler_type", "constant") in _BUDGET_FREE_SCHEDULES
    if (
        not constant
        or 0 < trl.get("warmup_steps", 0) < 1
        or config.curriculum.order_by
        or config.train.command
    ):
        return None
    train = {key: value for key, value in identity["train"].items() if key != "max_steps"}
    return digest([identity | {"train": train}, run.seed])
