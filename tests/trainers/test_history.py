"""What a study keeps from one command to the next."""

import os
import shutil

from ablate.launch.cancel import cancel_runs
from ablate.launch.gc import find_garbage
from ablate.launch.session import begin
from ablate.planning.amend import plan_evaluation, plan_fork
from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from ablate.scheduling.scheduler import run_state
from ablate.store.study import Study
from tests.jobs import execute
from tests.project import TOY

ALL_STAGES = ("warm_start", "train", "evaluate")


def planned(project, *overrides):
    return plan_study(Request([*TOY, "train.max_steps=3", *overrides], multirun=True, project=project.path))


def garbage(study, set_aside=False):
    return sorted(item.reason for item in find_garbage(study.store, checkpoints=False, set_aside=set_aside))


def test_what_a_command_leaves_out_is_kept_and_what_it_replaces_is_garbage(project):
    execute(save(planned(project, "seed=1,2", "eval.benchmarks.seen=train.jsonl")), ALL_STAGES)
    narrower = planned(project, "seed=1")
    assert narrower.notes == [
        "This command leaves uniform/seed2 out of the table; the results stay in the store"
    ]
    save(narrower)
    study = save(planned(project, "seed=1"))
    assert garbage(study) == []
    assert garbage(study, set_aside=True) == [
        "a run that no study uses",
        *["an evaluation that no study uses"] * 4,
    ]
    replacing = save(planned(project, "seed=1,2", "train.learning_rate=0.5"))
    assert "a run that no study uses" not in garbage(replacing)  # until the new ones are finished
    execute(replacing)
    assert garbage(replacing).count("a run that no study uses") == 2


def test_a_fork_returns_with_its_block_and_leaves_with_its_folder(project):
    blocks = ("by=train.prompts_per_step", "train.prompts_per_step=1,2")
    study = save(planned(project, *blocks))
    execute(study)
    save(plan_fork(study, study.plan.runs[1:], 2, [], "late", dry_run=False))
    assert len(save(planned(project, "train.prompts_per_step=1")).plan.runs) == 1
    study = save(planned(project, *blocks))
    assert study.plan.runs[-1].label == "train.prompts_per_step=2/late/seed42"
    shutil.rmtree((study.path / study.plan.runs[-1].path).parent)
    assert [len(save(planned(project, *blocks)).plan.runs) for _ in range(2)] == [2, 2]


def test_a_project_that_was_moved_with_its_root(project):
    before = save(planned(project)).plan.runs
    moved = project.path.rename(project.path.with_name("moved"))
    plan = plan_evaluation(Study.open(moved / "artifacts" / "study"), [], dry_run=True).study.plan
    assert plan.config_of(plan.runs[0]).task.data == str(moved / "train.jsonl")
    assert plan.runs == before


def test_cancelling_spares_what_another_study_is_waiting_for(project):
    other = planned(project, "name=other", "seed=2")
    begin(save(other), other.launcher, None).set_driver(os.getpid())
    study = save(planned(project, "seed=1"))
    assert cancel_runs(study, study.plan.runs)[0] == 2  # training and evaluation, not the start policy's
    assert run_state(study, study.plan.runs[0])[0] == "cancelled"
    assert study.store.start(study.plan.runs[0].start).unfinished_state() == "pending"
