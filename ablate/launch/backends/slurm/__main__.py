"""What a SLURM allocation executes: python -m ablate.launch.backends.slurm STUDY LAUNCH ARRAY"""

import os
import sys
from pathlib import Path

import submitit

from ablate.launch.backends.slurm.allocation import Allocation, note_ended_before
from ablate.launch.backends.slurm.collector import collect
from ablate.launch.backends.slurm.scripts import COLLECT, REQUEUE
from ablate.store.launches import Launch
from ablate.store.logs import mask_output


def main(study: str, name: str, array: str) -> int:
    mask_output()
    launch, slurm_job = Launch.find(Path(study), name), submitit.JobEnvironment().job_id
    known = [entry for entry in launch.submissions() if entry.array == array]
    if not known and launch.array(array):  # its submitter has not heard back from sbatch
        known = launch.add_submissions(
            array, slurm_job.partition("_")[0], os.environ.get("SLURM_CLUSTER_NAME")
        )
    entry = next((entry for entry in known if entry.slurm_job == slurm_job), None)
    if entry is None:
        print("This job was queued twice, since SLURM's answer was lost. The other one does the work.")
        return 0
    launch.reopen(slurm_job)  # it may have been requeued
    if entry.stage != COLLECT:
        launch.note("stalled", None)
    note_ended_before(launch, entry)
    comes_back = collect(launch, entry) if entry.stage == COLLECT else Allocation(launch, entry).work()
    return REQUEUE if comes_back else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
