"""A study on a real SLURM ends as an unbroken one does, whatever happens to its jobs."""

import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil
import pytest

from ablate.store.files import whole_lines
from tests.launch.cluster import ENFORCING, fail_every_fourth_squeue, start_cluster  # noqa: F401
from tests.launch.test_slurm_sites import local_result, result, the_study, wait_for_table
from tests.project import wait_until

KINDS = (
    "preempt",
    "scancel",
    "drain",
    "restart",
    "time limit",
    "warning",
    "kill a run",
    "kill an allocation",
)
# It notes each step with the run's newest checkpoint. While `pace` is there, steps are slow enough to be hit.
WITNESS = """

def witness(completions, trainer_state, log_metric, **kwargs):
    import json, os, time
    if hasattr(log_metric, "__self__") and os.path.exists("site-packages/steps.jsonl"):
        folder = log_metric.__self__._folder
        seen = [folder.path.name, os.getpid(), trainer_state.global_step + 1, folder.last_saved_step()]
        with open("site-packages/steps.jsonl", "a") as steps:
            print(json.dumps(seen), file=steps)
        time.sleep(1.5 * os.path.exists("site-packages/pace"))
    return [0.0] * len(completions)
"""


class Saboteur:
    def __init__(self, project, cluster):
        self.cluster, self.rng = cluster, random.Random(0)
        self.folders = list(project.folders().values())

    def saved(self):
        return sum(folder.last_saved_step() for folder in self.folders)

    def holders(self):
        return [holder for folder in self.folders if (holder := folder.claims.holder())]

    def strike(self, kind, holder):
        cluster, job = self.cluster, holder.slurm_job
        if kind == "preempt":
            cluster(
                "sbatch",
                "--uid=nobody",
                "-p",
                "high",
                "-c",
                "4",
                "-o",
                "/dev/null",
                "-A",
                "root",
                "--wrap=sleep 2",
            )
        elif kind == "scancel":  # any job: also a pending one, or the one that makes the table
            cluster("scancel", self.rng.choice(cluster.jobs("--user=root")))
        elif kind == "drain":
            cluster("scontrol", "update", "nodename=localhost", "state=drain", "reason=repair")
            cluster("scontrol", "requeue", job, check=False)
            time.sleep(3)
            cluster("scontrol", "update", "nodename=localhost", "state=resume")
        elif kind == "restart":  # SLURM 22.05 never frees the resources of a job that is ending meanwhile
            wait_until(lambda: not cluster.jobs("--states=completing") and not cluster.jobs("--user=nobody"))
            cluster.restart()
        elif kind == "time limit":
            cluster("scontrol", "update", f"jobid={job}", "timelimit=1", check=False)
        elif kind == "warning":
            cluster("scancel", "--signal=USR2", job, check=False)
        else:
            with suppress(psutil.Error):
                psutil.Process(holder.processes[-(kind == "kill a run")].pid).kill()


@pytest.mark.slow
@pytest.mark.timeout(5400)
@pytest.mark.soak
@pytest.mark.parametrize(("size", "count", "steps"), [("toy", 8, 24), ("starter", 100, 60)])
def test_faults_change_no_weight_and_no_run_is_trained_twice(project, start_cluster, size, count, steps):
    cluster = start_cluster("--accounting", extra=ENFORCING)
    cluster.administer("add user nobody account=root")
    cluster.administer("modify user root set MaxSubmitJobs=5")
    words = (*the_study(project, size), f"train.max_steps={steps}", "train.save_steps=2")
    project.write("rewards.py", (project.path / "rewards.py").read_text() + WITNESS)
    log, pace = project.write("site-packages/steps.jsonl", ""), project.write("site-packages/pace", "")
    fail_every_fourth_squeue(project)
    project.run("-m", *words, "launcher=slurm", "--detach")

    saboteur, struck = Saboteur(project, cluster), Counter()
    while struck.total() < count:
        for kind in saboteur.rng.sample(KINDS, len(KINDS))[: count - struck.total()]:
            before = saboteur.saved()
            holders = wait_until(lambda: saboteur.saved() > before and saboteur.holders(), 400, f"{struck}")  # noqa: B023
            saboteur.strike(kind, saboteur.rng.choice(holders))
            struck[kind] += 1
    pace.unlink()
    wait_for_table(project, cluster)

    played = defaultdict(list)
    for run, pid, step, saved in map(json.loads, whole_lines(log)):
        assert step > saved  # nothing that is saved is trained again
        played[run].append(pid)
    for pids in played.values():  # and no process goes on with a run once another has taken it
        assert pids == sorted(pids, key=pids.index)
    restarts = sum(len(set(pids)) - 1 for pids in played.values())
    spent = project.json("status")["studies"][0]["cost"]
    print(f"{dict(struck)}: {restarts} restarts\n{project.run('status').stdout}")
    assert restarts >= count // 3 and sum(cost["lost_gpu_hours"] for cost in spent) > 0
    log.unlink()
    assert result(project) == local_result(project, words)
