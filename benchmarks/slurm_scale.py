"""Passes many trivial runs through a submit limit on a real SLURM, and counts its calls. It needs root.

python -m benchmarks.slurm_scale --runs 1000 --limit 50
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from ablate.scheduling.graph import graph_of
from tests.launch.cluster import ENFORCING, ON_SLURM, running_cluster, submissions, wrap
from tests.project import Project

TRIVIAL = ("train.max_steps=1", "train.prompts_per_step=1", "train.num_generations=2", "eval.limit=1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--limit", type=int, default=50)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_cluster("--accounting", extra=ENFORCING) as cluster:
        cluster.administer(f"modify user root set MaxSubmitJobs={arguments.limit}")
        project = Project(Path(folder))
        project.env |= cluster.env
        of_watcher = Path(folder, "watcher.calls")
        asked = wrap(project, "squeue", f'[[ -n $SLURM_JOB_ID ]] || date +%s >>"{of_watcher}"')
        submitted = wrap(project, "sbatch")
        began = time.monotonic()
        watcher = project.start("-m", *ON_SLURM, *TRIVIAL, f"seed=range({arguments.runs})")
        said, errors = watcher.communicate()
        minutes = (time.monotonic() - began) / 60
        assert watcher.returncode == 0, said[-2000:] + errors
        attempts = [job.folder.record().attempts for job in graph_of(project.study()).values()]
        times = list(map(int, of_watcher.read_text().split()))
        print(f"{project.summary()['arms'][0]['n']} runs in the table after {minutes:.1f} minutes")
        print(f"{len(attempts)} jobs, {sum(attempts)} attempts, {len(submissions(project))} allocations")
        print(
            f"{len(submitted.read_text().split())} sbatch and {len(asked.read_text().split())} squeue in all"
        )
        print("Seconds between the watcher's squeue:", *(late - early for early, late in pairwise(times)))


if __name__ == "__main__":
    main()
