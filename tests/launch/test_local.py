"""The real command, with real slots."""

import json
import os
import signal
from collections import defaultdict

import pytest

import ablate
from ablate.cli.console import make_console
from ablate.cli.progress import ProgressDisplay
from ablate.launch.backends import local
from ablate.launch.backends.local import slot_devices
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import Scheduler, Snapshot, next_jobs, states
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from tests.launch import faults
from tests.project import REWARDS, TOY, wait_until, weights

ONE_SLOT = (*TOY, "launcher.slots=1")


def spans(project):
    """When each training process played its first and last step, and on which devices."""
    by_process = defaultdict(list)
    for seen in faults.steps(project):
        by_process[seen["pid"]].append(seen)
    return [(own[0]["time"], own[-1]["time"], own[0]["gpus"]) for own in by_process.values()]


def most_at_once(intervals):
    return max(sum(start <= moment <= end for start, end, _ in intervals) for moment, _, _ in intervals)


def test_a_sweep_from_command_to_table_and_again(project):
    sweep = ("-m", *TOY, "reward.weights.brevity=0,0.2", "eval.metric=correct", "eval.batch_size=4")
    output = project.run(*sweep, "seed=42,43").stdout
    summary, folder = project.summary(), project.root / "study" / "reward.weights.brevity=0.2" / "seed43"
    assert [(arm["name"], arm["n"]) for arm in summary["arms"]] == [
        (f"reward.weights.brevity={w}", 2) for w in (0, 0.2)
    ]
    assert "start policy" in output and "correct" in summary["start"]
    assert json.loads((folder / "eval" / "summary.json").read_text())["n"] == 7
    assert len((folder / "step_4" / "test" / "traces.jsonl").read_text().splitlines()) == 7
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 4
    assert (folder / "final" / "model.safetensors").exists() and (folder / "training.log").exists()
    assert not (folder / "final").readlink().is_absolute()
    assert not project.processes()

    project.run(*sweep, "seed=42,43")
    assert len(faults.steps(project)) == 4 * 4
    assert project.summary() == summary

    meta = (project.root / "study" / "experiments_meta.json").read_bytes()
    assert "2/3" in project.run(*sweep, "seed=42,43,44", "--dry_run").stdout
    assert (project.root / "study" / "experiments_meta.json").read_bytes() == meta

    # The same seed in another root, on another number of slots, after other runs.
    project.run(*ONE_SLOT, "-m", "reward.weights.brevity=0.2", "seed=7,42", "root=other")
    first, folders = project.folders(), project.folders("../other/study")
    again, other_seed = folders["uniform/seed42"], first["reward.weights.brevity=0.2/seed43"]
    assert weights(again) == weights(first["reward.weights.brevity=0.2/seed42"]) != weights(other_seed)


def test_failed_runs_are_named_and_the_others_finish(project):
    project.add_rewards("""
        def picky(completions, trainer_state, fail=False):
            if fail and trainer_state.global_step == 1:
                raise KeyError("no luck")
            return [0] * len(completions)
    """)
    result = project.run("-m", *ONE_SLOT, "task.components.picky.args.fail=true,false", "seed=1,2", status=1)
    failing = "task.components.picky.args.fail=true"
    for seed in (1, 2):
        assert f"{failing}/seed{seed} failed: the component picky failed on rows" in result.stdout
    assert result.stdout.index("no luck") < result.stdout.index("false/seed1 done")
    assert [arm["n"] for arm in project.summary()["arms"]] == [0, 2]
    assert [run["state"] for run in project.json("status", "study")["runs"]] == ["failed"] * 2 + ["done"] * 2
    assert "KeyError: 'no luck'" in project.run("logs", f"study/{failing}/seed1").stdout


@pytest.mark.slow
def test_19_runs_on_3_slots_from_two_commands_at_once(project):
    sweep = ("-m", *TOY, "train.max_steps=2", "seed=range(19)")
    commands = [project.start(*sweep, f"launcher.slots={slots}") for slots in (1, 2)]
    assert [(command.communicate(), command.returncode)[1] for command in commands] == [0, 0]
    assert sorted(faults.step_numbers(project)) == [1] * 19 + [2] * 19
    assert most_at_once(spans(project)) <= 3
    assert project.summary()["arms"][0]["n"] == 19


@pytest.mark.slow
def test_runs_keep_to_the_parents_devices_one_at_a_time(project, monkeypatch):
    """The slots are those of a study on GPUs. Its jobs ask for the CPU, since these GPUs do not exist."""
    faults.arm(project, "slow", once=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(local, "slots_for", lambda study, launcher: slot_devices(launcher, threads=1))
    monkeypatch.chdir(project.path)
    ablate.run([*TOY, "seed=range(6)", "train.device=cpu"])
    seen = spans(project)
    assert (len(seen), {gpus for *_, gpus in seen}) == (6, {"4", "6"})
    assert all(most_at_once([span for span in seen if span[2] == gpu]) == 1 for gpu in "46")


@pytest.mark.parametrize(
    ("visible", "settings", "slots"),
    [
        ("4,6", {}, ["4", "6"]),
        ("GPU-aa, GPU-bb", {"runs_per_gpu": 2}, ["GPU-aa", "GPU-bb"] * 2),
        ("0,1,2,3,4", {"gpus_per_run": 2}, ["0,1", "2,3"]),
        ("4,6", {"slots": 5}, ["4", "6"]),
        ("4,6", {"slots": 1}, ["4"]),
        ("4,6", {"gpus_per_run": 0, "slots": 1}, [""]),
        ("", {"slots": 3}, [""] * 3),
        ("-1", {"slots": 1}, [""]),
    ],
)
def test_slots(monkeypatch, visible, settings, slots):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert slot_devices(LauncherConfig(**settings), threads=1) == slots


def test_more_gpus_than_are_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    with pytest.raises(UserError, match="gpus_per_run=2, but 1 GPUs are visible"):
        slot_devices(LauncherConfig(gpus_per_run=2), threads=1)


@pytest.mark.slow
def test_edits_while_runs_are_queued(project):
    hold = faults.arm(project, "hold", step=2, once=False)
    command = project.start("-m", *ONE_SLOT, "seed=1,2")
    wait_until(lambda: 2 in faults.step_numbers(project))
    project.write("conf/model/toy.yaml", (project.path / "conf/model/toy.yaml").read_text() + "# edited\n")
    project.write("rewards.py", REWARDS.replace("/ 10", "/ 0") + faults.SOURCE)
    rows = project.path / "train.jsonl"
    rows.write_bytes(rows.read_bytes().replace(b"\n", b"\r\n"))
    hold.unlink()
    output = " ".join(command.communicate()[0].split())
    assert command.returncode == 0 and "Since this command began, rewards.py changed" in output
    old = project.folders()["uniform/seed1"]

    project.write("rewards.py", REWARDS.replace("/ 10", "/ 20") + faults.SOURCE)
    sweep = ("-m", *ONE_SLOT, "seed=1,2")
    assert "will be trained again: rewards.py changed" in project.run(*sweep, "--dry_run").stdout
    assert "will be kept as trained" in project.run(*sweep, "--reuse").stdout
    assert project.folders()["uniform/seed1"].path == old.path
    assert len(faults.steps(project)) == 2 * 4
    assert any("rewards.py changed" in warning["message"] for warning in project.summary()["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "worker"), [(signal.SIGINT, "spare"), (signal.SIGTERM, "auto")])
def test_an_interrupt_leaves_no_process_and_loses_no_step(project, stop, worker):
    slow = faults.arm(project, "slow", once=False)
    run = (*TOY, "train.max_steps=60", "train.save_steps=1000")
    command = project.start(*run, f"launcher.worker={worker}", start_new_session=True)
    wait_until(lambda: 3 in faults.step_numbers(project))
    (os.killpg if stop == signal.SIGINT else os.kill)(command.pid, stop)  # Ctrl-C reaches the whole group
    output, errors = command.communicate()
    assert (command.returncode, errors, project.processes()) == (130, "", [])
    assert "Run the same command to continue" in output
    assert project.json("status", "study")["runs"][0]["state"] == "pending"
    slow.unlink()
    project.run(*run)
    assert faults.step_numbers(project) == list(range(1, 61))


@pytest.mark.slow
def test_detach_cancel_and_carry_on(project):
    hold = faults.arm(project, "hold", step=3, once=False)
    sweep = ("-m", *ONE_SLOT, "reward.weights.brevity=0,1")
    command = project.start(*sweep, "--detach", start_new_session=True)
    command.communicate()
    assert command.returncode == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(command.pid, signal.SIGHUP)  # a logout finds nothing left in that session
    wait_until(lambda: 3 in faults.step_numbers(project))
    assert "step 2/4" in project.run("status").stdout

    project.run("cancel", "study/reward.weights.brevity=0")
    wait_until(lambda: faults.step_numbers(project).count(3) == 2)
    hold.unlink()
    project.run("status", "study", "--watch")
    assert [run["state"] for run in project.summary()["runs"]] == ["cancelled", "done"]
    project.run(*sweep)
    assert faults.step_numbers(project) == [1, 2, 3, 1, 2, 3, 4, 3, 4]


def test_towards_the_end_training_goes_before_evaluations(project):
    def stages(seeds):
        graph, made, taken = graph_of(project.plan(*TOY, f"seed=range(0,{seeds})")), [], []
        while jobs := next_jobs(states(graph, Snapshot(made)), slots=2):
            made += jobs[0].makes
            taken.append(jobs[0].stage)
        return taken

    assert stages(3)[:4] == ["warm_start", "train", "train", "train"]
    assert stages(9)[:4] == ["warm_start", "train", "evaluate", "evaluate"]


def test_restarts_are_told_however_briefly_the_attempts_lasted(project, capsys):
    scheduler = Scheduler(graph_of(project.plan(*TOY)))
    job = next(iter(scheduler.graph.values()))
    job.folder.path.mkdir(parents=True)
    job.folder.update(restarts=["of an earlier command"])
    with ProgressDisplay(make_console()) as display:
        display.poll(scheduler.look())
        job.folder.update(restarts=["of an earlier command", "a kill", "a stall"], state="failed", error="no")
        display.poll(scheduler.look())
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "warm start continues after this problem: a kill",
        "warm start continues after this problem: a stall",
        "warm start failed: no",
    ]
