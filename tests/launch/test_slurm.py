"""Studies on a real SLURM that sets no limits."""

import signal

import pytest

from ablate.launch.devices import visible_gpus
from ablate.scheduling.graph import graph_of
from tests.launch import faults
from tests.launch.cluster import ON_SLURM, start_cluster, submissions  # noqa: F401
from tests.launch.test_distributed import WITNESS
from tests.project import TOY, assert_plain, wait_until


def training(project, label, past):
    """Waits until a run has logged more than `past` steps, and returns its SLURM job."""
    folder = project.folders()[label]

    def job():
        holder = folder.claims.holder()
        return holder and (progress := folder.progress()) and progress.done > past and holder.slurm_job

    return wait_until(job, seconds=400, what=f"{label} passing step {past}")


@pytest.mark.slow
@pytest.mark.soak
def test_a_sweep_survives_its_submitter_a_time_limit_a_preemption_and_a_cancelled_job(project, start_cluster):
    cluster = start_cluster()
    slow = faults.arm(project, "slow", once=False)
    sweep = ("-m", *ON_SLURM, "seed=1,2,3", "train.max_steps=150", "train.save_steps=50", "launcher.slots=1")
    sweep += ("launcher.setup=['export SET_UP=1']", "launcher.sbatch.comment=mine")
    submitter = project.start(*sweep, env={"SUBMITIT_PREEMPT_SIGNAL": "USR1"})

    def submitted():
        """SLURM lists a job before the submitter has stored it."""
        return cluster.jobs() and any(entry.stage == "collect" for entry in submissions(project))

    wait_until(lambda: submitted() or submitter.poll() is not None)
    assert submitter.poll() is None, submitter.communicate()
    submitter.kill()
    assert [entry.stage for entry in submissions(project)] == ["warm_start", "train", "collect"]

    first = project.folders()["uniform/seed1"]
    job = training(project, "uniform/seed1", past=2)
    assert cluster.jobs("--states=running") == [job]  # nothing holds a GPU while it waits
    cluster("scancel", "--signal=USR1", job)
    (saved,) = wait_until(first.checkpoints)
    assert training(project, "uniform/seed1", past=saved.step + 1) == job  # requeued, and not resubmitted

    (urgent,) = cluster(
        "sbatch", "--parsable", "-p", "high", "-c", "4", "-o", "/dev/null", "--wrap", "sleep 600"
    )
    wait_until(lambda: cluster.jobs("--states=running") == [urgent] and not first.claims.holder())
    assert [run["state"] for run in project.json("status", "study")["runs"]] == ["pending"] * 3
    cluster("scancel", urgent)

    wait_until(lambda: any(folder.claims.holder() for folder in project.folders().values()))
    label = next(label for label, folder in project.folders().items() if folder.claims.holder())
    cluster("scancel", training(project, label, past=first.last_saved_step() + 1))
    slow.unlink()

    wait_until(lambda: (project.root / "study" / "ablation_summary.json").exists(), seconds=700)
    assert project.summary()["arms"][0]["n"] == 3
    assert [entry.stage for entry in submissions(project)].count("collect") == 2
    for folder in project.folders().values():
        assert [record["step"] for record in folder.read_metrics()] == list(range(1, 151))
    assert {seen["gpus"] for seen in faults.steps(project)} <= {"0", "1"}
    wait_until(lambda: not cluster.jobs())
    project.run(*sweep)
    assert not cluster.jobs()


@pytest.mark.slow
def test_watching_cancelling_and_sharing_an_allocation_with_accounting(project, start_cluster):
    cluster = start_cluster("--accounting")
    refusal = project.run(*ON_SLURM, "launcher.partition=nowhere", status=2).stderr
    assert "invalid partition" in refusal.lower() and len(refusal.splitlines()) == 1

    hold = faults.arm(project, "hold", step=3, once=False)
    sweep = ("-m", *ON_SLURM, "seed=1,2", "launcher.jobs_per_allocation=4")
    watcher = project.start(*sweep)
    wait_until(lambda: 3 in faults.step_numbers(project))
    watcher.send_signal(signal.SIGINT)
    assert "ablate cancel" in watcher.communicate()[0]
    assert watcher.returncode == 130
    assert [run["state"] for run in project.json("status", "study")["runs"]] == ["running", "pending"]

    queued = cluster.jobs("--name=study.train")
    project.run(*sweep, "--detach")
    assert cluster.jobs("--name=study.train") == queued

    project.run("cancel", "study")
    wait_until(lambda: not cluster.jobs())
    assert [run["state"] for run in project.json("status", "study")["runs"]] == ["cancelled"] * 2

    hold.unlink()
    assert "start policy" in project.run(*sweep).stdout
    assert faults.step_numbers(project) == [1, 2, 3, 3, 4, 1, 2, 3, 4]
    assert [len(entry.jobs) for entry in submissions(project) if entry.stage == "train"] == [2, 2]


@pytest.mark.slow
@pytest.mark.soak
def test_one_run_on_two_nodes_resumes_after_a_kill(project, start_cluster):
    start_cluster(second_node=True)
    faults.arm(project, "die", step=4)
    project.write("rewards.py", (project.path / "rewards.py").read_text() + WITNESS)
    project.run(*ON_SLURM, "launcher.nodes=2", "launcher.jobs_per_allocation=2")
    addresses = set((project.path / "listening.txt").read_text().split())
    assert addresses and addresses <= {"127.0.0.1", "127.0.0.2"}
    (folder,) = project.folders().values()
    assert {seen["node"] for seen in faults.steps(project)} == {"localhost", "second"}
    assert (folder.record().attempts, folder.provenance()["numerics"]["processes"]) == (2, 2)
    assert [record["step"] for record in folder.read_metrics()] == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_project_of_init_runs_under_odd_paths_and_its_logs_are_plain(project, start_cluster):
    start_cluster()
    (project.path / "rewards.py").unlink()  # the toy's
    project.run("init")
    (project.path / "data.csv").rename(project.path / "данные, v=2.csv")
    project.root = project.path / """Zoë's "runs" #1, a=b"""
    name = "étude 1, λ=0.5"
    odd = (f"root={project.root.name}", f"name={name}", "task.data=данные, v=2.csv")
    brief = ("--experiments", "correct_only", "seed=1", "warm_start.steps=5", "train.max_steps=2")
    done = project.run("sweep=mine", "launcher=cluster", "launcher.gpus_per_run=0", *odd, *brief)
    assert [run["state"] for run in project.json("status", name, odd[0])["runs"]] == ["done"]
    assert len(list(project.root.glob(".store/launches/**/*.out"))) == len(submissions(project))
    assert_plain(done.stdout, done.stderr, *project.logs())


@pytest.mark.slow
def test_a_job_that_never_starts_is_given_up(project, start_cluster):
    start_cluster()
    broken_on_gpus = "launcher.setup=['echo with $MY_TOKEN', '[[ $SLURM_JOB_NAME == *.collect ]] || exit 1']"
    project.run(*ON_SLURM, broken_on_gpus, "launcher.rounds=1", status=1, env={"MY_TOKEN": "correcthorse"})
    logs = list(project.root.glob(".store/launches/**/*.out"))
    assert {"with ************\n" in log.read_text() for log in logs} == {True}
    assert {log.stat().st_mode & 0o007 for log in logs} == {0}
    (run,) = project.summary()["runs"]
    assert (run["state"], "SLURM ended it 2 times without progress" in run["error"]) == ("failed", True)


@pytest.mark.slow
@pytest.mark.skipif(bool(visible_gpus()), reason="the sandbox's GPU 0 would be a real one")
def test_a_job_whose_gpu_torch_cannot_use_fails_at_once(project, start_cluster):
    start_cluster()
    output = project.run(*TOY, "launcher=slurm", status=1).stdout
    assert "warm start failed: torch cannot use the GPU (CUDA_VISIBLE_DEVICES=" in output
    (start,) = (job for job in graph_of(project.study()).values() if job.stage == "warm_start")
    assert (start.folder.record().attempts, start.folder.checkpoints(), faults.steps(project)) == (1, [], [])
