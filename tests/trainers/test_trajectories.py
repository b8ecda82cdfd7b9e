"""`train.keep_trajectories`, through everything that can happen to a run."""

from statistics import fmean, stdev

import pytest

import ablate
from ablate.launch.gc import find_garbage, free
from ablate.planning.amend import plan_fork
from ablate.planning.planner import save
from ablate.report.export import export
from ablate.report.publish import publish
from ablate.spec.errors import UserError
from ablate.store.view import link_run
from tests.jobs import execute
from tests.project import TOY, metrics, weights
from tests.trainers.test_resume import TRAP, stopped

KEPT = (*TOY, "train.keep_trajectories=true")
ALL_STAGES = ("warm_start", "train", "evaluate")


def contents(folder):
    return {step: folder.trajectories.file(step).read_bytes() for step in folder.trajectories.steps()}


def test_each_episode_is_kept_with_what_it_was_trained_on(project):
    study = project.plan(*KEPT, "reward.weights.brevity=0.5")
    study.save()
    (folder,) = execute(study, ALL_STAGES)
    frame = ablate.load(study.path).trajectories()
    assert frame.groupby(["step", "group"]).size().to_dict() == {
        (s, g): 4 for s in (1, 2, 3, 4) for g in (0, 1)
    }
    assert list(frame.reward) == pytest.approx(frame["components.correct"] + frame["components.brevity"] / 2)
    assert list(frame["components.brevity"]) == [-len(turns[0]["text"]) / 10 for turns in frame.turns]
    logged = [record["reward_mean"] for record in folder.read_metrics()]
    assert list(frame.groupby("step").reward.mean()) == pytest.approx(logged)
    for _, group in frame.groupby(["step", "group"]):
        expected = (group.reward - fmean(group.reward)) / (stdev(group.reward) + 1e-4)
        assert list(group.advantage) == pytest.approx(list(expected), abs=1e-5)
        assert group.prompt.nunique() == 1
    assert frame.advantage.abs().max() > 0.5
    assert set(ablate.load(study.path).trajectories(step=3).step) == {3}

    link_run(study, study.plan.runs[0])
    assert (study.path / "uniform" / "seed42" / "trajectories" / "step_4.jsonl.gz").is_file()
    for item in find_garbage(study.store, checkpoints=True, set_aside=True):
        free(item)
    assert len(folder.checkpoints()) == 1
    assert ablate.load(export(study, project.path / "all", "all").path).trajectories().equals(frame)
    with pytest.raises(UserError, match=r"train\.keep_trajectories=true"):
        ablate.load(export(study, project.path / "light").path).trajectories()

    folder.trajectories.file(2).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match=r"step_2\.jsonl\.gz is damaged"):
        assert set(ablate.load(study.path).trajectories().step) == {1, 3, 4}
    publish(study, figures=False)
    assert "Unreadable trajectories: uniform/seed42, step 2" in (study.path / "report.html").read_text()


def test_keeping_changes_no_result_and_asking_too_late_is_reported(project):
    (plain,) = execute(project.plan(*TOY), ALL_STAGES)
    (kept,) = execute(project.plan(*KEPT, "root=other"))
    assert (kept.path.name, weights(kept), metrics(kept)) == (plain.path.name, weights(plain), metrics(plain))
    assert not plain.trajectories.path.exists()
    longer = project.plan(*KEPT, "train.max_steps=6")
    assert execute(longer, ALL_STAGES)[0].trajectories.steps() == [5, 6]
    warnings = {w["code"]: w["message"] for w in publish(longer, figures=False).summary["warnings"]}
    assert "uniform/seed42 (4 of 6 batches)" in warnings["trajectories_not_kept"]


def test_a_resumed_extended_or_forked_run_has_an_unbroken_ones(project, monkeypatch):
    project.add_rewards(TRAP)
    (unbroken,) = execute(project.plan(*KEPT, "train.max_steps=6", "root=unbroken"))
    study = project.plan(*KEPT)
    folder = stopped(study, monkeypatch, after=3)
    assert folder.trajectories.steps() == [1, 2, 3]
    assert stopped(study, monkeypatch, after=2).trajectories.steps() == [1, 2]  # as far as its checkpoint
    execute(study)
    longer = save(project.planned(*KEPT, "train.max_steps=6"))
    (extended,) = execute(longer)
    assert contents(extended) == contents(unbroken) and list(contents(folder)) == [1, 2, 3, 4]

    _, fork = execute(
        plan_fork(longer, longer.plan.runs, 2, ["reward.weights.noise=0"], "quiet", False).study
    )
    same = [step for step, content in contents(fork).items() if content == contents(unbroken)[step]]
    assert (same, fork.trajectories.steps()) == ([1, 2], [1, 2, 3, 4, 5, 6])
    assert contents(extended) == contents(unbroken)


def test_a_batch_that_serves_several_updates_is_kept_once(project):
    study = project.plan(*KEPT, "train.trl.num_iterations=2")
    assert execute(study, ALL_STAGES)[0].trajectories.steps() == [1, 3]
    assert "trajectories_not_kept" not in str(publish(study, figures=False).summary["warnings"])
