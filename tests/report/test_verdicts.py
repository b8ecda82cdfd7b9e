"""When a table may give a verdict, and what it must say beside one."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import stats

from ablate.report.render.markdown import markdown
from ablate.spec.errors import UserError
from tests.report.studies import Builder, answers, arm_of, log, warnings_of

LOW, HIGH = [0.5, 0.51, 0.49], [0.8, 0.82, 0.81]


def task(**settings):
    return {"task": {"_target_": "ablate.tasks.prompts.Prompts", "rewards": "/p/rewards.py", **settings}}


def metric(**options):
    return task(components={"em": options})


@pytest.mark.parametrize(
    ("one", "other", "key"),
    [
        (metric(args={"slack": 0}), metric(args={"slack": 5}), "task.components.em.args.slack"),
        (task(), metric(args={"slack": None}), "task.components.em.args.slack"),
        (metric(function="a.f"), metric(function="a.g"), "task.components.em.function"),
        (metric(model="o/a"), metric(model="o/b"), "task.components.em.model"),
        (metric(model="o/a", label="YES"), metric(model="o/a", label="NO"), "task.components.em.label"),
        (task(), task(rewards="/p/other.py"), "task.rewards"),
        (task(), task(_target_="mine.Task"), "task._target_"),
        (task(judge={"model": "a"}), task(judge={"model": "b"}), "task.judge.model"),
    ],
)
def test_arms_scored_by_different_functions_are_not_compared(build, one, other, key):
    report = build.arm("a", LOW, config=one).arm("b", HIGH, config=other).arm("c", HIGH, config=one).report()
    _, b, c = report.summary["arms"]
    versus = b["vs_baseline"]
    assert (versus["verdict"], versus["ci"], versus["p"]) == (None, None, None)
    assert (versus["no_verdict"], versus["seeds_won"]) == ("different scoring", 0)
    assert (c["vs_baseline"]["verdict"], c["vs_baseline"]["p_holm"]) == ("better", c["vs_baseline"]["p"])
    assert not any(arm["metrics"]["em"]["best"] for arm in report.summary["arms"])
    assert key in warnings_of(report.summary)["different_scoring"]
    assert "+31.0" not in next(line for line in markdown(report).splitlines() if line.startswith("| b "))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (task(), task(components={"brevity": {"args": {"per": 5}}})),
        (task() | {"reward": {"weights": {"em": 1}}}, task() | {"reward": {"weights": {"em": 0}}}),
        (task(), metric(eval_only=True, timeout=3)),
        (task(system_prompt="Be brief."), task(system_prompt="Think.")),
        (metric(function="a.f"), task(rewards="/p/other.py", components={"em": {"function": "a.f"}})),
    ],
)
def test_arms_that_differ_in_anything_else_are_compared(build, one, other):
    summary = build.arm("a", LOW, config=one).arm("b", HIGH, config=other).summary()
    assert (arm_of(summary, "b")["vs_baseline"]["verdict"], summary["warnings"]) == ("better", [])


def test_a_main_effect_of_the_ruler_is_left_out(build):
    for slack, rate, shift in [("0", "1", 0), ("0", "2", 0.1), ("5", "1", 0.3), ("5", "2", 0.4)]:
        options = {"swept": {"slack": slack, "rate": rate}, "config": metric(args={"slack": slack})}
        build.arm(f"{slack},{rate}", [score + shift for score in LOW], **options)
    assert [(e["key"], e["verdict"]) for e in build.summary()["main_effects"]] == [("rate", "better")]


@pytest.mark.parametrize(("same_answers", "verdict"), [(True, None), (False, "better")])
def test_a_tasks_own_key_that_changes_its_scoring_shows_on_the_start_policy(build, same_answers, verdict):
    build.arm("a", LOW, start=[0.0, 0.0, 1.0], config=task(slack=0))
    build.arm("b", HIGH, start=[0.0, 1.0, 1.0], config=task(slack=5))
    for run in build.study.plan.runs if same_answers else ():
        traces = build.study.cell_folder(run, run.start_cells[0]).traces_file
        traces.write_text(traces.read_text().replace("scoring 1.0", "scoring 0.0"))
    summary = build.summary()
    assert arm_of(summary, "b")["vs_baseline"]["verdict"] == verdict
    assert ("task.slack" in warnings_of(summary).get("different_scoring", "")) == same_answers


def test_arms_with_equal_weights_are_named_by_their_manifests_or_their_files(build):
    build.arm("a", LOW, weights="same").arm("b", LOW, weights="same").arm("c", LOW).arm("d", HIGH)
    assert warnings_of(build.summary())["identical_weights"].startswith(
        "a and b end with the same weights at seeds 42, 43 and 44"
    )
    for run in build.study.plan.runs:
        folder = build.study.run_folder(run)
        folder.staging.mkdir()
        (folder.staging / "trainer_state.json").write_text(run.id)
        twin = run.arm in "cd" and run.seed == 43
        (folder.staging / "adapter_model.safetensors").write_text("same" if twin else run.id)
        folder.checkpoint(100).seal(folder.staging, resumable=False)
    assert warnings_of(build.summary())["identical_weights"].startswith(
        "c and d end with the same weights at seed 43:"
    )


def test_weights_that_differ_by_rounding_are_the_same_and_by_one_small_step_are_not(build):
    for name, shift in [("a", 0), ("b", 1.5e-8), ("c", 1e-6)]:
        final = build.study.run_folder(build.run(name, 42, {100: 0.5})).final
        save_file({"w": np.array([0.02 + shift, 1], dtype=np.float32)}, final / "model.safetensors")
    assert warnings_of(build.summary())["identical_weights"].startswith("a and b end")


def test_an_export_knows_what_was_scored_alike_and_which_weights_were_equal(build, command, tmp_path):
    for name, file, content in [("a", "x", "1"), ("b", "y", "1"), ("c", "z", "2")]:
        build.arm(name, LOW, weights=content, config=task(rewards=f"/p/{file}.py"))
        build.study.plan.arms[-1].setup.eval_inputs = {f"code:/p/{file}.py": content}
    build.study.save()
    command("export", build.study.path, "--out", tmp_path / "copy", "--no_plots")
    for summary in (build.summary(), json.loads((tmp_path / "copy/ablation_summary.json").read_text())):
        assert [arm["vs_baseline"]["verdict"] for arm in summary["arms"][1:]] == ["inconclusive", None]
        assert warnings_of(summary)["identical_weights"].startswith("a and b end")


def test_the_gain_over_the_start_policy_has_an_interval(build):
    summary = build.arm("a", HIGH, start=0.4).summary()
    low, high = stats.ttest_1samp([score - 0.4 for score in HIGH], 0).confidence_interval()
    assert summary["arms"][0]["vs_start"]["ci"] == pytest.approx([low, high])
    assert "Change in em from the start policy: +41.0 pp (a, 95% CI [+38.5, +43.5])." in summary["findings"]


def test_with_one_seed_the_gains_interval_is_that_of_the_questions_and_says_so(build):
    before, after = answers(0.2, 1, questions=8), answers(0.7, 2, questions=8)
    summary = build.arm("a", [after], start=before).summary()
    gain = summary["arms"][0]["vs_start"]
    assert gain["ci"] == pytest.approx(list(stats.ttest_rel(after, before).confidence_interval()))
    assert gain["covers"] == ["questions"]
    assert any("covers the noise of the questions only" in finding for finding in summary["findings"])


@pytest.mark.parametrize(
    ("direction", "starts", "first"),
    [
        ("higher", (0.9, 0.9), "Every arm ends below the start policy on em: a (−40.0 pp) and b (−9.0 pp)."),
        ("lower", (0.4, 0.4), "Every arm ends above the start policy on em, where lower is better"),
        ("higher", (0.4, 0.9), "Although better than the baseline, some arms end below the start policy"),
        ("higher", (0.6, 0.6), "7 checkpoints"),
    ],
)
def test_harm_from_training_is_the_first_finding(tmp_path, direction, starts, first):
    build = Builder(tmp_path, direction=direction).arm("a", LOW, start=starts[0])
    assert build.arm("b", HIGH, start=starts[1]).summary()["findings"][0].startswith(first)


def test_a_loss_within_the_noise_is_called_so(build):
    findings = build.arm("a", [0.4, 0.5, 0.58], start=0.5).summary()["findings"]
    assert findings[0] == "Every arm ends below the start policy on em: a (−0.7 pp). That may be noise."


def test_a_flag_of_every_run_is_named_once(build):
    cut_off = log([0.1, 0.2] * 5, completions__clipped_ratio=[1.0] * 10)
    findings = build.arm("a", LOW, training=cut_off).arm("b", HIGH, training=cut_off).summary()["findings"]
    (finding,) = (finding for finding in findings if "cut off" in finding)
    assert finding.startswith("All 6 runs have the flag truncated. For example, a seed 42 had 100%")


@pytest.mark.parametrize(
    ("slope", "scores", "is_named"),
    [
        (0.1, [0.0, 0.02, 0.05], True),
        (0.1, [0.0, 0.0, 0.0], True),
        (0.0, [0.0, 0.02, 0.05], False),
        (0.1, [0.05, 0.3, 0.9], False),  # a gain, though three seeds do not prove it
    ],
)
def test_a_reward_that_rose_alone_is_suspected(build, slope, scores, is_named):
    training = log([slope * step + step % 2 / 10 for step in range(20)])
    findings = build.arm("a", scores, start=0.02, training=training).summary()["findings"]
    assert any("reward of a rose, but em did not improve" in finding for finding in findings) == is_named


@pytest.mark.parametrize(
    ("other", "choosing", "mean"),
    [
        ("dev", None, 0.5),
        ("nq_val", None, 0.5),
        ("train", None, 0.5),
        ("nq", None, 0.7),
        ("nq", ["nq"], 0.5),
        ("dev", [], 0.7),
        ("train", [], 0.7),
    ],
)
def test_benchmarks_for_training_or_choosing_stay_out_of_the_average(tmp_path, other, choosing, mean):
    build = Builder(tmp_path, datasets=(other, "test")).arm("a", [{other: 0.9, "test": 0.5}])
    build.study.plan.blocks[0].used_for_choosing = choosing
    report = build.report()
    assert report.summary["arms"][0]["metrics"]["avg_em"]["mean"] == pytest.approx(mean)
    assert ("Averages leave out" in markdown(report)) == (mean == 0.5)
    assert ("not_held_out" in warnings_of(build.summary(metric=f"{other}_em"))) == (mean == 0.5)


def test_a_report_takes_the_direction_that_a_study_lacks(tmp_path):
    build = Builder(tmp_path, direction=None).arm("a", LOW).arm("b", HIGH)
    assert "--lower_is_better em" in warnings_of(build.summary())["unknown_direction"]
    assert arm_of(build.summary(lower_is_better=("em",)), "b")["vs_baseline"]["verdict"] == "worse"
    with pytest.raises(UserError, match="take it out of one"):
        build.summary(lower_is_better=("em",), higher_is_better=("em",))
