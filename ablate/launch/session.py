"""From a planned study to its table, on whichever launcher. Run as a module, it is a detached launch."""

import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ablate.launch import local
from ablate.launch.jobs import jobs_of
from ablate.launch.slurm import queue, submission, watch
from ablate.launch.watching import create_launch
from ablate.launch.wrap_up import wrap_up
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.store.inputs import Inputs
from ablate.store.launches import Launch
from ablate.store.logs import MaskedLog
from ablate.store.study import Study
from ablate.store.view import link_run
from ablate.tasks.loading import with_task_schema


def check_launcher(study: Study, launcher: LauncherConfig) -> None:
    """Refuse what this machine cannot do, before anything is written."""
    # submitit and SLURM read the path of a job's log as a pattern, and would write somewhere else.
    pattern = r"[%\\]" if launcher.kind == "slurm" else "%[jtaA]"
    if found := re.search(pattern, str(study.store.root)):
        raise UserError(
            f"jobs cannot keep logs under {study.store.root}, which has {found[0]} in it; give another root="
        )
    if launcher.kind == "slurm":
        queue.require_slurm()
    else:
        local.slots_for(study, launcher)


def begin(
    study: Study, launcher: LauncherConfig, train: list[str] | None, sources: Mapping[str, str] | None = None
) -> Launch | None:
    """Freeze the work that is missing, and on SLURM submit it. None if there is none.

    `sources` gives the copy that planning made of each file of code, by the file's path.
    """
    queue.release_ended(study)
    jobs = jobs_of(study, train)
    for job in jobs:
        if job.wanted and not job.done():
            job.folder.reopen()
    outstanding = [job for job in jobs if job.outstanding()]
    if not outstanding:
        return None
    fetch_weights(study)
    for run in study.plan.runs:
        link_run(study, run, expected=train is None or run.id in train)
    launch = create_launch(study, launcher, train, sources or {})
    if launcher.kind == "slurm":
        submission.submit_missing(launch)
    return launch


def follow(launch: Launch, on_poll: Callable[[], None]) -> None:
    """Return once the launch is over. Locally, this is also what makes it go."""
    (watch.until_over if launch.order.launcher.kind == "slurm" else local.drive)(launch, on_poll)


def detach(launch: Launch) -> None:
    """Let the launch go on after logout."""
    if launch.order.launcher.kind == "local":
        with MaskedLog.open(launch.log) as log:
            command = [sys.executable, "-m", __name__, str(launch.path)]
            driver = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log.pipe, stderr=log.pipe, start_new_session=True
            )
        launch.set_driver(driver.pid)


def fetch_weights(study: Study) -> None:
    plan = study.plan
    inputs = Inputs(study.store, Path(plan.project or "."))
    for run in {id(plan.setup_of(run)): run for run in plan.runs}.values():
        setup = plan.setup_of(run)
        inputs.localize(with_task_schema(plan.config_of(run)), setup.inputs | setup.eval_inputs, weights=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    detached = Launch(Path(sys.argv[1]))
    follow(detached, lambda: None)
    wrap_up(Study.open(detached.study.path))
