"""Writes a planned study into its folder."""

from ablate.spec.plan import Plan, Run
from ablate.store.files import remove
from ablate.store.study import META, Study
from ablate.store.view import unlink_replaced, write_configs
from ablate.study.planner import Planned

DRY_RUN_SUFFIX = "-dry_run"


def save(planned: Planned) -> Study:
    """A dry run goes beside a study that was really launched, and leaves that one as it is."""
    study, before = planned.study, planned.before
    beside = study.path.with_name(study.path.name + DRY_RUN_SUFFIX)
    if (beside / META).exists() and Study.open(beside).plan.dry_run:
        remove(beside)
    if before and not before.dry_run:
        if study.plan.dry_run:
            study, before = Study(beside, study.plan), None
        else:
            study.write_set_aside(left_out(study, before))
    if before:
        unlink_replaced(study, before)
    study.save()
    write_configs(study)
    return study


def left_out(study: Study, before: Plan) -> list[Run]:
    """What earlier commands for this study had, and this one neither asks for nor replaces.

    Running a few arms, or leaving out a benchmark, narrows the table. It must not hand the rest to `gc`.
    """
    # A fork whose folder the user has deleted is given up.
    shown = [run for run in before.runs if not run.fork or (study.path / run.path).is_dir()]
    earlier = [*study.set_aside(), *(run.model_copy(update={"setup": before.setup_of(run)}) for run in shown)]
    now = {run.path: run for run in study.plan.runs}
    kept = []
    for old in earlier:
        if (new := now.get(old.path)) and new.id == old.id:
            asked = {(cell.step, cell.dataset) for cell in (*new.start_cells, *new.cells)}
            own, start = (
                [c for c in cells if (c.step, c.dataset) not in asked]
                for cells in (old.cells, old.start_cells)
            )
            kept += [old.model_copy(update={"cells": own, "start_cells": start})] * bool(own or start)
        elif new is None and (study.run_folder(old).path.exists() or not old.steps):
            kept.append(old)
    return kept
