"""Gives a launch its snapshot of the user's code, and has each job watched while it runs that code."""

import json
from collections.abc import Mapping
from pathlib import Path

from ablate.dependencies.contents import write_once
from ablate.dependencies.planned import runs_users_code, watch
from ablate.dependencies.present import variable_hashes
from ablate.dependencies.records import Records
from ablate.dependencies.snapshot import Snapshot
from ablate.launch.jobs import Job
from ablate.spec.launcher import LauncherConfig
from ablate.store.files import remove
from ablate.store.launches import Launch
from ablate.store.study import Study, policy_of


def create_launch(
    study: Study, launcher: LauncherConfig, train: list[str] | None, sources: Mapping[str, str]
) -> Launch:
    """Freeze a plan together with the code and the variables that it was made with.

    `sources` gives the copy that planning made of each file of code that it saw, by the file's path.
    """
    launch, plan = Launch.create(study, launcher, train), study.plan
    setups = {id(plan.setup_of(run)): plan.setup_of(run) for run in plan.runs}.values()
    if any(runs_users_code(setup.inputs | setup.eval_inputs) for setup in setups):
        project = Path(plan.project or ".")
        Snapshot(str(launch.snapshot)).take(str(project), sources)
        write_once(
            str(launch.variables), json.dumps(variable_hashes(study.store, project, launcher)).encode()
        )
    return launch


def watch_job(launch: Launch, job: Job) -> None:
    """Watch this process, if the job runs code of the user's. The working directory is the project."""
    plan, store = job.study.plan, job.study.store
    if job.stage == "evaluate":
        # Its cells take their journals from this one. Each has only its own benchmark in its id.
        journal = job.folder.path / ".journal"
        remove(journal)
        setups = [plan.setup_of(run) for run, _ in job.cells]
        planned = [{k: v for k, v in s.eval_inputs.items() if not k.startswith("data:")} for s in setups]
    else:
        journal = Records(store).journal(job.run.id if job.stage == "train" else policy_of(job.run, 0))
        planned = [plan.setup_of(job.run).inputs]
    if launch.variables.exists() and any(map(runs_users_code, planned)):
        watch(store, journal, launch.variables, planned, launch.snapshot)
