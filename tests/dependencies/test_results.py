"""Which stored results a later command takes, and that one id never stands for two."""

import json
import shutil

import pytest

from ablate.cli.main import main
from ablate.launch.gc import find_garbage, free
from ablate.planning.amend import plan_fork
from ablate.planning.planner import save
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import Scheduler, states, take_snapshot
from ablate.spec.errors import UserError
from ablate.store.study import Study
from tests.jobs import execute
from tests.project import REWARDS, TOY, Project, weights

ALL_STAGES = ("warm_start", "train", "evaluate")
STUDY = (*TOY, "reward.weights.brevity=1,2", "train.keep_optimizer=2")
FIRST, SECOND = "reward.weights.brevity=1", "reward.weights.brevity=2"
EDITED = REWARDS.replace("/ 10", "/ 20")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished") / "project")
    execute(save(project.planned(*STUDY)), ALL_STAGES)
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    shutil.copytree(finished.path, tmp_path / "project", symlinks=True)
    monkeypatch.chdir(tmp_path / "project")
    return Project(tmp_path / "project", toy=False)


def missing(study, stage="train"):
    return [
        job.run.arm
        for job in graph_of(study).values()
        if job.stage == stage and job.wanted and not job.done()
    ]


def training_states(study):
    return [state for job, state in Scheduler(graph_of(study)).look().items() if job.stage == "train"]


def unused_runs(study):
    return [item for item in find_garbage(study.store, False, False) if "a run" in item.reason]


def test_retrain_makes_new_ids_and_the_old_runs_stay_until_gc(project):
    old = project.study().plan.runs
    assert missing(save(project.planned(*STUDY, retrain=[], dry_run=True))) == [FIRST, SECOND]
    assert not missing(project.plan(*STUDY))
    with pytest.raises(UserError, match="--retrain brevity: no such arm"):
        project.plan(*STUDY, retrain=["brevity"])

    save(project.planned(*STUDY, retrain=[SECOND]))
    study = save(project.planned(*STUDY))  # as after Ctrl-C
    assert missing(study) == [SECOND] and study.plan.runs[0].start_cells != old[0].start_cells
    assert not unused_runs(study)
    execute(study, ALL_STAGES)
    (garbage,) = unused_runs(study)
    assert garbage.path.name == old[1].id and free(garbage)
    assert not missing(project.plan(*STUDY))
    assert project.plan(*STUDY, retrain=[SECOND]).plan.runs[1].id not in (old[1].id, study.plan.runs[1].id)


def test_reuse_works_after_an_interrupted_launch_and_is_remembered(project):
    project.write("rewards.py", EDITED)
    planned = project.planned(*STUDY)
    assert "will be trained again: rewards.py changed (--reuse" in planned.notes[0]
    assert not unused_runs(save(planned))
    assert not missing(save(project.planned(*STUDY, reuse=True)))
    project.write("rewards.py", EDITED + "# a comment\n")
    study = save(project.planned(*STUDY))
    assert not missing(study) and {run.reused for run in study.plan.runs} == {"rewards.py changed"}
    project.write("rewards.py", REWARDS.replace("/ 10", "/ 30"))
    assert missing(project.plan(*STUDY)) == [FIRST, SECOND]
    project.write("rewards.py", REWARDS)
    study = project.plan(*STUDY)
    assert not missing(study) and not any(run.reused for run in study.plan.runs)


def test_a_score_belongs_to_the_weights_that_earned_it(project):
    old = project.study().plan.runs[0]
    shutil.rmtree(project.study().run_folder(old).path)
    planned = project.planned(*STUDY)
    assert planned.notes == [f"{old.label} will be trained again: its weights were deleted"]
    assert missing(planned.study) == missing(planned.study, "evaluate") == [FIRST]
    assert planned.study.plan.runs[0].id != old.id


def test_a_fork_is_made_again_from_its_new_parent(project):
    study = project.study()
    execute(save(plan_fork(study, study.plan.runs[:1], 2, ["train.learning_rate=0.01"], "late", False)))
    project.write("rewards.py", REWARDS + "# a comment\n")
    assert not missing(save(project.planned(*STUDY)))

    project.write("rewards.py", EDITED)
    assert [run.arm for run in project.plan(*TOY, SECOND).plan.runs] == ["uniform"]  # its parent is outdated
    study = save(project.planned(*STUDY, "train.save_steps=3"))
    parent, _, fork = study.plan.runs
    assert fork.fork.run == parent.id and study.plan.config_of(fork).train.learning_rate == 0.01
    assert training_states(study) == ["ready", "ready", "waiting"]
    of_parent, _, of_fork = execute(study)
    assert of_fork.provenance()["continues"] == parent.id and weights(of_fork) != weights(of_parent)


@pytest.mark.parametrize("state", ["diverged", "failed", "pending"])
def test_a_fork_does_not_wait_for_a_parent_that_has_saved_its_checkpoint(project, state):
    study = project.study()
    study = save(plan_fork(study, study.plan.runs[:1], 2, ["train.learning_rate=0.01"], "late", False))
    parent = study.run_folder(study.plan.runs[0])
    shutil.rmtree(parent.final)
    parent.update(state=state)
    graph = graph_of(study)
    (fork,) = (job for job in graph.values() if job.stage == "train" and job.run.fork)
    assert states(graph, take_snapshot(graph))[fork] == "ready"


def test_two_forks_at_once_are_both_kept(project):
    study = project.study()
    forks = [plan_fork(study, study.plan.runs[:1], 2, [], name, False) for name in ("one", "two")]
    for planned in forks:
        save(planned)
    assert sorted(arm.name for arm in project.study().plan.arms) == ["one", FIRST, SECOND, "two"]


def test_a_longer_run_goes_on_from_a_shorter_one_after_a_harmless_edit_only(project):
    project.write("rewards.py", REWARDS + "# a comment\n")
    (longer,) = execute(save(project.planned(*TOY, FIRST, "train.max_steps=5", "name=longer")))
    assert longer.provenance()["continues"] == project.study().plan.runs[0].id
    project.write("rewards.py", EDITED)
    (other,) = execute(save(project.planned(*TOY, FIRST, "train.max_steps=6", "name=longer")))
    assert "continues" not in other.provenance()


def test_a_readme_beside_a_model_changes_nothing(project):
    study = project.study()
    shutil.copytree(study.run_folder(study.plan.runs[0]).final, project.path / "model")
    command = ("task=toy", "model=./model", "train.max_steps=1", "train.prompts_per_step=1", "name=own")
    study = save(project.planned(*command))
    project.write("model/README.md", "# My model\n")  # while its jobs are waiting
    execute(study, ALL_STAGES)
    project.write("model/README.md", "# My best model\n")
    assert all(job.done() for job in graph_of(project.plan(*command)).values())
    project.write("model/generation_config.json", json.dumps({"eos_token_id": 5}))
    assert "will be trained again: model changed" in project.planned(*command).notes[0]


def test_equal_code_in_two_folders_is_two_runs(project):
    """Each may yet read the files that lie beside it."""
    for folder in "ab":
        project.write(f"{folder}/rewards.py", EDITED)
    first, second = project.plan(*TOY, "task.rewards=a/rewards.py,b/rewards.py").plan.runs
    assert first.id != second.id


TASK = """
from typing import Annotated

from ablate.spec.schema import Role
from ablate.tasks.prompts import Prompts


class Mine(Prompts):
    class Config(Prompts.Config):
        words: Annotated[str, Role.FILE, Role.SCORING] = "words.txt"
        rubric: Annotated[str, Role.FILE, Role.EVAL_ONLY] = "rubric.txt"
        workers: Annotated[int, Role.UNHASHED] = 1
"""


def test_the_roles_in_a_users_config_count_as_in_a_built_in_one(project):
    project.write("mine.py", TASK)
    for name in ("words.txt", "rubric.txt"):
        project.write(name, "a")
    command = (*TOY, "task._target_=mine.py:Mine", "name=mine")

    def ids(*overrides):
        (run,) = project.plan(*command, *overrides).plan.runs
        return run.start, run.id, run.cells[-1].id

    before = save(project.planned(*command)) and ids()
    assert ids("+task.workers=8") == before
    for name, same in (("rubric.txt", [True, True, False]), ("words.txt", [True, False, False])):
        project.write(name, "b")
        assert [old == new for old, new in zip(before, ids(), strict=True)] == same
    with pytest.raises(UserError, match=r"task\.words: word\.txt does not exist"):
        ids("+task.words=word.txt")


def reported(capsys, path):
    assert main(["report", str(path), "--no_plots", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["arms"]


def test_a_study_that_was_copied_or_moved(project, tmp_path, capsys):
    from ablate.launch.session import wrap_up

    wrap_up(project.study())
    table = reported(capsys, "study")
    shutil.copytree(project.root / "study", tmp_path / "whole")
    assert reported(capsys, tmp_path / "whole") == table

    links = shutil.copytree(project.root / "study", tmp_path / "links", symlinks=True)
    stored = (links / "ablation_table.md").read_text()
    assert main(["report", str(links)]) == 2 and "cp -rL" in capsys.readouterr().err
    assert (links / "ablation_table.md").read_text() == stored

    (project.root / "old").mkdir()
    moved = (project.root / "study").rename(project.root / "old" / "study")
    assert not find_garbage(Study.open(moved).store, False, False)
    assert reported(capsys, moved) == table
