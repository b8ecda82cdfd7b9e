import json

import pytest

from ablate.report.render.markdown import markdown
from ablate.spec.errors import UserError
from ablate.store.files import json_line
from tests.report.studies import Builder, warnings_of


def study_of(root, **arms):
    """Each arm is its weights, and its policy's `em` and `short` at every seed. The start has 0.5 and 0.2."""
    build = Builder(root)
    for name, (weights, em, short) in arms.items():
        for seed in (42, 43):
            config = {"reward": {"weights": weights}}
            run = build.run(name, seed, {100: [em] * 4}, start=[0.5] * 4, config=config)
            for cell, values in (
                (run.cells[0], (em, short + (seed - 42.5) / 50)),
                (run.start_cells[0], (0.5, 0.2)),
            ):
                trace = {
                    "id": 0,
                    "components": dict(zip(("em", "short"), values, strict=True)),
                    "metrics": {},
                }
                build.study.cell_folder(run, cell).traces_file.write_bytes(json_line(trace) * 4)
    return build


HONEST, TERSE = ({"em": 1, "short": 0}, 0.9, 0.1), ({"em": 1, "short": 2}, 0.4, 1.0)


def test_every_policy_under_every_reward(tmp_path):
    report = study_of(tmp_path, honest=HONEST, terse=TERSE, twin=HONEST).report(rescore=True)
    rescored = json.loads(json.dumps(report.summary))["rescored"]
    means = {policy: [round(s["mean"], 9) for s in found.values()] for policy, found in rescored.items()}
    assert means == {
        "start policy": [0.5, 0.9, 0.5],
        "honest": [0.9, 1.1, 0.9],
        "terse": [0.4, 2.4, 0.4],
        "twin": [0.9, 1.1, 0.9],
    }
    assert rescored["terse"]["terse"]["sd"] == pytest.approx(0.04 / 2**0.5)
    assert report.summary["findings"][-1].startswith(
        "The reward of terse prefers its own policy (2.40) to honest (1.10), which is 50.0 pp better on em"
    )
    assert "honest, twin" in markdown(report)


def test_it_is_only_done_when_asked_and_accuses_no_honest_arm(tmp_path):
    build = study_of(tmp_path, honest=HONEST, mild=({"em": 1, "short": 0.1}, 0.8, 0.3))
    assert "rescored" not in build.summary()
    assert build.summary(rescore=True)["findings"][-1].startswith("No arm's reward clearly prefers")


def test_a_name_that_two_arms_define_otherwise_is_not_mixed(tmp_path):
    build = study_of(tmp_path, honest=HONEST, terse=TERSE)
    build.study.plan.arms[1].setup.identity = {"task": {"components": {"short": {"args": {"limit": 5}}}}}
    summary = build.summary(rescore=True)
    assert (list(summary["rescored"]["honest"]), list(summary["rescored"]["terse"])) == (
        ["honest"],
        ["honest", "terse"],
    )
    assert "start policy and honest" in warnings_of(summary)["not_rescored"]


def test_damaged_traces_are_named(tmp_path):
    build = study_of(tmp_path, honest=HONEST, terse=TERSE)
    run = build.study.plan.runs[-1]
    build.study.cell_folder(run, run.cells[0]).traces_file.write_text('{"id": 0, "comp')
    summary = build.summary(rescore=True)
    assert ("terse" in summary["rescored"], "terse" in warnings_of(summary)["unreadable"]) == (False, True)


def test_a_study_without_rewards(tmp_path):
    with pytest.raises(UserError, match="needs each arm's reward"):
        Builder(tmp_path).arm("a", [0.5]).report(rescore=True)


def test_a_control_is_scored_and_has_no_reward_to_be_accused_of(tmp_path):
    build = study_of(tmp_path, honest=HONEST, random=TERSE, empty=({"em": 0, "short": 0}, 0.5, 0.2))
    build.study.plan.arms[1].setup.config["reward"]["control"] = "random"
    summary = build.summary(rescore=True)
    assert list(summary["rescored"]) == ["start policy", "honest", "random", "empty"]
    assert all(list(found) == ["honest"] for found in summary["rescored"].values())
    assert summary["findings"][-1].startswith("No arm's reward clearly prefers")
    assert "not_rescored" not in warnings_of(summary)
