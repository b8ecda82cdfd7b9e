"""Asks SLURM what it holds. Only `squeue` is used: `sacct` is absent on some sites and late on others."""

import os
import re
import subprocess

from ablate.launch.backends.base import QueueUnreachable
from ablate.scheduling.graph import graph_of
from ablate.store.study import Study

DEFAULT_MAX_ARRAY_SIZE = 1001


def call(*command: str) -> str:
    """Run one of SLURM's commands and return its output, or raise `QueueUnreachable`."""
    # A user's SQUEUE_* settings would filter or reformat the answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        raise QueueUnreachable(f"{command[0]}: {error.strerror}") from None
    if answer.returncode:
        raise QueueUnreachable(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout


def job_states() -> dict[str, str]:
    """Return the state of each job that has not ended, by its id. Array elements are listed one by one."""
    lines = call("squeue", "--noheader", "--all", "--array", "--format=%i %T", f"--user={os.getuid()}")
    return dict(line.split() for line in lines.splitlines())


def release_ended(study: Study) -> None:
    """Free the claims of this study's jobs whose allocations have ended or were requeued."""
    # Finished runs are left out first, since building their jobs would be a third of `status`.
    unfinished = [
        run
        for run in study.plan.runs
        if not all(study.is_evaluated(run, cell) for cell in run.start_cells + run.cells)
    ]
    # Claims are read before the queue is, so that a job that starts in between is not taken for ended.
    claims = [job.folder.claims.live() for job in graph_of(study, runs=unfinished).values() if not job.done()]
    held = [claim for claim in claims if claim and claim.holder.slurm_job]
    states = job_states() if held else {}
    for claim in held:
        is_ours = claim.holder.user == os.getuid()
        if is_ours and states.get(claim.holder.slurm_job or "", "PENDING") == "PENDING":
            claim.release()


def max_array_size() -> int:
    """Return the most elements that the site allows in one array."""
    try:
        settings = call("scontrol", "show", "config")
    except QueueUnreachable:
        settings = ""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)
    return max(1, min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE))
