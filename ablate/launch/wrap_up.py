"""The last stage: the study's links and its report."""

from typing import TYPE_CHECKING

from ablate.store.study import Study
from ablate.store.view import link_run

if TYPE_CHECKING:
    from ablate.report.report import Report


def wrap_up(study: Study) -> "Report":
    from ablate.report.publish import publish  # pandas is of no use to a slot

    for run in study.plan.runs:
        link_run(study, run)
    return publish(study)
