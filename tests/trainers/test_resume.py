"""An interrupted, extended or forked run equals an unbroken one, bit for bit."""

import os

import pytest

from ablate.planning.amend import plan_evaluation, plan_fork
from ablate.scheduling.graph import graph_of
from ablate.spec.errors import ComponentError, UserError
from ablate.store.files import checksum
from tests.jobs import execute
from tests.project import REWARDS, TOY, metrics, weights
from tests.report.studies import run_flags

# Chance in the user's code, and a way to stop a run that leaves its id alone.
TRAP = """
import os, random

def noise(completions, trainer_state, **kwargs):
    if os.environ.get("STOP_AFTER") == str(trainer_state.global_step):
        raise RuntimeError("trapped")
    with open("steps.txt", "a") as steps:
        print(trainer_state.global_step + 1, file=steps)
    return [random.random() for _ in completions]
"""
# 8 prompts, 3 epochs, and weights that change in the third.
RUN = (
    *TOY,
    "train.max_steps=12",
    "train.save_steps=4",
    "curriculum.components=[brevity]",
    "curriculum.steps=9",
)


@pytest.fixture(autouse=True)
def trap(project):
    project.add_rewards(TRAP)


def stopped(study, monkeypatch, after):
    with monkeypatch.context() as patch, pytest.raises(ComponentError, match="trapped"):
        patch.setenv("STOP_AFTER", str(after))
        execute(study)
    return study.run_folder(study.plan.runs[0])


def steps_played(project):
    path = project.path / "steps.txt"
    steps = list(map(int, path.read_text().split()))
    path.unlink()
    return steps


def same(first, second):
    assert metrics(first) == metrics(second)
    assert weights(first) == weights(second)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["model.lora={rank:2,dropout:0.3}", "train.trl.beta=0.1", "train.micro_batch=2"],
        ["train.trl={beta:0.5,sync_ref_model:true,ref_model_sync_steps:2,lr_scheduler_type:cosine}"],
        ["model.lora.rank=2", "train.trl={beta:0.5,sync_ref_model:true,ref_model_sync_steps:3}"],
        ["train.trl.num_iterations=3", "train.save_steps=1"],
        ["train.micro_batch_tokens=30", "train.trl.beta=0.1"],
    ],
    ids=["plain", "lora", "synced reference", "synced adapter", "several updates a batch", "several passes"],
)
def test_a_run_stopped_in_its_second_epoch(project, monkeypatch, settings):
    study = project.plan(*RUN, *settings)
    stopped(study, monkeypatch, after=6)
    steps_played(project)
    (resumed,) = execute(study)
    assert steps_played(project)[0] > 4
    assert [record["step"] for record in resumed.read_metrics()] == list(range(1, 13))
    same(resumed, *execute(project.plan(*RUN, *settings, "root=unbroken")))


@pytest.mark.parametrize("damaged", ["model.safetensors", "optimizer.pt", "manifest.json"])
def test_a_truncated_checkpoint_is_passed_over(project, monkeypatch, damaged):
    study = project.plan(*RUN)
    folder = stopped(study, monkeypatch, after=10)
    os.truncate(folder.checkpoint(8).path / damaged, 100)
    (folder.staging / "checkpoint-12").mkdir(parents=True)  # as a kill during a save leaves it
    steps_played(project)
    execute(study)
    assert steps_played(project) == list(range(5, 13))
    same(folder, *execute(project.plan(*RUN, "root=unbroken")))


def test_numerics_are_reused_on_resume_and_a_forced_change_is_flagged(project, monkeypatch):
    stopped(project.plan(*RUN, "train.micro_batch=2"), monkeypatch, after=5)
    study = project.plan(*RUN)
    folder = stopped(study, monkeypatch, after=9)
    assert (folder.provenance()["numerics"]["micro_batch"], folder.provenance()["numerics_changed"]) == (
        2,
        [],
    )
    execute(project.plan(*RUN, "train.micro_batch=4"))
    assert ("numerics_changed", 8) in [
        (flag.code, flag.step) for flag in run_flags(study, study.plan.runs[0])
    ]


def test_a_resume_keeps_the_tokens_of_a_pass(project, monkeypatch):
    stopped(project.plan(*RUN, "train.micro_batch_tokens=30"), monkeypatch, after=5)
    (resumed,) = execute(project.plan(*RUN))
    assert resumed.provenance()["numerics"]["micro_batch_tokens"] == 30
    same(resumed, *execute(project.plan(*RUN, "train.micro_batch_tokens=30", "root=unbroken")))


def fork(study, step, *overrides):
    planned = plan_fork(study, study.plan.runs[:1], step, list(overrides), None, dry_run=False)
    return execute(planned.study)[-1]


def test_40_steps_equal_20_extended_and_a_fork_at_20(project):
    long = project.plan(*RUN, "train.max_steps=40", "curriculum.steps=30", "root=unbroken")
    (unbroken,) = execute(long)
    execute(project.plan(*RUN, "train.max_steps=20", "curriculum.steps=30"))
    steps_played(project)
    same(unbroken, *execute(project.plan(*RUN, "train.max_steps=40", "curriculum.steps=30")))
    assert steps_played(project) == list(range(21, 41))
    forked = fork(long, 20)
    assert steps_played(project) == list(range(21, 41))
    assert forked.path != unbroken.path
    same(unbroken, forked)


@pytest.mark.parametrize(
    "setting",
    ["train.trl.lr_scheduler_type=linear", "curriculum.order_by=answer", "task.rewards=annealed.py"],
)
def test_a_run_whose_course_depends_on_its_end_starts_over(project, setting):
    annealed = "\ndef annealed(completions, trainer_state): return [trainer_state.max_steps] * 8"
    project.write("annealed.py", REWARDS + TRAP + annealed)
    execute(project.plan(*RUN, setting, "train.max_steps=2"))
    steps_played(project)
    execute(project.plan(*RUN, setting, "train.max_steps=3"))
    assert steps_played(project) == [1, 2, 3]


def test_a_fork_takes_its_changes_from_its_step_on_and_leaves_its_parent(project):
    study = project.plan(*RUN)
    (parent,) = execute(study)
    files = {path: checksum(path) for path in parent.path.rglob("*") if path.is_file()}
    child = fork(study, 4, "reward.weights.correct=5", "train.learning_rate=0.02")
    assert metrics(child)[:4] == metrics(parent)[:4]
    assert {(r["weights/correct"], r["learning_rate"]) for r in metrics(child)[4:]} == {(5, 0.02)}
    assert files == {path: checksum(path) for path in parent.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (5, [], "cannot be forked at step 5; you can fork at these steps: 4, 8, 12"),
        (12, [], "add train.max_steps above 12"),
        (4, ["eval.limit=3"], "evaluation settings of its study"),
        (4, ["name=other"], "add it to the study's original command"),
        (4, ["model.lora=true"], "must keep its parent's model.lora"),
        (4, ["reward.weights.corect=1"], "did you mean correct?"),
    ],
)
def test_a_fork_that_cannot_be_is_refused(project, step, overrides, message):
    study = project.plan(*RUN)
    execute(study)
    with pytest.raises(UserError) as refusal:
        fork(study, step, *overrides)
    assert message in str(refusal.value)


def test_a_fork_trains_nothing_else_and_its_block_is_scored_by_one_code(project, monkeypatch):
    study = project.plan(*RUN)
    stopped(study, monkeypatch, after=6)
    monkeypatch.chdir(project.path)
    project.add_rewards(TRAP + "# fixed\n")
    planned = plan_fork(study, study.plan.runs, 4, [], "fixed", dry_run=False)
    parent, child = planned.study.plan.runs
    assert [
        job.run.id
        for job in graph_of(planned.study, planned.train).values()
        if job.stage == "train" and job.wanted
    ] == [child.id]
    assert parent.start_cells == child.start_cells != study.plan.runs[0].start_cells
    assert parent.cells != study.plan.runs[0].cells

    assert (
        len(plan_evaluation(planned.study, ["eval.benchmarks.b=test.jsonl"], dry_run=True).study.plan.runs)
        == 2
    )
    with pytest.raises(UserError, match="another arm called fixed"):
        plan_fork(planned.study, [parent], 4, ["reward.weights.correct=2"], "fixed", dry_run=False)
