import json
import statistics

import pytest

from ablate.spec.plan import Lineage, Notice
from tests.report.studies import Builder, answers, arm_of, log, warnings_of

LOW, HIGH = [0.5, 0.51, 0.49], [0.8, 0.82, 0.81]


@pytest.mark.parametrize(("direction", "verdict", "won"), [("higher", "better", 3), ("lower", "worse", 0)])
def test_the_verdict_follows_the_metrics_direction(tmp_path, direction, verdict, won):
    summary = (
        Builder(tmp_path, direction=direction).arm("a", LOW, start=0.4).arm("b", HIGH, start=0.4).summary()
    )
    a, b = summary["arms"]
    assert a["vs_baseline"] is None
    assert (b["vs_baseline"]["verdict"], b["vs_baseline"]["seeds_won"]) == (verdict, won)
    assert b["metrics"]["em"]["best"] == (verdict == "better")
    assert (b["vs_start"]["delta"], b["vs_start"]["relative"]) == pytest.approx((0.41, 0.41 / 0.4))
    assert (summary["start"]["em"], summary["cells"]["planned"], summary["warnings"]) == (0.4, 7, [])


def test_the_verdict_rests_on_the_corrected_p(build):
    build.arm("a", LOW).arm("b", [0.52, 0.53, 0.54]).arm("c", LOW).arm("d", LOW)
    versus = arm_of(build.summary(), "b")["vs_baseline"]
    assert versus["p"] < 0.05 < versus["p_holm"]
    assert (versus["verdict"], versus["seeds_needed"]) == ("inconclusive", 4)


def test_many_arms_are_summed_up_by_verdict(build):
    for name, shift in [("a", 0), ("b", 0.3), ("c", 0.2), ("d", -0.2), ("e", 0), ("f", 0.001)]:
        build.arm(name, [score + shift for score in LOW])
    assert build.summary()["findings"][1:4] == [
        "Better than a: b (+30.0 pp) and c (+20.0 pp).",
        "Worse than a: d (−20.0 pp).",
        "Inconclusive against a (this does not mean equal): e (+0.0 pp) and f (+0.1 pp).",
    ]


def test_no_arm_is_called_highest_at_every_seed_when_a_seed_is_left_out(build):
    build.arm("a", [0.9, 0.9, 0.1]).arm("b", [0.5, 0.5, 0.5]).arm("c", [0.2, 0.2])
    assert not any("highest" in finding for finding in build.summary()["findings"])


def test_ties_share_the_best_mark(build):
    build.arm("a", [0.1, 0.2, 0.3]).arm("b", [0.2, 0.2, 0.2]).arm("c", [0.1] * 3)
    assert [arm["metrics"]["em"]["best"] for arm in build.summary()["arms"]] == [True, True, False]


def test_questions_are_paired_by_id_and_widen_the_interval(build):
    a, b = [answers(0.4, seed) for seed in range(3)], [answers(0.5, seed) for seed in range(3, 6)]
    build.arm("a", a).arm("b", b)
    run = build.study.plan.runs[0]
    path = build.study.cell_folder(run, run.cells[0]).scores_file
    path.write_text(
        json.dumps({"ids": json.loads(path.read_text())["ids"][::-1], "metrics": {"em": a[0][::-1]}})
    )
    gaps = [sum(seed[i] for seed in b) / 3 - sum(seed[i] for seed in a) / 3 for i in range(40)]
    versus = arm_of(build.summary(), "b")["vs_baseline"]
    assert versus["question_variance"] == pytest.approx(statistics.variance(gaps) / 40)
    assert not versus["needs_questions"]  # each seed has its own luck, which more seeds average out


def test_different_question_sets_are_not_paired(build):
    build.arm("a", [answers(0.5, seed) for seed in range(3)])
    summary = build.arm("b", [answers(0.5, seed, questions=20) for seed in range(3)]).summary()
    assert "40 for a; 20 for b" in warnings_of(summary)["different_questions"]
    assert arm_of(summary, "b")["vs_baseline"]["question_variance"] == 0


@pytest.mark.parametrize("state", ["failed", "diverged", "pending"])
def test_an_unfinished_run_neither_counts_nor_shortens_the_horizon(build, state):
    build.run("a", 42, {50: 0.4, 100: 0.6})
    build.run("a", 43, {50: 0.5, 100: None}, state=state)
    summary = build.summary()
    assert (summary["horizon"], summary["arms"][0]["n"]) == (100, 1)
    assert summary["arms"][0]["metrics"]["em"] == {
        "mean": 0.6,
        "sd": None,
        "values": {"42": 0.6},
        "best": False,
    }
    assert "a/seed43/step_100/test" in warnings_of(summary)["missing_cells"]


def test_a_damaged_cell_is_named_and_missing_and_budgets_still_match(build):
    build.run("a", 42, {50: 0.4, 100: 0.6})
    run = build.run("b", 42, {50: 0.5, 100: 0.7})
    damaged = build.study.cell_folder(run, run.cells[1]).summary_file
    damaged.write_bytes(damaged.read_bytes()[:30])
    summary = build.summary()
    assert (summary["horizon"], summary["cells"]["scored"]) == (50, 3)
    assert "b/seed42/step_100/test" in warnings_of(summary)["unreadable"]


def test_damaged_question_scores_are_named(build):
    build.arm("a", [answers(0.5, 1), answers(0.5, 2)]).arm("b", [answers(0.5, 3), answers(0.5, 4)])
    run = build.study.plan.runs[0]
    build.study.cell_folder(run, run.cells[0]).scores_file.write_text('{"ids": ["q0"')
    assert "scores.json in a/seed42/step_100/test" in warnings_of(build.summary())["unreadable"]


def test_a_cut_training_log_is_named(build):
    run = build.run("a", 42, {100: 0.5}, training=log([0.1, 0.2]))
    path = build.study.run_folder(run).metrics
    path.write_bytes(path.read_bytes()[:-5])
    assert "metrics.jsonl in a/seed42" in warnings_of(build.summary())["unreadable"]


def test_an_average_needs_every_benchmark(tmp_path):
    build = Builder(tmp_path, datasets=("x", "y")).arm("a", [{"x": 0.2, "y": 0.6}, {"x": 0.9, "y": 0.1}])
    run = build.study.plan.runs[1]
    build.study.cell_folder(run, run.cells[1]).summary_file.write_text('{"metrics": {"em": NaN}}')
    summary = build.summary()
    metrics = summary["arms"][0]["metrics"]
    assert (metrics["avg_em"]["values"], metrics["x_em"]["values"]) == ({"42": 0.4}, {"42": 0.2, "43": 0.9})
    assert [cell["reason"] for cell in summary["cells"]["missing"]] == ["no em"]


def test_a_swept_budget_takes_each_arm_at_its_own_end(build):
    build.run("short", 42, {50: 0.4})
    build.run("long", 42, {50: 0.41, 100: 0.7})
    summary = build.summary()
    assert ([arm["steps"] for arm in summary["arms"]], summary["horizon"]) == (
        [{"42": 50}, {"42": 100}],
        None,
    )
    assert "unequal_budget" not in warnings_of(summary)
    assert arm_of(build.summary(horizon=70), "long")["steps"] == {"42": 50}
    assert "short/seed42 (50)" in warnings_of(build.summary(horizon=100))["unequal_budget"]


def test_selecting_on_a_benchmark_keeps_it_out_of_the_score(tmp_path):
    build = Builder(tmp_path, datasets=("dev", "test"))
    build.run("a", 42, {50: {"dev": 0.6, "test": 0.3}, 100: {"dev": 0.5, "test": 0.9}})
    summary = build.summary(select="best", select_on="dev")
    assert (summary["arms"][0]["metrics"]["avg_em"]["mean"], summary["warnings"]) == (0.3, [])
    assert "selected_on_test" in warnings_of(build.summary(select="best", select_on="dev", metric="dev_em"))


def test_a_probe_has_neither_horizon_nor_start(build):
    build.run("plain", 42, {0: 0.3})
    summary = build.summary()
    assert (summary["horizon"], summary["start"], summary["arms"][0]["n"]) == (None, None, 1)


def test_a_fork_is_compared_at_the_end_and_has_no_score_before_it_began(build):
    parent = build.run("a", 42, {50: 0.4, 100: 0.6})
    build.run("cheap", 42, {100: 0.7}, fork=Lineage(arm="a", run=parent.id, step=50))
    assert arm_of(build.summary(), "cheap")["vs_baseline"]["delta"] == pytest.approx(0.1)
    assert arm_of(build.summary(horizon=50), "cheap")["n"] == 0


def test_two_swept_keys_give_main_effects(build):
    for price, stated, shift in [
        ("low", "no", 0),
        ("low", "yes", 0.02),
        ("high", "no", 0.2),
        ("high", "yes", 0.18),
    ]:
        build.arm(f"{price},{stated}", [s + shift for s in LOW], swept={"price": price, "stated": stated})
    effects = [(e["key"], e["value"], e["delta"], e["verdict"]) for e in build.summary()["main_effects"]]
    assert effects == [("price", "high", pytest.approx(0.18), "better"), ("stated", "yes", 0, "inconclusive")]


def test_blocks_have_their_own_baseline_and_start(build):
    build.arm("a", LOW, block="model=s", start=0.1).arm("b", HIGH, block="model=s", start=0.1)
    summary = (
        build.arm("a", HIGH, block="model=l", start=0.7).arm("b", LOW, block="model=l", start=0.7).summary()
    )
    outcomes = {
        k: (t["start"]["em"], t["arms"][1]["vs_baseline"]["verdict"]) for k, t in summary["blocks"].items()
    }
    assert outcomes == {"model=s": (0.1, "better"), "model=l": (0.7, "worse")}
    assert (len(summary["runs"]), summary["metric"], summary["start"]) == (12, "em", None)


def test_what_else_differs_between_arms_is_a_warning(build):
    def conditions(hardware, version, temperature):
        environment = {"hardware": hardware, "backend": "torch", "versions": {"trl": version, "peft": "1"}}
        return {"environment": environment, "settings": {"temperature": temperature}}

    build.arm("a", LOW, start=0.3, summary=conditions("A100", "1.20", 0))
    build.arm("b", HIGH, start=0.4, summary=conditions("H100", "1.21", 1), reused="rewards.py")
    build.study.plan.warnings.append(Notice(code="few_seeds", message="From planning."))
    build.study.plan.quick_test = True
    warnings = warnings_of(build.summary())
    assert warnings.keys() == {
        "quick_test", "few_seeds", "reused", "different_start",
        "different_hardware", "different_versions", "different_evaluation",
    }  # fmt: skip
    assert warnings["different_versions"] == "Evaluation differs in versions.trl: 1.20 (a) against 1.21 (b)."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metric", "emm"], "did you mean em?"),
        (["--baseline", "z"], "choose from a"),
        (["--horizon", "-1"], "--horizon -1"),
        (["--select_on", "tset"], "did you mean test?"),
        (["--select", "best", "--metric", "turns"], "whether higher or lower is better"),
    ],
)
def test_a_bad_option_gives_one_line_and_writes_nothing(build, command, options, message):
    build.arm("a", LOW)
    assert message in command("report", build.study.path, *options, status=2)
    assert not (build.study.path / "ablation_summary.json").exists()
