"""Submits the jobs that are missing, and that SLURM does not hold already."""

import io
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from ablate.launch.environment import outside_slurm_job, replaced
from ablate.launch.jobs import STAGES, Job, jobs_of
from ablate.launch.slurm import queue
from ablate.launch.slurm.scripts import COLLECT, parameters, script
from ablate.launch.slurm.worker import run_jobs
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig, require_one_line
from ablate.store.files import write_text
from ablate.store.launches import Launch, Submission
from ablate.store.logs import private_mode
from ablate.store.study import Study


def submit_missing(launch: Launch, idle_rounds: int = 0, submitter: str | None = None) -> None:
    """Each stage runs `afterany` the one before, so no job holds a GPU while it waits."""
    from ablate.launch.slurm.collector import collect, progress_of

    study, launcher = launch.study, launch.order.launcher
    require_one_line("root", str(study.store.root))
    jobs = jobs_of(study, launch.order.train)
    missing = {job.key: job for job in jobs if job.outstanding()}
    held = [entry for _, entry in queue.active_submissions(study.store) if entry.slurm_job != submitter]
    held = [entry for entry in held if missing.keys() & set(entry.jobs)]
    taken = {key for entry in held for key in entry.jobs}
    before: list[str] = []
    for stage in STAGES:
        fresh = [
            job for key, job in missing.items() if job.stage == stage and job.wanted and key not in taken
        ]
        arrays: list[str] = []
        for packs in _arrays(fresh, launcher):
            # A concurrency limit holds within one array, so under a limit each waits for the one before.
            options = parameters(
                launcher, study.path.name, stage, before + (arrays if launcher.slots else [])
            )
            arrays.append(_submit(launch, stage, options, run_jobs, packs))
        before += arrays + sorted(
            {entry.slurm_job.partition("_")[0] for entry in held if entry.stage == stage}
        )
    options = parameters(launcher, study.path.name, COLLECT, before)
    _submit(launch, COLLECT, options, collect, [[]], idle_rounds, progress_of(jobs))


def write_scripts(study: Study, launcher: LauncherConfig) -> list[Path]:
    """The scripts that launching would submit, for reading."""
    require_one_line("root", str(study.store.root))
    missing = [job for job in jobs_of(study) if not job.done()]
    folder = study.store.launches / "LAUNCH" / "submitit"
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(folder)])
    arrays = [
        (stage, len(packs))
        for stage in STAGES
        for packs in _arrays([j for j in missing if j.stage == stage], launcher)
    ]
    paths: list[Path] = []
    for stale in study.path.glob("sbatch/*.sh"):
        stale.unlink()
    for number, (stage, elements) in enumerate([*arrays, (COLLECT, 1)], 1):
        earlier = [path.stem for path in paths if launcher.slots or not path.stem.endswith(f"_{stage}")]
        paths.append(study.path / "sbatch" / f"{number}_{stage}.sh")
        options = parameters(launcher, study.path.name, stage, earlier)
        write_text(paths[-1], script(options, command, str(folder), elements))
    return paths


def _arrays(jobs: list[Job], launcher: LauncherConfig) -> Iterator[list[list[str]]]:
    """Arrays of allocations, each allocation with the keys of its jobs."""
    if jobs:
        keys, each = [job.key for job in jobs], launcher.jobs_per_allocation
        packs = [keys[first : first + each] for first in range(0, len(keys), each)]
        size = launcher.max_array_size or queue.max_array_size()
        yield from (packs[first : first + size] for first in range(0, len(packs), size))


def _submit(
    launch: Launch,
    stage: str,
    options: dict[str, Any],
    function: Any,
    packs: list[list[str]],
    *arguments: Any,
) -> str:
    launch.submitit.mkdir(private_mode(launch.path), exist_ok=True)
    executor = submitit.SlurmExecutor(launch.submitit)
    executor.update_parameters(**options)
    try:
        # submitit echoes sbatch's complaints, which go into our one line instead.
        with replaced(outside_slurm_job()), redirect_stderr(io.StringIO()), executor.batch():
            jobs = [executor.submit(function, launch.path, *(arguments or [pack])) for pack in packs]
    except FailedJobError as error:
        reason = " ".join(line.removeprefix("sbatch: error: ") for line in str(error).splitlines())
        raise UserError(f"SLURM refused the {stage} job: {reason}; check the launcher's settings") from None
    entries = [
        Submission(slurm_job=job.job_id, stage=stage, jobs=p) for job, p in zip(jobs, packs, strict=True)
    ]
    launch.add_submissions(entries)
    return str(jobs[0].job_id).partition("_")[0]
