"""`design=` and `controls=`: which arms they make, alone and with the rest of a sweep."""

import argparse
import re

import pytest

import ablate
from ablate.cli.commands.completion import _arms
from ablate.planning.planner import save
from ablate.report.factors import grid_keys
from ablate.spec.errors import UserError
from tests.project import TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")

FULL = {"format": 1, "tool": 3, "argument": 2, "process": 1, "outcome": 3}
RATES = "train.learning_rate=0.1,0.2"
THIRD = "def third(completions, **kwargs):\n    return [len(text) for text in completions]\n"


def names(study):
    return ["/".join(filter(None, [arm.block, arm.name])) for arm in study.plan.arms]


def weights(study):
    """Each arm's weights, without those that are 0."""
    found = {arm.name: arm.setup.config["reward"]["weights"] for arm in study.plan.arms}
    return {name: {c: weight for c, weight in own.items() if weight} for name, own in found.items()}


def ids(study):
    return {run.arm: run.id for run in study.plan.runs}


def codes(planned):
    return {finding.code for finding in planned.findings} - {"few_seeds", "smallest_gap"}


def test_leave_one_out_needs_no_other_word(project):
    planned = project.planned("design=leave_one_out", "seed=1", multirun=False, dry_run=True)
    study = planned.study
    without = {f"no_{name}": {c: w for c, w in FULL.items() if c != name} for name in FULL}
    assert weights(study) == {"full": FULL} | without
    assert (study.plan.name, len(study.plan.runs)) == ("tool_use-leave_one_out", 6)
    assert (study.plan.blocks[0].baseline, codes(planned)) == ("full", set())

    by_hand = ids(project.plan("reward=baseline,no_outcome", "seed=1"))
    assert (ids(study)["full"], ids(study)["no_outcome"]) == (by_hand["baseline"], by_hand["no_outcome"])


def test_add_one_starts_from_its_core_and_keeps_the_curriculum(project):
    planned = project.planned("design.core=[outcome]", "design=add_one")
    added = {f"with_{name}": {name: FULL[name], "outcome": 3} for name in FULL if name != "outcome"}
    assert weights(planned.study) == {"core": {"outcome": 3}} | added
    assert codes(planned) == set()
    assert ids(planned.study)["core"] == ids(project.plan("reward=outcome_only"))["outcome_only"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("design=leave_one_out design.components=[tool]", {"full": "ftapo", "no_tool": "fapo"}),
        ("design=add_one design.core=outcome design.components=tool", {"core": "o", "with_tool": "to"}),
        ("design=add_one design.core=[] design.components=tool", {"core": "", "with_tool": "t"}),
        (
            "design=factorial design.core=format,tool,argument,process",
            {"full": "ftapo", "no_outcome": "ftap"},
        ),
    ],
)
def test_components_and_core_narrow_each_design(project, words, expected):
    found = weights(project.plan(*words.split(), multirun=False))
    assert {arm: "".join(name[0] for name in own) for arm, own in found.items()} == expected


def test_a_factorial_of_all_of_a_users_components_has_a_corner_without_reward(project):
    planned = project.planned(*TOY, "design=factorial", "reward.weights.brevity=-2", "controls=[random]")
    arms = planned.study.plan.arms
    assert {arm.name: arm.swept for arm in arms} == {
        "full": {"correct": "on", "brevity": "on"},
        "no_correct": {"correct": "off", "brevity": "on"},
        "no_brevity": {"correct": "on", "brevity": "off"},
        "no_correct+no_brevity": {"correct": "off", "brevity": "off"},
        "random": {},
    }
    assert grid_keys(arms) == ["correct", "brevity"]
    assert [arm.control for arm in arms] == [None, None, None, None, "random"]
    assert weights(planned.study)["no_correct"] == {"brevity": -2}
    assert (codes(planned), planned.study.plan.warnings) == ({"no_reward"}, [])


def test_a_component_without_weight_gets_no_arm_and_a_punished_one_keeps_its_direction(project):
    project.add_rewards(THIRD)
    words = (*TOY, "reward.weights={brevity:0,third:-1}")
    assert names(project.plan(*words, "design=leave_one_out")) == ["full", "no_correct", "no_third"]
    (block,) = project.plan(*words, "design=add_one", "design.core=[correct]").plan.blocks
    assert block.directions["third"] is None


def test_components_named_like_folders_and_keys(project):
    project.add_rewards("".join(THIRD.replace("third", name) for name in ("start", "arm")))
    study = save(project.planned(*TOY, "design=factorial", "design.components=[start,arm]"))
    assert study.plan.arms[1].swept == {"start": "off", "component.arm": "on"}
    assert (study.path / "no_start" / "seed42" / "config.json").is_file()


def test_a_weight_that_follows_a_dropped_one_stays(project):
    tied = ("reward.weights.correct=2", "reward.weights.brevity=${reward.weights.correct}")
    assert weights(project.plan(*TOY, *tied, "design=leave_one_out"))["no_correct"] == {"brevity": 2}


def test_a_task_that_states_its_prices_states_those_of_each_arm(project):
    priced = ("task=verify", "reward.weights={per_explore:0.1,row_per_explore:1}")
    study = project.plan(*priced, "design=leave_one_out")
    assert weights(study)["no_per_explore"] == {"correct": 1, "row_per_usd": 1}
    assert (
        ids(study)["no_per_explore"]
        == ids(project.plan("task=verify", "reward.weights.per_explore=0"))["priced"]
    )
    stated = [arm.setup.config["task"]["stated_weights"]["per_explore"] for arm in study.plan.arms]
    assert stated == [0.1, 0.1, 0, 0.1]


def test_normalizing_is_warned_of_only_where_the_scale_counts(project):
    words = (*TOY, "design=leave_one_out", "reward.normalize=true", "advantage=unscaled")
    assert "rescaled_reward" not in codes(project.planned(*words))
    (warning,) = project.plan(*words, "train.trl.beta=0.1").plan.warnings
    assert (warning.code, "no_correct and no_brevity" in warning.message) == ("rescaled_reward", True)


def test_a_curriculum_is_judged_on_the_full_reward(project):
    words = (*TOY, "design=leave_one_out", "curriculum.steps=2")
    assert codes(project.planned(*words, "curriculum.components=[brevity]")) == set()
    assert codes(project.planned(*words, "curriculum.components=[brevity,correct]")) == {"inert_curriculum"}


NARROW = (*TOY, "design=leave_one_out", "design.components=[brevity]", "controls=[random]")


def test_on_a_grid_every_point_gets_the_design_and_the_block_one_control(project):
    planned = project.planned(*NARROW, RATES, "baseline=train.learning_rate=0.2")
    study = planned.study
    points = [f"train.learning_rate={rate},{arm}" for rate in (0.1, 0.2) for arm in ("full", "no_brevity")]
    assert (names(study), study.plan.blocks[0].baseline) == ([*points, "random"], points[2])
    assert grid_keys(study.plan.arms) == ["train.learning_rate", "design"]
    assert study.plan.arms[-1].setup.config["train"]["learning_rate"] == 0.2
    assert codes(planned) == set()


def test_each_block_and_each_candidate_gets_the_design_and_the_controls(project):
    arms = ("full", "no_brevity", "random")
    blocks = project.plan(*NARROW, RATES, "by=train.learning_rate")
    assert set(names(blocks)) == {f"train.learning_rate={r}/{arm}" for r in (0.1, 0.2) for arm in arms}
    assert [block.baseline for block in blocks.plan.blocks] == ["full", "full"]

    dev = "eval.benchmarks.dev=train.jsonl"
    tuned = project.plan(*NARROW, RATES, "tune=[train.learning_rate]", dev).plan.arms
    found = {
        (a.row_name, a.tuned["train.learning_rate"], a.setup.config["train"]["learning_rate"]) for a in tuned
    }
    assert found == {(arm, str(rate), rate) for arm in arms for rate in (0.1, 0.2)}


def test_picking_and_retraining_arms(project):
    def picked(*arms):
        return names(project.plan(*NARROW, RATES, experiments=list(arms)))

    first, second = "train.learning_rate=0.1,no_brevity", "train.learning_rate=0.2,no_brevity"
    assert picked("no_brevity") == [first, second, "random"]
    assert picked(first) == [first, "random"]
    assert picked("random") == ["random"]
    assert names(project.plan("design=leave_one_out", experiments=["no_tool"])) == ["no_tool"]

    study = save(project.planned(*NARROW))
    for run in study.plan.runs:
        study.run_folder(run).final.mkdir(parents=True)
    before = ids(study)
    after = ids(project.plan(*NARROW, retrain=["no_brevity"]))
    assert [arm for arm in before if before[arm] != after[arm]] == ["no_brevity"]
    assert ids(project.plan(*NARROW, experiments=["no_brevity"]))["random"] == before["random"]


def test_in_a_sweep_file_and_in_an_experiment(project):
    sweep = """
        overrides: [task=toy, model=toy]
        design: {kind: add_one, core: [correct]}
        controls: [shuffled]
        baseline: fast
        arms: {slow: {train.learning_rate: 0.1}, fast: {train.learning_rate: 0.2}}
    """
    project.write("sweeps/own.yaml", sweep)
    study = project.plan("sweep=own")
    assert names(study) == ["slow,core", "slow,with_brevity", "fast,core", "fast,with_brevity", "shuffled"]
    assert (study.plan.name, study.plan.blocks[0].baseline) == ("own", "fast,core")
    assert names(project.plan("sweep=own", experiments=["slow"])) == ["slow,core", "slow,with_brevity"]
    assert names(project.plan("sweep=own", "design=none", "controls=[]")) == ["slow", "fast"]
    assert project.plan("sweep=own", "design=factorial").plan.name == "own-factorial"

    project.write("conf/experiment/e.yaml", "# @package _global_\ndesign: add_one\ncontrols: random")
    assert names(project.plan(*TOY, "+experiment=e", "design.core=[correct]")) == [
        "core",
        "with_brevity",
        "random",
    ]


def test_from_python_and_at_the_tab_key(project, monkeypatch):
    monkeypatch.chdir(project.path)
    words = [*TOY, "design=leave_one_out", "controls=random,shuffled"]
    expected = ["full", "no_correct", "no_brevity", "random", "shuffled"]
    line = argparse.Namespace(overrides=words, experiments=[], root=None)
    assert set(_arms("", line)) == {"full", "random", "shuffled"}
    assert len(ablate.plan(words).runs) == len(expected)
    assert names(save(project.planned(*words))) == expected
    assert set(_arms("", line)) == set(expected)


def test_controls_change_no_id_and_draw_no_warning(project):
    words = (*TOY, "reward.weights.brevity=1,3", "curriculum.components=[brevity]", "curriculum.steps=2")
    plain, planned = project.plan(*words), project.planned(*words, "controls=[random,shuffled]")
    assert ids(plain).items() < ids(planned.study).items()
    assert len(set(ids(planned.study).values())) == 4
    assert codes(planned) == set()
    assert len({run.start for run in planned.study.plan.runs}) == 1
    assert "control" not in plain.plan.arms[0].setup.config["reward"]


def test_a_control_hides_no_warning_of_the_other_arms(project):
    assert "unused_key" in codes(project.planned(*TOY, "train.threads=1,2", "controls=[random]"))


def test_a_control_written_by_hand_is_one_too(project):
    arms = "arms: {noise: {reward.control: random, train.max_steps: 2}, real: {}}"
    project.write("sweeps/own.yaml", arms)
    plan = project.plan(*TOY, "sweep=own", "controls=[shuffled]").plan
    assert ([arm.control for arm in plan.arms], plan.blocks[0].baseline) == (
        ["random", None, "shuffled"],
        "real",
    )
    assert plan.arms[2].setup.config["train"]["max_steps"] == 4
    by_hand = project.planned(*TOY, "reward.control=random", "reward.weights.brevity=1,2")
    assert "inert_setting" in codes(by_hand)
    assert by_hand.study.plan.runs[0].id == ids(project.plan(*TOY, "controls=[random]"))["random"]
    assert project.plan(*TOY, "controls=[random]", "baseline=random").plan.blocks[0].baseline == "random"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("design=leave_on_out", "design=leave_on_out: no such design; did you mean leave_one_out?"),
        ("design=add_one", "name its components, as in design.core="),
        ("design.core=[correct]", "need a design"),
        ("design=factorial design.component=[correct]", "did you mean design.components?"),
        ("design=factorial design.components=[corect]", "did you mean correct?"),
        ("design=factorial design.components=[correct] design.core=[correct]", "correct is in both"),
        ("design=add_one design.core=[correct,brevity]", "no arm would differ"),
        ("design=add_one design.core=[brevity] reward.weights.brevity=0", "as in reward.weights.brevity=1"),
        ("design=leave_one_out reward.default_weight=0", "reward.weights are all zero"),
        ("design=leave_one_out,factorial", "design cannot be swept"),
        ("controls=[noise]", "expected 'random' or 'shuffled'"),
        ("controls=[random] train.command=ls", "train.command would train on the real one"),
        ("controls=[random] sweep=taken", "adds an arm random, but the study already has an arm"),
        ("design=leave_one_out reward.control=random", "there are no components to vary"),
        ("controls=[random] sweep=probe", "a probe trains nothing"),
        *(
            (f"+{key}=mine", f"write +variables.{key} and")
            for key in ("design", "controls", "tune", "decide")
        ),
        ("+own=value", "a file in conf/ sets design, which is one of ablate's own keys"),
    ],
)
def test_bad_input(project, words, message):
    project.write("sweeps/taken.yaml", "arms: {real: {}, random: {train.learning_rate: 0}}")
    project.write("sweeps/probe.yaml", "probe: true")
    project.write("conf/own/value.yaml", "# @package _global_\ndesign: {rate: 0.1}")
    with pytest.raises(UserError, match=re.escape(message)):
        project.plan(*TOY, *words.split())


def test_a_factorial_that_is_too_large(project):
    project.add_rewards("".join(THIRD.replace("third", f"more{number}") for number in range(5)))
    with pytest.raises(UserError, match="over 7 components has 128 arms; name at most 6"):
        project.plan(*TOY, "design=factorial")


def test_a_users_own_root_config_group_and_variable_keep_working(project):
    groups = ["task: toy", "model: toy", "reward: uniform", "design: slow"]
    project.write("conf/ablate.yaml", "defaults:\n" + "".join(f"  - {group}\n" for group in groups))
    for name, rate in (("slow", 0.1), ("fast", 0.2)):
        project.write(f"conf/design/{name}.yaml", f"# @package _global_\ntrain: {{learning_rate: {rate}}}")
    own = project.plan("design=slow,fast")
    assert names(own) == ["slow", "fast"]
    assert names(project.plan("design=leave_one_out")) == ["full", "no_correct", "no_brevity"]
    moved = project.planned("+variables.design=0.2", "train.learning_rate=${variables.design}")
    assert (moved.study.plan.runs[0].id, codes(moved)) == (ids(own)["fast"], set())


def test_blocks_with_other_components_get_other_arms(project):
    words = ("design=leave_one_out", "design.components=[format,outcome]")
    study = project.plan(*words, "reward=baseline,no_outcome", "by=reward")
    assert names(study) == [
        *(f"reward=baseline/{arm}" for arm in ("full", "no_format", "no_outcome")),
        *(f"reward=no_outcome/{arm}" for arm in ("full", "no_format")),
    ]


def test_a_control_makes_a_dry_run_plan_what_a_launch_would_run(project):
    assert names(project.plan("controls=[random]", dry_run=True)) == ["baseline", "random"]
    assert names(project.plan("controls=[random]", experiments=["uniform"])) == ["uniform", "random"]
