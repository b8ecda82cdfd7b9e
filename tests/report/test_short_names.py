"""An arm that is named after an override keeps that name, and has a short one too."""

import json

import pytest

import ablate
from ablate.spec.arm_names import short_names
from tests.project import TOY

LONG = "reward.weights.brevity="


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a,train.trl.beta=0.1,model.name=lab/m.v2"], ["a,beta=0.1,name=lab/m.v2"]),
        (["eval.batch_size=1", "warm_start.batch_size=1"], None),
        (["task.components.a.args.k=1,task.components.b.args.k=2"], ["a.args.k=1,b.args.k=2"]),
        (["reward.weights.tool=1", "tool=1"], None),
    ],
)
def test_a_short_name_stands_for_one_arm(names, expected):
    assert list(short_names(names).values()) == (expected or names)


@pytest.mark.parametrize("key", [LONG, "brevity="])
def test_both_names_pick_an_arm_of_a_stored_study(build, command, key):
    path = build.arm(f"{LONG}0", [[0.0, 1.0]] * 2).arm(f"{LONG}1", [[1.0, 1.0]] * 2).study.path
    assert command("show", f"{path}/{key}1/seed43").count(f"{LONG}1/seed43") == 2
    summary = json.loads(command("report", path, "--baseline", f"{key}1", "--json", "--no_plots"))
    assert summary["baseline"] == f"{LONG}1"
    assert set(ablate.load(path).traces(arm=f"{key}0")["arm"]) == {f"{LONG}0"}
    table = command("table", path, "--format", "markdown", "--arms", f"{key}1")
    assert "| brevity=1" in table
    assert "reward.weights" not in table
    printed = command("report", path, "--no_plots")
    assert "Δ is the arm minus brevity=0" in " ".join(printed.split())
    assert "reward.weights" not in printed
    assert f"{LONG}1" in (path / "ablation_table.md").read_text()


@pytest.mark.parametrize("key", [LONG, "brevity="])
def test_both_names_pick_an_arm_of_a_command(project, preflight_in_process, key):
    words = (*TOY, f"{LONG}0,1,2", f"baseline='{key}2'", "controls=[random]")
    plan = project.plan(*words, experiments=[f"{key}1", f"{key}2"], retrain=[f"{key}1"]).plan
    assert [arm.name for arm in plan.arms] == [f"{LONG}1", f"{LONG}2", "random"]
    assert plan.blocks[0].baseline == f"{LONG}2"
    assert plan.arms[-1].setup.config["reward"]["weights"]["brevity"] == 2
