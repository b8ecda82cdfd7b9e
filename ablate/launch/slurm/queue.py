"""What SLURM still holds. Only `squeue` is asked: `sacct` is absent on some sites and late on others."""

import os
import re
import shutil
import subprocess

from ablate.launch.jobs import jobs_of
from ablate.spec.errors import UserError
from ablate.store.launches import Launch, Submission
from ablate.store.root import Store
from ablate.store.study import Study

DEFAULT_MAX_ARRAY_SIZE = 1001


class SlurmUnreachable(UserError):
    """The controller did not answer, which says nothing about the jobs."""


def require_slurm() -> None:
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise UserError(
            "launcher=slurm, but sbatch is not on PATH; run this on the cluster, or use launcher=local"
        )


def slurm(*command: str) -> str:
    # A user's SQUEUE_* settings would filter or reformat the answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        raise SlurmUnreachable(f"{command[0]}: {error.strerror}") from None
    if answer.returncode:
        raise SlurmUnreachable(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def queued() -> dict[str, str]:
    """The state of each job that has not ended, by its id; array elements are listed one by one."""
    lines = slurm("squeue", "--noheader", "--all", "--array", "--format=%i %T", f"--user={os.getuid()}")
    return dict(line.split() for line in lines.splitlines())


def active_submissions(store: Store) -> list[tuple[Launch, Submission]]:
    """What any command has submitted for this root, and SLURM still holds."""
    known = [(launch, entry) for launch in Launch.all(store) for entry in launch.submissions()]
    held = queued() if known and shutil.which("squeue") else {}
    return [(launch, entry) for launch, entry in known if entry.slurm_job in held]


def release_ended(study: Study) -> None:
    """A job that SLURM killed on another node leaves its claim behind. Free those of this study."""
    if not shutil.which("squeue") or study.plan.standalone:
        return
    # Finished runs are set aside first, since building their jobs would be a third of `status`.
    unfinished = [
        run
        for run in study.plan.runs
        if not all(study.is_evaluated(run, cell) for cell in run.start_cells + run.cells)
    ]
    claims = [job.folder.claims for job in jobs_of(study.with_runs(unfinished)) if not job.done()]
    # Read before the queue is, so that a job that starts in between is not taken for ended.
    held = [claim for c in claims if (claim := c.live()) and claim.holder.slurm_job]
    states = queued() if held else {}
    for claim in held:
        if (
            claim.holder.user == os.getuid()
            and states.get(claim.holder.slurm_job or "", "PENDING") == "PENDING"
        ):
            claim.release()


def max_array_size() -> int:
    try:
        settings = slurm("scontrol", "show", "config")
    except SlurmUnreachable:
        settings = ""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)
    return max(1, min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE))
