"""Control arms, in real training."""

from itertools import groupby
from statistics import fmean, stdev

import pytest

from ablate.planning.amend import plan_fork
from ablate.planning.planner import save
from ablate.rewards.controls import paid_scores
from tests.jobs import execute
from tests.project import TOY, metrics, weights
from tests.report.studies import run_flags
from tests.trainers.test_resume import TRAP, same, stopped

KEPT = (*TOY, "train.keep_trajectories=true")


def episodes(folder, step):
    return list(folder.trajectories.read(step))


def groups(folder, step):
    return [list(group) for _, group in groupby(episodes(folder, step), lambda episode: episode["group"])]


def paid(folder):
    return [[episode["reward"] for episode in episodes(folder, step)] for step in folder.trajectories.steps()]


def test_controls_see_the_baselines_prompts_and_are_paid_otherwise(project):
    study = project.plan(*KEPT, "controls=[random,shuffled]")
    real, noise, shuffled = folders = execute(study)
    assert len({weights(folder) for folder in folders}) == 3
    for step in (1, 2, 3, 4):
        assert len({tuple(e["prompt"] for e in episodes(folder, step)) for folder in folders}) == 1
    first_turns = [[episode["turns"] for episode in episodes(folder, 1)] for folder in folders]
    assert first_turns[0] == first_turns[1] == first_turns[2]

    moved = 0
    for group in (group for step in (1, 2, 3, 4) for group in groups(shuffled, step)):
        own, dealt = [sum(e["components"].values()) for e in group], [e["reward"] for e in group]
        assert sorted(dealt) == pytest.approx(sorted(own))
        moved += dealt != pytest.approx(own)
    assert moved
    assert metrics(shuffled)[0]["reward_mean"] == metrics(real)[0]["reward_mean"]

    config = study.plan.config_of(study.plan.runs[1])
    for step, record in enumerate(metrics(noise)):
        expected, _ = paid_scores(config, [{"r": 0.0}] * 8, {"r": 1}, step)
        assert paid(noise)[step] == [score["r"] for score in expected]
        assert record["reward_mean"] == pytest.approx(fmean(paid(noise)[step]))
        assert (record["weights/correct"], record["weights/brevity"]) == (0, 0)
    assert metrics(noise)[0]["rewards/brevity/mean"] == metrics(real)[0]["rewards/brevity/mean"]

    for group in (*groups(noise, 2), *groups(shuffled, 2)):
        rewards = [episode["reward"] for episode in group]
        expected = [(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]
        assert [episode["advantage"] for episode in group] == pytest.approx(expected, abs=1e-6)


def test_the_chance_in_a_users_code_is_as_in_the_other_arms(project):
    project.add_rewards(TRAP)
    real, *controls = execute(project.plan(*TOY, "controls=[random,shuffled]"))
    for control in controls:
        assert metrics(control)[0]["rewards/noise/mean"] == metrics(real)[0]["rewards/noise/mean"]


@pytest.mark.parametrize(
    "settings",
    [["reward.control=random"], ["reward.control=shuffled", "train.trl.num_iterations=2"]],
    ids=["random", "shuffled, with two updates a batch"],
)
def test_a_stopped_control_equals_an_unbroken_one(project, monkeypatch, settings):
    project.add_rewards(TRAP)
    run = (*KEPT, "train.max_steps=6", *settings)
    study = project.plan(*run)
    assert stopped(study, monkeypatch, after=4).last_saved_step() == 4
    (resumed,), (unbroken,) = execute(study), execute(project.plan(*run, "root=unbroken"))
    same(resumed, unbroken)
    assert paid(resumed) == paid(unbroken)


def test_the_noise_follows_the_seed_and_not_the_micro_batch_or_the_weights(project):
    run = (*KEPT, "reward.control=random", "train.max_steps=2")
    first, second = execute(project.plan(*run, "seed=1,2"))
    (other,) = execute(project.plan(*run, "seed=1", "train.micro_batch=2", "reward.weights.brevity=-3"))
    assert paid(first) == paid(other) != paid(second)
    assert paid(first)[0] != paid(first)[1]


@pytest.mark.parametrize("normalize", ["false", "true"])
def test_the_corner_of_a_factorial_without_a_reward_ends_as_it_began(project, normalize):
    words = (*TOY, "design=factorial", f"reward.normalize={normalize}")
    study = project.plan(*words, experiments=["no_correct+no_brevity"])
    (folder,), (run,) = execute(study), study.plan.runs
    assert weights(folder) == weights(study.store.start(run.start))
    assert run_flags(study, run) == []


def test_a_fork_may_become_a_control_and_stays_one(project):
    study = save(project.planned(*KEPT))
    execute(study)
    forked = save(plan_fork(study, study.plan.runs, 2, ["reward.control=random"], "noise", dry_run=False))
    real, noise = execute(forked)
    assert paid(noise)[:2] == paid(real)[:2]
    assert all(0 < reward < 1 for reward in paid(noise)[2])
    assert [arm.control for arm in project.plan(*KEPT).plan.arms] == [None, "random"]


@pytest.mark.slow
def test_two_processes_pay_the_noise_of_one(project):
    words = (*KEPT, "reward.control=random", "train.max_steps=2")
    project.run(*words, "launcher=accelerate", "launcher.processes=2")
    (spread,), (single,) = project.folders().values(), execute(project.plan(*words, "root=single"))
    assert spread.provenance()["numerics"]["processes"] == 2
    assert paid(spread) == paid(single)
