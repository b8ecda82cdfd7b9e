"""Executes a study's jobs in the test's own process: real training, without the launcher's imports."""

import gc
from contextlib import chdir

from accelerate.state import AcceleratorState

from ablate.launch.execution import Execution
from ablate.report.build import Report
from ablate.report.selection import View
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import Scheduler, next_jobs
from ablate.spec.launcher import LauncherConfig

# Each trainer collects garbage, and would spend most of a tiny run on the objects of these imports.
gc.freeze()


def execute_needed(study):
    """Does what the scheduler asks for, one job at a time. Returns the study's summary."""
    scheduler = Scheduler.of_study(study)
    with chdir(study.plan.project):
        while jobs := next_jobs(scheduler.look()):
            _execute(jobs[0])
    return Report.of(study, View()).summary


def _execute(job):
    AcceleratorState._reset_state(reset_partial_state=True)
    job.folder.path.mkdir(parents=True, exist_ok=True)
    Execution(job, LauncherConfig()).whole()


def execute(study, stages=("warm_start", "train")):
    """Returns the runs' folders."""
    with chdir(study.plan.project):
        for job in graph_of(study).values():
            if job.stage in stages and not job.done():
                _execute(job)
    return [study.run_folder(run) for run in study.plan.runs]
