"""What a table without stages decides: `equivalent`, the advice, interactions and the first findings."""

import json
import shlex

import pytest
from scipy import stats

from ablate.report.findings import findings
from ablate.report.health import Flag
from tests.report.studies import answers, arm_of, warnings_of

BASE = [0.50, 0.51, 0.49]


def versus(summary, name):
    return arm_of(summary, name)["vs_baseline"]


def shifted(gap):
    return [score + gap for score in BASE]


def test_equivalent_needs_the_interval_at_the_corrected_level_within_the_margin(build):
    build.arm("base", BASE).arm("same", shifted(0.001)).arm("ahead", shifted(0.04))
    half = stats.t.ppf(1 - 0.05 / 2 / 2, 4) * (2 * 0.01**2 / 3) ** 0.5
    assert versus(build.summary(), "same")["verdict"] == "inconclusive"
    assert versus(build.summary(margin=0.001 + half - 1e-6), "same")["verdict"] == "inconclusive"
    assert versus(build.summary(margin=0.001 + half + 1e-6), "same")["verdict"] == "equivalent"
    assert versus(build.summary(margin=0.5), "ahead")["verdict"] == "better"


def test_an_import_takes_a_margin(source, imported):
    summary = imported(seeds_file(source, "accuracy", [50, 51, 49]), "--margin", "3")
    assert versus(summary, "b")["verdict"] == "equivalent"


@pytest.mark.parametrize(
    ("margin", "cause"), [("0", "above 0"), ("nan", "above 0"), ("2", "give 0.02"), ("3%", "such as 0.03")]
)
def test_a_margin_that_makes_no_sense_is_refused(build, command, margin, cause):
    build.arm("base", BASE).arm("same", BASE)
    assert cause in command("report", build.study.path, "--margin", margin, status=2)


def test_a_planned_margin_beyond_the_scale_is_named(build):
    build.study.plan.margin = 3
    assert "give 0.03" in warnings_of(build.arm("base", BASE).arm("same", BASE).summary())["wide_margin"]


def test_the_advice_names_its_gap_and_gives_the_hours_and_a_command_that_can_be_copied(build, command):
    words = ["ablate", "sweep=my sweep", "seeds=three", "--retrain", "base", "name=" + "x" * 120, "--reuse"]
    build.planned(["base", "a"], [42, 43, 44], command=words)
    for run in build.study.plan.runs:
        build.end(run, shifted(0.01 * (run.arm == "a"))[run.seed - 42])
    advice = versus(build.summary(), "a")["advice"]
    assert (advice["gap"], advice["seeds"], advice["questions"]) == (pytest.approx(0.01), 16, None)
    assert advice["hours"] == pytest.approx(2 * 13 * (360 + 36) / 3600)
    assert shlex.split(advice["command"]) == ["ablate", "-m", words[1], words[5], "seed=range(42,58)"]
    assert f"    {advice['command']}" in command("report", build.study.path, "--no_plots").splitlines()
    assert versus(build.summary(margin=0.02), "a")["advice"]["gap"] == 0.02


@pytest.mark.parametrize(
    ("config", "rows", "ending", "file"),
    [
        ({"task": {"eval_size": 40}}, 40, "task.eval_size={}", None),
        ({"task": {"eval_data": "/data/f.csv"}}, 40, "seed=", "f.csv"),
        ({"task": {"eval_data": "f.csv"}, "eval": {"limit": 40}}, 10**6, "eval.limit={}", None),
        ({"task": {"eval_data": "f.csv"}, "eval": {"limit": 40}}, 92, "eval.limit={}", "f.csv"),
        ({"task": {"data": "all.csv", "hold_out": 0.2}}, 40, "test=more_test.jsonl", "more_test.jsonl"),
    ],
)
def test_where_arms_differ_on_the_same_questions_at_every_seed_it_asks_for_more(
    build, config, rows, ending, file
):
    build.study.plan.command = ["ablate", "-m"]
    for arm, rate, own in (("base", 0.5, 1), ("a", 0.6, 2)):
        scores = [[0.1 * seed, *answers(rate, own)[1:]] for seed in range(3)]
        build.arm(arm, scores, config=config)
        build.study.plan.arms[-1].setup.eval_rows = {"test": rows}
    summary = build.summary(margin=0.05)
    advice = versus(summary, "a")["advice"]
    assert advice["questions"] > 1000
    assert advice["rows_for"] == ({file: advice["questions"]} if file else {})
    assert (f"fill {file} with {advice['questions']:,} questions" in str(summary)) == bool(file)
    assert ending.format(advice["questions"]) in shlex.split(advice["command"])[-1]


def test_the_advice_of_another_view_ends_with_that_view(build, command):
    build.planned(["base", "a"], [42, 43, 44], command=["ablate", "sweep=x"])
    for run in build.study.plan.runs:
        build.end(run, shifted(0.01 * (run.arm == "a"))[run.seed - 42])
    assert versus(build.summary(), "a")["advice"]["then"] is None
    shown = command("report", build.study.path, "--no_plots", "--margin", "0.02", "--baseline", "a")
    then = shlex.split(shown.splitlines()[-1].partition(" && ")[2])
    assert then == ["ablate", "report", str(build.study.path), "--baseline=a", "--margin=0.02"]
    assert command(*then[1:], "--no_plots") == shown


def test_an_arm_without_a_finished_run_says_why_it_has_no_verdict(build, command):
    build.planned(["base", "a"], [42, 43, 44])
    for run in build.study.plan.runs:
        build.end(run, BASE[run.seed - 42], "done" if run.arm == "base" else "failed")
    assert "No verdict for a: half of an arm's runs" in command("report", build.study.path, "--no_plots")


@pytest.mark.parametrize(("lost", "verdict"), [(2, "equivalent"), (3, None)])
def test_an_arm_that_lost_half_of_its_runs_is_not_equivalent(build, lost, verdict):
    build.planned(["base", "a"], list(range(6)))
    for run in build.study.plan.runs:
        build.end(run, BASE[run.seed % 3], "failed" if run.arm == "a" and run.seed < lost else "done")
    assert versus(build.summary(margin=0.2), "a")["verdict"] == verdict


def test_a_flag_at_many_seeds_is_one_finding(build):
    build.planned(["base", "a"], list(range(5)))
    for run in build.study.plan.runs:
        build.end(run, BASE[run.seed % 3])
    (table,) = build.report().tables
    table.flags |= {results: [Flag("no_signal", 1, "had no signal")] for results in table.baseline.runs}
    said = [sentence for sentence in findings(table) if "no_signal" in sentence]
    assert said == ["base seed 0 had no signal (no_signal), and 4 more of its seeds have that flag."]


def seeds_file(source, metric, scores):
    rows = [f"{arm},{seed},{score}" for arm in ("a", "b") for seed, score in enumerate(scores)]
    return source({"scores.csv": "\n".join([f"arm,seed,{metric}", *rows])}) / "scores.csv"


def test_a_margin_is_shown_in_full_and_doubted_on_a_scale_of_percent(source, imported):
    summary = imported(seeds_file(source, "accuracy", [50, 51, 49]), "--margin", "0.03")
    assert "meant 3." in warnings_of(summary)["narrow_margin"]
    assert "A gap of 0.03 needs" in str(summary)


def test_a_small_loss_is_no_rate(source, imported):
    summary = imported(seeds_file(source, "eval_loss", [0.30, 0.31, 0.29]), "--margin", "1")
    assert "b is equivalent to a, within 1:" in str(summary)


@pytest.mark.parametrize(("of_score", "of_questions"), [(100, 1), (1, 100)])
def test_questions_on_another_scale_than_their_score_still_widen_the_interval(
    source, imported, of_score, of_questions
):
    def interval(of_score, of_questions):
        files = {}
        for number, (arm, seed) in enumerate((arm, seed) for arm in "ab" for seed in range(3)):
            scores, cell = answers(0.5 + number / 40, number // 3), f"{arm}_s{seed}/step_1/nq"
            items = [
                {"id": i, "output": {"metric_score": {"em": em * of_questions}}}
                for i, em in enumerate(scores)
            ]
            files[f"{cell}/metric_score.txt"] = f"em: {of_score * sum(scores) / len(scores)}\n"
            files[f"{cell}/intermediate_data.json"] = json.dumps(items)
        found = versus(imported(source(files)), "b")
        assert found["question_variance"] > 0
        return [end / of_score for end in found["ci"]]

    assert interval(of_score, of_questions) == pytest.approx(interval(1, 1))


def factorial(build, effect):
    for a in ("on", "off"):
        for b in ("on", "off"):
            for c in ("on", "off"):
                gap = effect(a == "off", b == "off", c == "off")
                build.arm(f"{a}_{b}_{c}", shifted(gap), swept={"a": a, "b": b, "c": c})
    return build


def test_an_interaction_is_how_far_two_effects_do_not_add_up(build, command):
    summary = factorial(build, lambda a, b, c: -0.1 * a - 0.05 * c - 0.2 * a * b).summary(margin=0.03)
    assert [effect["delta"] for effect in summary["main_effects"]] == pytest.approx([-0.2, -0.1, -0.05])
    both, *others = summary["interactions"]
    assert (both["settings"], both["delta"], both["verdict"]) == (
        ["a=off", "b=off"],
        pytest.approx(-0.2),
        "interact",
    )
    assert both["ci"][1] - both["delta"] == pytest.approx(
        stats.t.ppf(0.975, 16) * (8 * 0.01**2 / 3 / 4) ** 0.5
    )
    assert [(found["delta"], found["verdict"]) for found in others] == [(0, "additive")] * 2
    assert "a=off with b=off" in command("report", build.study.path, "--no_plots")


def test_the_first_finding_is_that_no_arm_beat_the_start_policy(build):
    build.arm("base", [0.3, 0.4, 0.5], start=0.39).arm("a", [0.31, 0.41, 0.6], start=0.39)
    assert (
        build.summary()["findings"][0]
        == "No arm is shown to beat the start policy on em, allowing for the number of arms."
    )
    build.arm("b", shifted(0.3), start=0.39)
    assert not any("beat the start" in finding for finding in build.summary()["findings"])


@pytest.mark.parametrize(
    ("control", "said"),
    [
        (0.2, "No arm is shown to beat the control random"),
        (0.1, "a beat the control random. That is not shown for base."),
        (-0.1, "Every arm beats the control random."),
    ],
)
def test_the_controls_come_before_the_arms_are_ranked(build, control, said):
    for arm, gap in (("base", 0), ("a", 0.2), ("random", control)):
        build.arm(arm, shifted(gap), start=0.1)
    build.study.plan.arms[-1].control = "random"
    findings = build.summary()["findings"]
    assert findings[0].startswith(said)
    assert findings[1].startswith("The control random itself beats the start policy")
    assert any(finding.startswith("a is better than base") for finding in findings[2:])
