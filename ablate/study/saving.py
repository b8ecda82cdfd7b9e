"""Writes a planned study into its folder."""

from ablate.store.study import META, Study
from ablate.store.view import unlink_replaced, write_configs
from ablate.study.planner import Planned

DRY_RUN_SUFFIX = "-dry_run"


def save(planned: Planned) -> Study:
    """A dry run goes beside a study that was really launched, and leaves that one as it is."""
    study, before = planned.study, planned.before
    if study.plan.dry_run and before and not before.dry_run:
        study = Study(study.path.with_name(study.path.name + DRY_RUN_SUFFIX), study.plan)
        before = Study.open(study.path).plan if (study.path / META).exists() else None
    if before:
        unlink_replaced(study, before)
    study.save()
    write_configs(study)
    return study
