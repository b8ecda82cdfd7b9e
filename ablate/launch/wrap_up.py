"""The last stage: the study's links, its report, and its copy in the tracker."""

from ablate.launch import tracking
from ablate.report.build import Report
from ablate.report.publish import publish
from ablate.store.study import Study
from ablate.store.view import link_run


def wrap_up(study: Study) -> tuple[Report, str | None]:
    """Returns the report, and any word about tracking."""
    for run in study.plan.runs:
        link_run(study, run)
    report = publish(study)
    return report, tracking.send_results(study, report.summary)
