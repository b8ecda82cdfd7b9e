import json

import pytest

from tests.project import TOY

NINE_ARMS = {
    "baseline": (1, 3, 2, 1, 3),
    "uniform": (1, 1, 1, 1, 1),
    "outcome_only": (0, 0, 0, 0, 3),
    "no_outcome": (1, 3, 2, 1, 0),
    "strong_format": (3, 3, 2, 1, 3),
    "tool_focus": (1, 5, 1, 1, 3),
    "argument_focus": (1, 3, 4, 1, 3),
    "process_rich": (1, 3, 2, 3, 3),
    "no_curriculum": (1, 3, 2, 1, 3),
}


def configs(study):
    return {run.label: study.plan.config_of(run) for run in study.plan.runs}


def only(study):
    (config,) = configs(study).values()
    return config


def test_a_bare_dry_run_plans_the_nine_arms_and_starts_nothing(project):
    output = project.run("--dry-run").stdout
    folder = project.root / "reward_weights"
    assert len(json.loads((folder / "experiments_meta.json").read_text())["runs"]) == 27
    for arm, weights in NINE_ARMS.items():
        config = json.loads((folder / arm / "seed44" / "config.json").read_text())
        assert (tuple(config["reward"]["weights"].values()), config["seed"]) == (weights, 44)
        assert config["curriculum"]["components"] == (
            [] if arm == "no_curriculum" else ["tool", "argument", "outcome"]
        )
    assert "reward.weights.process=3" in output
    assert not (project.root / ".store" / "runs").exists()


def test_arms_are_named_by_their_option_or_their_values(project):
    study = project.plan("reward=glob(*_focus)", "seed=range(1,3)")
    assert study.plan.name == "tool_use-reward"
    assert list(configs(study)) == [
        "argument_focus/seed1",
        "argument_focus/seed2",
        "tool_focus/seed1",
        "tool_focus/seed2",
    ]
    study = project.plan("reward=uniform,baseline", "train.trl.learning_rate=1e-4,0.0001", "seed=42,42")
    assert list(configs(study)) == [
        f"reward={r},train.learning_rate=0.0001/seed42" for r in ("uniform", "baseline")
    ]
    assert study.plan.blocks[0].baseline.startswith("reward=uniform")


@pytest.mark.parametrize(
    ("overrides", "seeds"),
    [
        ([], [42]),
        (["seeds=three"], [42, 43, 44]),
        (["seeds=[1,2]"], [1, 2]),
        (["seeds=1,2"], [1, 2]),
        (["seed=7", "seeds=five"], [7]),
    ],
)
def test_seeds(project, overrides, seeds):
    assert [config.seed for config in configs(project.plan(*TOY, *overrides)).values()] == seeds


def test_adding_deleting_and_interpolating(project):
    study = project.plan(
        "+rate=0.01", "train.learning_rate=${rate}", "~reward.weights.tool", "++train.max_steps=7"
    )
    config = only(study)
    assert (config.train.learning_rate, config.reward.weights["tool"], config.train.max_steps) == (0.01, 0, 7)
    assert [notice.code for notice in study.plan.warnings] == ["long_curriculum"]  # and no unused_key


def test_a_config_may_read_the_seed(project):
    study = project.plan(*TOY, "warm_start.seed=${seed}", "seed=1,2")
    assert [config.warm_start.seed for config in configs(study).values()] == [1, 2]
    assert len({run.start for run in study.plan.runs}) == 2


def test_settings_without_effect_are_warned_of(project):
    assert [notice.code for notice in project.plan(*TOY, "+rate=1").plan.warnings] == ["unused_key"]
    assert [notice.code for notice in project.plan(*TOY, "curriculum.steps=2").plan.warnings] == [
        "inert_curriculum"
    ]


def test_the_users_folders_add_to_and_override_the_shipped_ones(project):
    project.write("conf/reward/baseline.yaml", "weights: {outcome: 2}")
    project.write("conf/train/short.yaml", "learning_rate: 1e-5\ntrl: {max_steps: 3}")
    config = only(project.plan("train=short"))
    assert config.reward.weights == {"format": 0, "tool": 0, "argument": 0, "process": 0, "outcome": 2}
    assert (config.train.learning_rate, config.train.max_steps) == (1e-5, 3)
    assert "default, dr_grpo, grpo, short" in project.run("--help").stdout


def test_a_sweep_file_with_blocks(project):
    project.write_rows("other.jsonl", [{"question": "9+9=", "answer": 18}])
    sweep = """
        overrides: {task: toy, model: toy}
        by: {task.data: [train.jsonl, other.jsonl]}
        baseline: plain
        seeds: [1, 2]
        arms:
          short: [reward.weights.brevity=0.5, train.max_steps=2]
          plain: {reward: {weights: {brevity: 0}}}
    """
    project.write("sweeps/mine.yaml", sweep)
    study = project.plan("sweep=mine", "train.max_steps=6", multirun=False)
    assert [(b.label, b.baseline) for b in study.plan.blocks] == [
        ("task.data=train.jsonl", "plain"),
        ("task.data=other.jsonl", "plain"),
    ]
    assert {run.arm: run.steps for run in study.plan.runs} == {"short": 2, "plain": 6}
    assert (len(study.plan.runs), len({run.start for run in study.plan.runs})) == (8, 2)


def test_experiments_picks_arms(project):
    project.run("--dry_run", "--experiments", "uniform", "no_curriculum", "seed=1")
    assert [run.label for run in project.study("reward_weights").plan.runs] == [
        "uniform/seed1",
        "no_curriculum/seed1",
    ]


@pytest.mark.parametrize(
    "content", [{"tool": 9, "curriculum_steps": 5}, {"weights": {"tool": 9}, "curriculum_steps": 5}]
)
def test_a_reward_file(project, content):
    study = project.plan(reward_config=project.write("mine.json", json.dumps(content)), dry_run=True)
    config = configs(study)["mine/seed42"]
    assert (config.reward.weights["tool"], config.reward.weights["outcome"], config.curriculum.steps) == (
        9,
        3,
        5,
    )


def test_epochs_become_steps(project):
    assert only(project.plan(*TOY, "train.epochs=3")).train.max_steps == 8 * 3 / 2


def test_a_quick_test_shares_only_the_warm_start_with_a_full_study(project):
    quick, full = (project.plan(*TOY, "train.max_steps=10", quick_test=flag).plan for flag in (True, False))
    assert (quick.name, quick.runs[0].start) == ("study-quick", full.runs[0].start)
    assert quick.runs[0].id != full.runs[0].id
    assert project.plan(*TOY, "train.max_steps=500", quick_test=True).plan.runs[0].steps == 10


def test_a_path_needs_no_quotes(project):
    path = project.write_rows("données (v=2)/train.jsonl", [{"question": "1", "answer": 1}])
    assert only(project.plan(*TOY, "task.data=données (v=2)/train.jsonl")).task.data == str(path)


def test_hydras_launcher_spellings(project):
    hydra = ("timeout_min=30", "partition=gpu", "gpus_per_node=2", "array_parallelism=4", "mem_per_cpu=2G")
    overrides = [f"hydra.launcher.{setting}" for setting in hydra]
    launcher = only(project.plan(*TOY, "hydra/launcher=submitit_slurm", *overrides)).launcher
    assert (launcher.kind, launcher.timeout_min, launcher.partition) == ("slurm", 30, "gpu")
    assert (launcher.gpus_per_run, launcher.slots, launcher.sbatch) == (2, 4, {"mem_per_cpu": "2G"})


def test_planning_status_and_reports_import_no_torch(project):
    guard = project.write("guard/torch.py", "raise SystemExit('torch was imported')").parent
    env = {"PYTHONPATH": f"{guard}:{__file__.rpartition('/tests/')[0]}"}
    project.run(*TOY, "--dry_run", env=env)
    project.run("status", "study", env=env)
    project.run("report", "study", env=env)


def test_an_override_may_follow_an_arm_that_is_named_like_one(project):
    arms = ("reward.weights.brevity=0,1", "--experiments", "reward.weights.brevity=0")
    project.run("-m", *TOY, "--dry_run", "--root", "artifacts/else where", *arms, "seed=1")
    assert [run.label for run in project.study("else where/study").plan.runs] == [
        "reward.weights.brevity=0/seed1"
    ]
