"""Studies on a real SLURM that is set up as real sites are."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ablate.scheduling.graph import graph_of
from ablate.store.launches import Launch
from tests.jobs import execute
from tests.launch import faults
from tests.launch.cluster import (
    ENFORCING,
    NOT_FROM_NODES,
    ON_SLURM,
    fail_every_fourth_squeue,
    refusal_beyond,
    start_cluster,  # noqa: F401
    submissions,
    wrap,
)
from tests.project import TOY, wait_until, weights

pytestmark = pytest.mark.slow

SWEEP = ("reward.weights.brevity=0,1", "seed=1,2,3", "train.max_steps=2")
STARTER = ("sweep=mine", "name=study")


def wait_for_table(project, *clusters):
    wait_until((project.root / "study/report.html").exists, seconds=800, what="the table")
    wait_until(lambda: not any(cluster.jobs() for cluster in clusters))


def result(project):
    table = (project.root / "study/ablation_table.csv").read_text()
    return table, {label: weights(folder) for label, folder in project.folders().items()}


def local_result(project, words):
    root, project.root = project.root, project.path / "local"
    project.run("-m", *words, "root=local", "launcher.slots=1")
    found, project.root = result(project), root
    return found


def trained_once(project):
    return all(job.folder.record().attempts == 1 for job in graph_of(project.study()).values())


def the_study(project, size):
    """Returns the words of a study of 6 toy runs, or of the starter's own."""
    if size == "toy":
        return (*TOY, *SWEEP, "train.device=cpu")
    (project.path / "rewards.py").unlink()
    project.run("init")
    return (*STARTER, "train.device=cpu")


SIZES = pytest.mark.parametrize("size", ["toy", pytest.param("starter", marks=pytest.mark.soak)])


@SIZES
def test_a_limit_of_five_jobs_a_failing_squeue_wckeys_and_no_job_without_a_gpu(project, start_cluster, size):
    cluster = start_cluster("--accounting", extra=f"{ENFORCING},wckeys\nTrackWCKey=yes\nMaxArraySize=2")
    cluster.administer("add user root wckey=lab cluster=sandbox")
    cluster.administer("modify user root set MaxSubmitJobs=5 DefaultWCKey=lab")
    cluster.administer("modify qos normal set MinTRES=gres/gpu=1 Flags=DenyOnLimit")
    words, asked = the_study(project, size), fail_every_fourth_squeue(project)
    said = project.run("-m", *words, "launcher=slurm", "launcher.sbatch.gres=gpu:a100:1", "--detach").stdout
    assert "takes only 5 more of your jobs" in said and "makes the table holds a GPU" in said
    for _ in range(4):
        assert "Stalled" not in project.run("status").stdout
    wait_for_table(project, cluster)
    assert len(asked.read_text().split()) >= 8 and trained_once(project)
    spent = project.json("status")["studies"][0]["cost"]
    assert [cost["gpu_hours"] > 0 == cost["lost_gpu_hours"] for cost in spent] == [True] * (
        3 + (size != "toy")
    )
    assert result(project) == local_result(project, words)


@SIZES
def test_a_limit_that_only_sbatch_knows_and_an_answer_that_is_lost(project, start_cluster, size):
    cluster, words = start_cluster(), the_study(project, size)
    lost = project.write("site-packages/lose", "")
    loses = (
        f'[[ $1 != *train-* ]] || ! rm "{lost}" 2>/dev/null || {{ {shutil.which("sbatch")} "$@" >/dev/null; '
    )
    loses += 'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1; }'
    wrap(project, "sbatch", refusal_beyond(5) + loses, after="echo Maintenance on Monday at 8.")
    fail_every_fourth_squeue(project)
    project.run("-m", *words, "launcher=slurm", "launcher.sbatch.parsable=true", "--detach")
    assert not lost.exists() and len(cluster.jobs("--name=study.train")) >= 3
    assert set(cluster.jobs()) <= {entry.slurm_job for entry in submissions(project)}
    wait_for_table(project, cluster)
    assert trained_once(project)
    if size == "toy":
        local = execute(project.plan(*words, "root=local"))
        assert list(result(project)[1].values()) == list(map(weights, local))
    else:
        assert result(project) == local_result(project, words)


def test_where_nodes_may_not_submit_one_allocation_does_it_all(project, start_cluster):
    cluster = start_cluster()
    wrap(
        project, "sbatch", f"{NOT_FROM_NODES}\n{refusal_beyond(1).replace('Quota exceeded', 'Too many jobs')}"
    )
    project.run("-m", *ON_SLURM, *SWEEP, "--detach")
    wait_for_table(project, cluster)
    assert [arm["n"] for arm in project.summary()["arms"]] == [3, 3] and len(submissions(project)) == 1


@pytest.mark.soak
def test_what_cannot_be_granted_is_refused_and_status_says_why_a_study_waits(project, start_cluster):
    cluster = start_cluster("--accounting", extra=f"{ENFORCING}\nPartitionName=short Nodes=ALL MaxTime=10")
    cluster.administer("modify user root set MaxWall=300")
    refusals = {
        "launcher.partition=short": "the partition short allows a job 10 minutes",
        "launcher.timeout_min=301": "set launcher.timeout_min=300",
        "launcher.sbatch.gres=gpu:h100:1": "SLURM refuses the job for the warm start",
        "launcher.nodes=2": "SLURM refuses the job for training",
        "launcher.cpu_sbatch.partition=absent": "set options for that job in launcher.cpu_sbatch",
    }
    for override, message in refusals.items():
        (line,) = project.run(*ON_SLURM, override, status=2).stderr.splitlines()
        assert message in line and not cluster.jobs() and not submissions(project)

    cluster("scontrol", "update", "nodename=localhost", "state=drain", "reason=repair")
    project.run(*ON_SLURM, "--detach")  # a drained node comes back
    first, second, _ = (entry.slurm_job for entry in submissions(project))
    wait_until(lambda: "its nodes are down or reserved" in project.run("status").stdout)
    cluster("scontrol", "hold", second)
    said = project.run("status").stdout
    assert f"SLURM job {second} (JobHeldAdmin)" in said and "ask the site's staff" in said

    path = dict(project.env)
    wrap(project, "squeue", "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1")
    said = project.run("status").stdout
    assert "The queue has not answered" in said and "Stalled" not in said
    project.env = path

    cluster("scancel", "--user=root")
    wait_until(lambda: not cluster.jobs())
    stalled = project.json("status")["studies"][0]["stalled"]
    assert "Stalled with 4 jobs left: its jobs were cancelled" in stalled and "`ablate task=toy" in stalled

    wrap(project, "sbatch", '[[ $1 != *train-* ]] || { echo "No training today." >&2; exit 1; }')
    assert "No training today" in project.run(*ON_SLURM, status=2).stderr
    wait_until(lambda: not cluster.jobs(), 30)
    assert first in {entry.slurm_job for entry in submissions(project)}


def test_queued_studies_that_share_runs_and_a_shell_without_slurm(project, start_cluster):
    cluster = start_cluster(extra="PartitionName=closed Nodes=ALL State=DOWN")
    queued = ("-m", *ON_SLURM, "launcher.partition=closed", "launcher.slots=1", "--detach")
    project.run(*queued, "seed=1", "name=first")
    assert (
        "keep its launcher settings"
        in project.run(*queued, "seed=1", "name=same", "launcher.mem_gb=1").stdout
    )
    project.run(*queued, "seed=2", "name=other")  # it shares the warm start alone, and has a slot of its own
    assert [len(cluster.jobs(f"--name={name}.train")) for name in ("first", "same", "other")] == [1, 0, 1]
    # The node has 4 cores and 16,000 MB for its 2 GPUs.
    assert cluster("squeue", "--noheader", "--name=first.train", "--format=%C %m") == ["2", "7200M"]

    launches = list((project.root / ".store/launches").iterdir())
    for launch in launches:
        os.utime(launch, (0, 0))
    project.run("gc", "--delete", env={"PATH": str(Path(sys.executable).parent)})
    assert all(launch.exists() for launch in launches)

    assert "other and same" in project.run("cancel", "first").stdout
    project.run("cancel", "other")
    assert cluster.jobs("--name=first.train")
    project.run("cancel", "same")
    wait_until(lambda: not cluster.jobs(), 30)


@pytest.mark.soak
def test_a_collector_that_is_let_go_early_frees_no_claim_and_a_lost_one_is_named(project, start_cluster):
    cluster = start_cluster(extra="PartitionName=late Nodes=ALL")
    hold = faults.arm(project, "hold", step=3, once=False)
    broken = project.write("site-packages/study.evaluate", "")
    dying = ("launcher.setup=['[[ ! -e site-packages/$SLURM_JOB_NAME ]] || exit 1']", "launcher.rounds=1")
    project.run(*ON_SLURM, "launcher.cpu_sbatch.partition=late", *dying, "--detach")
    wait_until(lambda: 3 in faults.step_numbers(project))
    (launch,) = Launch.all(project.study().store)
    for _ in range(3):  # the training's allocation resubmits the evaluation once, and not in every round
        wait_until(lambda last=launch.last_round(): launch.last_round() > last)  # noqa: B008
    assert [entry.stage for entry in submissions(project)].count("evaluate") == 2
    broken.unlink()
    (first,) = cluster.jobs("--name=study.collect")
    cluster("scontrol", "update", f"jobid={first}", "dependency=")
    wait_until(lambda: first not in cluster.jobs())
    cluster("scontrol", "update", "partitionname=late", "state=down")
    hold.unlink()
    wait_until(lambda: cluster.jobs() == cluster.jobs("--name=study.collect"))
    assert faults.step_numbers(project) == [1, 2, 3, 4] and trained_once(project)
    cluster("scancel", "--user=root")
    wait_until(lambda: not cluster.jobs())
    assert "have ended without a table" in project.run("status").stdout


def test_another_cluster_an_empty_environment_and_a_container(project, start_cluster, require):
    require(shutil.which("bwrap"), "bubblewrap is not installed")
    home = start_cluster("--accounting")
    other = start_cluster(beside=home, extra="JobRequeue=0")
    hidden = [
        word
        for name in ("sbatch", "squeue", "scontrol")
        for word in ("--ro-bind", "/dev/null", shutil.which(name))
    ]
    wrapper = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--unshare-pid",
        "--proc",
        "/proc",
        *hidden,
        "--setenv",
        "INSIDE",
        "yes",
    ]
    profile = f"""
        extends: slurm
        sbatch: {{clusters: other}}
        setup: [export SET_UP=yes]
        wrapper: {" ".join(wrapper)}
        python: {sys.executable}
        srun_args: [--kill-on-bad-exit]
    """
    project.write("launchers/far.yaml", profile)
    project.env |= {"SBATCH_EXPORT": "NONE", "SBATCH_TIMELIMIT": "1", "SBATCH_PARTITION": "absent"}
    hold = faults.arm(project, "hold", step=3, once=False)
    witness = "\nimport os\nif 'SLURM_JOB_ID' in os.environ:\n"
    witness += "    open('site-packages/seen.txt', 'w').write(os.environ['SET_UP'] + os.environ['INSIDE'])\n"
    project.write("rewards.py", (project.path / "rewards.py").read_text() + witness)
    words = ("-m", *TOY, "launcher=far", "launcher.partition=main", "train.device=cpu", "seed=1,2")
    assert "jobs lack this shell's variables" in project.run(*words, "--detach").stdout
    wait_until(lambda: faults.step_numbers(project).count(3) == 2)
    assert not home.jobs() and (project.path / "site-packages/seen.txt").read_text() == "yesyes"
    training = other.jobs("--name=study.train")
    assert other("squeue", "--noheader", "--name=study.train", "--format=%l") == ["4:00:00"] * 2

    assert [run["state"] for run in project.json("status")["runs"]] == ["running"] * 2
    project.run(*words, "--detach")
    assert other.jobs("--name=study.train") == training
    other("scancel", "--signal=USR2", training[-1])  # the wrapper outlives it
    wait_until(lambda: any(folder.stop_request.exists() for folder in project.folders().values()))
    faults.arm(project, "hold", step=4, once=False)
    wait_until(lambda: other.jobs("--name=study.train", "--states=pending"))
    assert other.jobs("--name=study.train", "--states=running") == training[:1]  # it is requeued alone
    hold.unlink()
    wait_for_table(project, other)
    assert sorted(faults.step_numbers(project)) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert project.summary()["arms"][0]["n"] == 2

    other("scontrol", "update", "nodename=localhost", "state=drain", "reason=repair")
    project.run(*words[:-1], "seed=3", "--detach")
    assert other.jobs()
    project.run("cancel", "study")
    wait_until(lambda: not other.jobs(), 30)


def test_steps_that_outlast_the_warning_are_not_lost_and_checkpoints_are_evaluated_meanwhile(
    project, start_cluster
):
    cluster = start_cluster()
    faults.arm(project, "crawl", once=False)
    words = (*ON_SLURM, "train.max_steps=4", "train.save_steps=99", "eval.every=1", "launcher.timeout_min=1")
    # SLURM may warn up to a minute early, which would stop the run after its first step.
    project.run(*words, "launcher.signal_delay_s=0", "--detach")
    wait_for_table(project, cluster)
    assert faults.step_numbers(project) == [1, 2, 3, 4]
    jobs = {job.label: job.folder.record() for job in graph_of(project.study()).values()}
    assert jobs["uniform/seed42"].attempts > 1 and not jobs["uniform/seed42"].restarts
    assert jobs["uniform/seed42 evaluation at step 1"].ended < jobs["uniform/seed42"].ended
