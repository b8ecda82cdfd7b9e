"""Writes a planned study into its folder."""

from ablate.spec.plan import Plan, Run
from ablate.store.claims import Claims
from ablate.store.files import remove
from ablate.store.study import META, Study
from ablate.store.view import unlink_replaced, write_configs
from ablate.study.planner import Planned

DRY_RUN_SUFFIX = "-dry_run"


def save(planned: Planned) -> Study:
    """A dry run goes beside a study that was really launched, and leaves that one as it is."""
    study = planned.study
    with Claims(study.store.path / "saving" / study.path.name).held():
        return _save(planned)


def _save(planned: Planned) -> Study:
    study, before = planned.study, planned.before
    beside = study.path.with_name(study.path.name + DRY_RUN_SUFFIX)
    if (beside / META).exists() and Study.open(beside).plan.dry_run:
        remove(beside)
    if not study.plan.dry_run:
        planned.matcher.commit()
    if before and not before.dry_run:
        if study.plan.dry_run:
            study, before = Study(beside, study.plan), None
        else:
            _keep_new_forks(study, before)
            study.write_set_aside(left_out(study, before))
    if before:
        unlink_replaced(study, before)
    study.save()
    write_configs(study)
    return study


def _keep_new_forks(study: Study, before: Plan) -> None:
    """Take into the plan the forks that other commands have saved while this one was planning."""
    if not (study.path / META).exists():
        return
    plan, saved = study.plan, Study.open(study.path).plan
    known = {run.path for run in (*before.runs, *plan.runs)}
    blocks = {block.label for block in plan.blocks}
    for run in saved.runs:
        if run.fork and run.path not in known and run.block in blocks:
            plan.runs.append(run.model_copy(update={"setup": saved.setup_of(run)}))
            if all((arm.block, arm.name) != (run.block, run.arm) for arm in plan.arms):
                plan.arms.append(saved.arm_of(run))


def left_out(study: Study, before: Plan) -> list[Run]:
    """What earlier commands for this study had, and this one does not ask for.

    Running a few arms, or leaving out a benchmark, narrows the table. It must not hand the rest to `gc`. A
    finished run that is being replaced stays too, until the new one is finished.
    """
    # A fork whose folder the user has deleted is given up.
    shown = [run for run in before.runs if not run.fork or (study.path / run.path).is_dir()]
    earlier = [*study.set_aside(), *(run.model_copy(update={"setup": before.setup_of(run)}) for run in shown)]
    now = {run.path: run for run in study.plan.runs}
    kept = []
    for old in earlier:
        new = now.get(old.path)
        if new is None:
            if study.run_folder(old).path.exists() or not old.steps:
                kept.append(old)
        elif new.id == old.id:
            asked = {(cell.step, cell.dataset) for cell in (*new.start_cells, *new.cells)}
            own = [cell for cell in old.cells if (cell.step, cell.dataset) not in asked]
            start = [cell for cell in old.start_cells if (cell.step, cell.dataset) not in asked]
            if own or start:
                kept.append(old.model_copy(update={"cells": own, "start_cells": start}))
        elif study.run_folder(old).done and not study.run_folder(new).done:
            kept.append(old)
    return kept
