"""The beginning and the end of a launch, on whichever backend. Run as a module, it is a detached launch."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ablate.dependencies.contents import write_once
from ablate.dependencies.planned import runs_users_code
from ablate.dependencies.present import variable_hashes
from ablate.dependencies.snapshot import Snapshot
from ablate.launch import tracking
from ablate.launch.backends.base import backend_for, survey
from ablate.report.build import Report
from ablate.report.cost import costs
from ablate.report.publish import publish
from ablate.report.render.spreadsheet import as_csv
from ablate.scheduling.scheduler import Scheduler, needed_runs, outstanding
from ablate.spec.launcher import LauncherConfig
from ablate.store.files import write_text
from ablate.store.inputs import Inputs
from ablate.store.launches import Launch
from ablate.store.logs import MaskedLog
from ablate.store.study import Study
from ablate.store.view import link_run
from ablate.tasks.loading import with_task_schema

_ONE_REPORT_AT_A_TIME = threading.Lock()  # plots change matplotlib's global style, and then put it back


def begin(
    study: Study, launcher: LauncherConfig, train: list[str] | None, sources: Mapping[str, str] | None = None
) -> Launch | None:
    """Return a launch of the work that is missing, or None if there is none. A queue gets its jobs now.

    Args:
        train: The ids of the only runs to train, or None for all.
        sources: The copy that planning made of each file of code, by the file's path.
    """
    survey([study])
    scheduler = Scheduler.of_study(study, train)
    for job in scheduler.graph.values():
        if job.wanted and not job.done():
            job.folder.reopen()
    if not outstanding(scheduler.look()):
        return None
    backend_for(launcher).check_gpus(study, launcher)
    for run in needed_runs(study):
        link_run(study, run, expected=train is None or run.id in train)
    launch = create_launch(study, launcher, train, sources or {})
    try:
        backend_for(launcher).submit(launch)
    except BaseException:
        launch.clear_driver()  # a notebook's process lives on
        raise
    return launch


def create_launch(
    study: Study, launcher: LauncherConfig, train: list[str] | None, sources: Mapping[str, str]
) -> Launch:
    """Fetch a plan's models, and store the plan with the code and the variables that it was made with."""
    plan, project = study.plan, Path(study.plan.project or ".")
    inputs, has_users_code = Inputs(study.store, project), False
    for run in {id(plan.setup_of(run)): run for run in plan.runs}.values():
        planned = plan.setup_of(run).inputs | plan.setup_of(run).eval_inputs
        inputs.localize(with_task_schema(plan.config_of(run)), planned, weights=True)
        has_users_code |= runs_users_code(planned)
    launch = Launch.create(study, launcher, train)
    launch.set_driver(os.getpid())
    if has_users_code:
        Snapshot(str(launch.snapshot)).take(str(project), sources)
        hashes = variable_hashes(study.store, project, launcher)
        write_once(str(launch.variables), json.dumps(hashes).encode())
    return launch


def detach(launch: Launch) -> None:
    """Let the launch go on after this command has ended, and after logout."""
    if backend_for(launch.order.launcher).has_queue:
        return
    with MaskedLog.open(launch.log) as log:
        command = [sys.executable, "-m", __name__, str(launch.path)]
        driver = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log.pipe, stderr=log.pipe, start_new_session=True
        )
    launch.set_driver(driver.pid)


def wrap_up(study: Study) -> tuple[Report, str | None]:
    """Write the study's links and report, and send it to the tracker. Return it, and any word on tracking."""
    for run in needed_runs(study):
        link_run(study, run)
    with _ONE_REPORT_AT_A_TIME:
        report = publish(study)
    spent = costs(study)
    if spent:
        write_text(study.path / "gpu_hours.csv", as_csv([asdict(cost) for cost in spent]))
    return report, tracking.send_results(study, report.summary)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    detached = Launch(Path(sys.argv[1]))
    backend_for(detached.order.launcher).follow(detached, lambda _: None)
    wrap_up(Study.open(detached.study.path))
