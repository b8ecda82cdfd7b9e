"""Submits the jobs that are missing, and that SLURM does not hold already."""

import re
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from ablate.launch.backends.base import active_submissions
from ablate.launch.backends.slurm import queue
from ablate.launch.backends.slurm.scripts import COLLECT, script
from ablate.launch.environment import outside_slurm_job
from ablate.scheduling.graph import STAGES, Job
from ablate.scheduling.scheduler import Scheduler, outstanding
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig, require_one_line
from ablate.store.files import write_json, write_text
from ablate.store.launches import Launch, Submission
from ablate.store.study import Study

Array = list[list[str]]  # the keys of the jobs in each of its allocations


def submit_missing(launch: Launch, idle_rounds: int = 0, submitter: str | None = None) -> None:
    """Submit an array for each stage, and the collector.

    Each stage runs `afterany` the one before, so no job holds a GPU while it waits.

    Args:
        idle_rounds: How many rounds in a row have gained nothing.
        submitter: The id of the collector that calls this.
    """
    launcher = launch.order.launcher
    now = Scheduler.of(launch).look()
    missing = {job.key: job for job in outstanding(now)}
    held = [
        entry
        for _, entry in active_submissions(launch.study.store)
        if entry.slurm_job != submitter and missing.keys() & set(entry.jobs)
    ]
    taken = {key for entry in held for key in entry.jobs}
    fresh = [job for key, job in missing.items() if job.wanted and key not in taken]
    earlier: list[str] = []
    for stage in STAGES:
        submitted: list[str] = []
        for array in _arrays(fresh, stage, launcher):
            name = f"{stage}-{uuid.uuid4().hex[:6]}"
            write_json(launch.array(name), array)
            # A concurrency limit holds within one array, so under a limit each waits for the one before.
            after = earlier + submitted if launcher.slots else earlier
            submitted.append(_submit(launch, stage, array, after, ["work", name]))
        earlier += submitted
        earlier += sorted({entry.slurm_job.partition("_")[0] for entry in held if entry.stage == stage})
    progress = sum(job.reached() for job in now)
    _submit(launch, COLLECT, [[]], earlier, [COLLECT, str(idle_rounds), str(progress)])


def write_scripts(study: Study, launcher: LauncherConfig) -> Path:
    """Write the scripts that launching would submit, for reading, and return their folder."""
    require_one_line("root", str(study.store.root))
    folder, logs = study.path / "sbatch", study.store.launches / "LAUNCH" / "logs"
    for stale in folder.glob("*.sh"):
        stale.unlink()
    missing = [
        job for job, state in Scheduler.of_study(study).look().items() if state not in ("done", "spare")
    ]
    arrays: list[tuple[str, Array]] = [
        (stage, array) for stage in STAGES for array in _arrays(missing, stage, launcher)
    ]
    arrays.append((COLLECT, [[]]))
    names: list[str] = []
    for number, (stage, array) in enumerate(arrays, 1):
        after = [name for name in names if launcher.slots or not name.endswith(f"_{stage}")]
        names.append(f"{number}_{stage}")
        command = _command(study, "LAUNCH", [COLLECT, "0", "0"] if stage == COLLECT else ["work", names[-1]])
        text = script(launcher, study.path.name, stage, after, command, logs, len(array))
        write_text(folder / f"{names[-1]}.sh", text)
    return folder


def _arrays(jobs: list[Job], stage: str, launcher: LauncherConfig) -> Iterator[Array]:
    keys, each = [job.key for job in jobs if job.stage == stage], launcher.jobs_per_allocation
    if keys:
        allocations = [keys[first : first + each] for first in range(0, len(keys), each)]
        size = launcher.max_array_size or queue.max_array_size()
        yield from (allocations[first : first + size] for first in range(0, len(allocations), size))


def _command(study: Study, launch: str, words: list[str]) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", "ablate.launch.backends.slurm", str(study.path), launch, *words]


def _submit(launch: Launch, stage: str, array: Array, after: list[str], words: list[str]) -> str:
    """Hand one script to sbatch, note its jobs in the launch, and return its id."""
    study, logs = launch.study, launch.log_folder()
    require_one_line("root", str(study.store.root))
    command = _command(study, launch.path.name, words)
    path = logs / f"{stage}-{uuid.uuid4().hex[:6]}.sh"
    write_text(path, script(launch.order.launcher, study.path.name, stage, after, command, logs, len(array)))
    answer = subprocess.run(
        ["sbatch", str(path)], env=outside_slurm_job(), capture_output=True, text=True, check=False
    )
    accepted = re.search(r"job (\d+)", answer.stdout)
    if answer.returncode or not accepted:
        lines = (answer.stderr or answer.stdout).strip().splitlines()
        reason = " ".join(line.removeprefix("sbatch: error: ") for line in lines)
        raise UserError(f"SLURM refused the {stage} job: {reason}; check the launcher's settings")
    ids = [f"{accepted[1]}_{number}" for number in range(len(array))] if len(array) > 1 else [accepted[1]]
    launch.add_submissions(
        [Submission(slurm_job=job, stage=stage, jobs=keys) for job, keys in zip(ids, array, strict=True)]
    )
    return accepted[1]
