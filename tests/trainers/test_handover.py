"""Runs that share a beginning train it once, and equal separate runs bit for bit."""

import json

import pytest

from ablate.dependencies.records import Records
from ablate.launch.execution import Execution
from ablate.launch.gc import find_garbage, free
from ablate.planning.planner import save
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import Scheduler
from ablate.spec.errors import ComponentError
from ablate.spec.launcher import LauncherConfig
from ablate.store.runs import Checkpoint
from tests.jobs import _execute, execute
from tests.project import TOY, metrics, weights
from tests.trainers.test_resume import TRAP, steps_played

BASE = (*TOY, "sweep=parting", "train.max_steps=6", "train.save_steps=2", "warm_start.steps=10")


def sweep(project, **parts):
    """Write a sweep whose arms change their weights at the steps in `parts`, each in its own way."""
    arms = {}
    for name, changes in parts.items():
        points = [{"step": step, "factors": {"noise": factor}} for step, factor in changes.items()]
        arms[name] = {"curriculum.points": points}
    project.write("sweeps/parting.yaml", json.dumps({"arms": arms}))


@pytest.fixture(autouse=True)
def three_arms(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.add_rewards(TRAP)
    sweep(project, a={}, b={3: 5}, c={3: 9})


def separate(project, *words):
    """Return the study in a root of its own, with nothing shared and all else equal."""
    study = project.plan(*words, "root=separate")
    for arm in study.plan.arms:
        arm.setup.beginning = None
    return study


def training(study):
    return [job for job in graph_of(study).values() if job.stage == "train"]


def lead(study):
    """Train the first arm alone, and return the folders of all."""
    execute(study, stages=["warm_start"])
    _execute(training(study)[0])
    return [job.run_folder for job in training(study)]


def stored(folder):
    """What a run leaves: its weights, log, trajectories and numerics, and the names of all of its files."""
    files = {str(path.relative_to(folder.path)): path for path in folder.path.rglob("*") if path.is_file()}
    files.pop(".progress.json", None)
    exact = (name for name in files if name.endswith((".safetensors", ".gz")))
    numerics = {key: folder.provenance()[key] for key in ("numerics", "numerics_changed")}
    return sorted(files), {name: files[name].read_bytes() for name in exact}, metrics(folder), numerics


def test_a_tree_of_curricula_leaves_all_that_separate_runs_leave(project):
    sweep(project, a={}, b={5: 5}, c={3: 9}, d={3: 9, 4: 2}, e={6: 7})
    words = (*BASE, "train.keep_trajectories=true", "train.keep_optimizer=2", "eval.every=4")
    apart, study = separate(project, *words), project.plan(*words)
    assert [run.id for run in study.plan.runs] == [run.id for run in apart.plan.runs]
    ours = execute(study)
    assert steps_played(project) == [1, 2, 3, 4, 5, 6, 6, 4, 5, 6, 5, 6]
    theirs = execute(apart)
    assert len(steps_played(project)) == 30
    assert list(map(stored, ours)) == list(map(stored, theirs))
    assert len(set(map(weights, ours))) == 4  # the last arm parts only after the end
    a, _, c, _, _ = (run.id for run in study.plan.runs)
    shared = [folder.provenance().get("shared") for folder in ours]
    assert shared == [None, *({"run": run, "step": step} for run, step in [(a, 5), (a, 3), (c, 4), (a, 6)])]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(
    ("settings", "first_own_step"),
    [
        (
            [
                "train.trl={num_iterations:2,beta:0.1}",
                "train.save_steps=5",
                "model.lora={rank:2,dropout:0.3}",
            ],
            5,
        ),
        (["train.refill_groups={by:correct,max_batches:2}", "train.trl.lr_scheduler_type=cosine"], 4),
    ],
    ids=["several updates a batch", "refilling"],
)
def test_other_ways_to_train(project, settings, first_own_step):
    sweep(project, a={}, b={3: 5})
    study = project.plan(*BASE, *settings)
    lead(study)
    steps_played(project)
    ours = execute(study)
    assert steps_played(project)[0] == first_own_step
    assert list(map(stored, ours)) == list(map(stored, execute(separate(project, *BASE, *settings))))


@pytest.mark.parametrize(("reads", "played"), [("global_step", 6), ("max_steps", 9)])
def test_a_shorter_run_is_the_beginning_of_a_longer_one_unless_a_reward_reads_the_end(project, reads, played):
    project.add_rewards(f"{TRAP}\ndef late(completions, trainer_state): return [trainer_state.{reads}] * 8")
    words = (*TOY, "warm_start.steps=10")
    ours = execute(project.plan(*words, "train.max_steps=6,3"))
    assert len(steps_played(project)) == played
    assert stored(ours[1]) == stored(*execute(separate(project, *words, "train.max_steps=3")))


STATEFUL = {
    "a global": "calls = []\ndef tired(completions): calls.append(1); return [len(calls)] * 8",
    "the trainer's state": (
        "def tired(completions, trainer_state):\n"
        "    trainer_state.calls = getattr(trainer_state, 'calls', 0) + 1; return [trainer_state.calls] * 8"
    ),
    "late": (
        "calls = []\ndef tired(completions, trainer_state):\n"
        "    calls.extend([1] * (trainer_state.global_step == 2)); return [len(calls)] * 8"
    ),
}


@pytest.mark.parametrize("source", STATEFUL.values(), ids=STATEFUL)
def test_a_reward_that_keeps_state_shares_nothing(project, source, capsys):
    project.add_rewards(f"{TRAP}\n{source}")
    study = project.plan(*BASE)
    folders = lead(study)
    assert "Your code keeps state in memory" in capsys.readouterr().out
    assert not any(folder.offered_steps() for folder in folders)
    assert [checkpoint.step for checkpoint in folders[0].checkpoints()] == [2, 4, 6]
    # Nor does the third wait for the second.
    now = Scheduler.of_study(study).look()
    assert [state for job, state in now.items() if job.stage == "train"] == ["done", "ready", "ready"]


OWN_TASK = """
from ablate.tasks.prompts import Prompts

class Sums(Prompts):
    def __init__(self, config):
        super().__init__(config)
        self.asked = 0

    def score_group(self, episodes):
        self.asked += {}
        return super().score_group(episodes)
"""


@pytest.mark.parametrize(("counts", "offered"), [(0, [3]), (1, [])])
def test_a_task_of_the_users_shares_unless_it_counts(project, counts, offered):
    project.write("sums.py", OWN_TASK.format(counts))
    assert lead(project.plan(*BASE, "task._target_=sums.py:Sums"))[1].offered_steps() == offered


def test_a_kill_at_each_turn_costs_no_step_and_leaves_no_file(project, monkeypatch):
    sweep(project, a={}, b={3: 5})
    study = project.plan(*BASE)
    execute(study, stages=["warm_start"])

    def killed_in_copy(number):
        copies, copy = [], Checkpoint.copy_to

        def copy_to(self, other):
            copies.append(other)
            if len(copies) == number:
                raise KeyboardInterrupt
            copy(self, other)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoint, "copy_to", copy_to)
            execute(study)

    leader, follower = (job.run_folder for job in training(study))
    killed_in_copy(2)  # while the leader hands over
    assert (leader.last_saved_step(), follower.offered_steps()) == (3, [])
    killed_in_copy(4)  # while the follower takes it, after the newest checkpoint
    assert leader.done and [checkpoint.step for checkpoint in follower.checkpoints()] == [3]
    execute(study)
    assert steps_played(project) == [1, 2, 3, 4, 5, 6, 4, 5, 6]
    assert [stored(leader), stored(follower)] == list(map(stored, execute(separate(project, *BASE))))


def test_an_offer_is_refused_unless_it_is_what_the_run_would_train(project, capsys):
    sweep(project, a={}, **{name: {3: factor} for factor, name in enumerate("bcdef", 2)})
    study = save(project.planned(*BASE))
    _, *folders = lead(study)
    assert all(folder.offered_steps() == [3] for folder in folders)

    steps_played(project)

    def first_step(study, place):
        capsys.readouterr()
        _execute(training(study)[place])
        return steps_played(project)[0], capsys.readouterr().out

    def change_offer(folder, **changes):
        path = folder.offer(3).path / "offer.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    optimizer = folders[0].offer(3).checkpoint(3).path / "optimizer.pt"
    optimizer.unlink()
    step, said = first_step(study, 1)
    assert step == 1 and "its files are damaged" in said

    # As if a reward had read a file, which is gone now.
    change_offer(folders[1], journal=[["bytes", "words.txt", "0123"]])
    step, said = first_step(study, 2)
    assert step == 1 and "words.txt is gone" in said

    step, said = first_step(project.plan(*BASE, "train.micro_batch=4"), 3)
    assert step == 1 and "other hardware, libraries or settings" in said

    change_offer(folders[3], journal=[["bytes", "absent.txt", None]])
    assert first_step(study, 4)[0] == 4
    assert ("bytes", "absent.txt", None) in Records(study.store).entries(study.plan.runs[4].id)

    assert project.plan(*BASE, retrain=["f"]).plan.runs[5].id != study.plan.runs[5].id
    step, said = first_step(save(project.planned(*BASE, retrain=["a"])), 5)
    assert step == 1 and "--retrain was given" in said
    assert not any(folder.offers.exists() for folder in folders)


@pytest.mark.slow
@pytest.mark.soak
def test_the_second_run_leads_where_the_first_began_under_other_settings(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ComponentError):
        patch.setenv("STOP_AFTER", "2")
        execute(project.plan(*BASE, "train.micro_batch=4"))
    steps_played(project)
    _, second, third = execute(project.plan(*BASE))
    assert steps_played(project) == [3, 4, 5, 6, 1, 2, 3, 4, 5, 6, 4, 5, 6]
    assert third.provenance()["shared"] == {"run": second.path.name, "step": 3}


@pytest.mark.slow
@pytest.mark.soak
def test_nobody_waits_where_a_study_is_made_longer_or_memory_has_run_out(project):
    def after_the_first_has_begun(study):
        Execution(training(study)[0], LauncherConfig()).prepare_training()
        return [state for job, state in Scheduler.of_study(study).look().items() if job.stage == "train"]

    execute(project.plan(*BASE, "train.max_steps=4"))
    assert after_the_first_has_begun(project.plan(*BASE)) == ["ready"] * 3

    study = project.plan(*BASE, "seed=7")
    assert after_the_first_has_begun(study) == ["ready", "waiting", "waiting"]
    training(study)[0].folder.update(micro_batch=4)
    assert after_the_first_has_begun(study) == ["ready"] * 3
    training(study)[0].folder.update(state="failed")
    for job in training(study):  # as the next command does
        job.folder.reopen()
    assert after_the_first_has_begun(study) == ["ready", "waiting", "waiting"]


def test_a_cancelled_run_gets_nothing_and_gc_frees_only_what_no_run_will_take(project):
    study = save(project.planned(*BASE))
    study.run_folder(study.plan.runs[2]).cancel()
    leader, waiting, cancelled = lead(study)
    assert (waiting.offered_steps(), cancelled.offered_steps()) == ([3], [])
    assert not find_garbage(study.store, checkpoints=False, set_aside=False)
    # All of its files are links, which outlive the leader's.
    for item in find_garbage(study.store, checkpoints=True, set_aside=False):
        free(item)
    leader.offer(3).path.mkdir(parents=True)
    (late,) = find_garbage(study.store, checkpoints=False, set_aside=False)
    assert late.path == leader.offers
    steps_played(project)
    _execute(training(study)[1])
    assert steps_played(project) == [4, 5, 6]
