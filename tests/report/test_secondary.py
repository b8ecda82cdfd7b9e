import csv
import json
import math
import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from ablate.report.render.latex import latex
from ablate.report.render.markdown import markdown
from ablate.report.render.spreadsheet import table_csv
from ablate.report.secondary import cost_findings
from ablate.report.table import Table
from ablate.spec.plan import Lineage
from ablate.stats.learning import first_step_at, mean_score, restricted
from ablate.store.cells import CellFolder, QuestionScores
from tests.report.studies import Builder, answers, arm_of

WON, LOST = [0.80, 0.81, 0.82], [0.50, 0.51, 0.52]


def add_scores(build, arm, **by_seed):
    """Give the arm's last cells further metrics: for each seed a mean, or a value for each question."""
    for place, run in enumerate(run for run in build.study.plan.runs if run.arm == arm):
        folder = build.study.cell_folder(run, run.cells[-1])
        summary, scores = folder.summary(), folder.scores()
        for name, values in by_seed.items():
            summary.metrics[name] = float(np.mean(values[place]))
            if scores:
                scores.metrics[name] = list(values[place])
        folder.finish(summary, scores, {})


def secondary(build, arm, **view):
    return arm_of(build.summary(**view), arm)["secondary"]


def welch(ours, theirs):
    return pytest.approx(tuple(stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()))


def costs_of(build):
    return [finding for finding in build.summary()["findings"] if "is worse on secondary" in finding]


def curves(build, arm, *runs, start=0.0, **options):
    for seed, scores in enumerate(runs, 42):
        build.run(arm, seed, dict(zip((20, 60, 100), scores, strict=False)), start=start, **options)


def test_a_metric_has_the_noise_of_seeds_and_questions(build):
    chance, tokens = np.random.default_rng(0), {}
    for arm, centre in (("base", 100), ("long", 130)):
        build.arm(arm, [answers(0.5, seed) for seed in range(3)])
        tokens[arm] = chance.normal(centre, 20, (3, 40))
        add_scores(build, arm, tokens=tokens[arm])
    seeds = stats.ttest_ind(tokens["long"].mean(1), tokens["base"].mean(1), equal_var=False)
    questions = stats.ttest_1samp(tokens["long"].mean(0) - tokens["base"].mean(0), 0)
    half = math.hypot(*(np.ptp(test.confidence_interval()) / 2 for test in (seeds, questions)))
    delta = tokens["long"].mean() - tokens["base"].mean()
    change = secondary(build, "long")["metrics"]["tokens"]
    assert change["ci"] == pytest.approx([delta - half, delta + half])
    assert change["covers"] == ["seeds", "questions"] and "verdict" not in change


def test_a_secondary_average_has_the_interval_of_a_verdict_and_each_file_is_read_once(tmp_path, monkeypatch):
    build = Builder(tmp_path, datasets=("a", "b"))
    for shift, arm in enumerate(("base", "other")):
        seeds = range(3 * shift, 3 * shift + 3)
        build.arm(arm, [{"a": answers(0.4, seed), "b": answers(0.6, seed + 9, 25)} for seed in seeds])
    expected = arm_of(build.summary(), "other")["vs_baseline"]["ci"]
    read, scores = [], CellFolder.scores
    monkeypatch.setattr(CellFolder, "scores", lambda folder: read.append(folder.path) or scores(folder))
    assert secondary(build, "other", metric="a_em")["metrics"]["avg_em"]["ci"] == pytest.approx(expected)
    assert len(read) == len(set(read)) == 12


def test_only_the_checkpoints_of_the_verdict_count(build, monkeypatch):
    build.arm("base", [*LOST, 0.5]).arm("long", [*WON, 0.8])
    add_scores(build, "base", tokens=[10, 11, 13, 500])
    add_scores(build, "long", tokens=[20, 24, 21, 900])

    def first_three(table, row):
        return [dict(list(side.counted.items())[:3]) for side in (row, table.baseline)]

    monkeypatch.setattr(Table, "compared", first_three)
    assert tuple(secondary(build, "long")["metrics"]["tokens"]["ci"]) == welch([20, 24, 21], [10, 11, 13])


def test_arms_that_score_a_metric_differently_get_no_delta_for_it(build):
    for arm, label in (("base", "good"), ("other", "bad")):
        build.arm(arm, WON, config={"task": {"components": {"tone": {"model": "m", "label": label}}}})
        add_scores(build, arm, tone=LOST if arm == "base" else WON)
    metrics = secondary(build, "other")["metrics"]
    assert (metrics["tone"]["delta"], metrics["tone"]["no_delta"]) == (None, "different scoring")
    assert metrics["turns"]["delta"] == 0


def test_stored_cells_get_their_tool_calls_from_their_traces(build):
    for arm, calls in (("base", [0, 0, 1, 3]), ("busy", [2, 4, 4, 4])):
        for seed in (1, 2):
            run = build.run(arm, seed, {100: [1.0, 0.0]}, summary={"settings": {"samples": 2}})
            folder = build.study.cell_folder(run, run.cells[0])
            turns = [[{"text": "", "observation": "ok"}] * n + [{"text": "done"}] for n in calls]
            folder.traces_file.write_text("".join(json.dumps({"turns": t}) + "\n" for t in turns))
            summary = folder.summary().model_copy(update={"metrics": {"em": 0.5, "completion_tokens": 9}})
            folder.finish(summary, QuestionScores(ids=["z", "a"], metrics={"em": [1, 0]}), {})
    metrics = secondary(build, "busy")["metrics"]
    assert (metrics["turns"]["mean"], metrics["tool_calls"]["delta"]) == (4.5, 2.5)
    by_question = stats.ttest_1samp([3 - 0, 4 - 2], 0).confidence_interval()
    assert metrics["tool_calls"]["ci"] == pytest.approx(list(by_question))
    folder.traces_file.write_text("{")
    assert secondary(build, "busy")["metrics"]["tool_calls"]["n"] == 1


@pytest.mark.parametrize(
    ("scores", "tokens", "weights", "is_named"),
    [
        (WON, [149, 150, 151], {}, True),
        (WON, [49, 50, 51], {}, False),  # a saving
        (WON, [90, 150, 210], {}, False),  # noise
        (LOST, [149, 150, 151], {}, False),  # no win
        (WON, [149, 150, 151], {"length": 1}, False),  # a reward, which may rise for shorter answers
    ],
)
def test_a_clear_cost_of_a_win_is_a_finding(build, scores, tokens, weights, is_named):
    build.arm("base", LOST).arm("long", scores, config={"reward": {"weights": weights}})
    add_scores(build, "base", length=[99, 100, 101])
    add_scores(build, "long", length=tokens)
    claim = "long is better than base, but is worse on secondary metrics"
    assert costs_of(build) == [f"{claim}: length +50.0 (+50.0%, 95% CI [+47.7, +52.3])."] * is_named


def test_an_equivalent_arm_that_learns_later_pays_for_it(build):
    curves(build, "base", *([score] * 3 for score in WON))
    curves(build, "late", *([0.1, 0.1, score] for score in WON))
    (table,) = build.report().tables
    table.rows[1].vs_baseline = replace(table.rows[1].vs_baseline, verdict="equivalent")
    (finding,) = cost_findings(table)
    assert finding.startswith("late is equivalent to base") and "area under the curve −49.7 pp" in finding


def test_a_loss_on_one_benchmark_is_a_cost(tmp_path):
    build = Builder(tmp_path, datasets=("a", "b"))
    build.arm("base", [{"a": score, "b": score} for score in LOST])
    build.arm("narrow", [{"a": score, "b": score - 0.4} for score in WON])
    (finding,) = costs_of(build)
    assert "b_em −10.0 pp" in finding and "a_em" not in finding


def test_the_area_is_numpys_and_the_restricted_mean_is_kaplan_and_meiers():
    chance = random.Random(0)
    curve = {step: chance.random() for step in (0, 5, 20, 21, 90)}
    assert mean_score(curve) == pytest.approx(np.trapezoid(list(curve.values()), list(curve)) / 90)
    survival = stats.ecdf(stats.CensoredData([20, 20, 60], right=[100, 100])).sf
    area = survival.evaluate(np.arange(100) + 0.5).sum()
    assert fmean(restricted([20, None, 60, 20, None], 100)) == pytest.approx(area) == 60
    assert first_step_at({0: 0.1, 10: 0.7 + 0.1, 20: 0.9}, 0.8, 1) == 10


def test_a_run_that_never_reaches_the_threshold_counts(build):
    curves(build, "base", [0.8, 0.8, 0.8], [0.2, 0.9, 0.5], [0.1, 0.2, 0.3])
    curves(build, "quick", [0.9, 0.9, 0.9], [0.8, 0.9, 0.9], [0.5, 0.8, 0.9])
    build.run("quick", 45, {20: 0.1, 100: None}, start=0.0, state="diverged")
    base, quick = (secondary(build, arm, threshold=0.8)["speed"] for arm in ("base", "quick"))
    assert (base["reached_at"], base["steps_to_reach"]) == ({"42": 20, "43": 60, "44": None}, 60)
    assert tuple(quick["steps_change"]["ci"]) == welch([20, 20, 60], [20, 60, 100])
    assert tuple(quick["area_change"]["ci"]) == welch([0.81, 0.78, 0.65], [0.72, 0.52, 0.17])
    report = build.report(threshold=0.8)
    assert all(text in markdown(report) for text in ("2 of 3", "60 (at least)", "3 of 3 (1 more lost)"))
    _, row, _ = csv.DictReader(table_csv(report).splitlines())
    assert (row["secondary_reached"], row["secondary_watched"]) == ("2", "3")


def test_the_default_threshold_follows_the_baseline_where_lower_is_better(tmp_path):
    build = Builder(tmp_path, direction="lower")
    curves(build, "base", [0.8, 0.55, 0.5], start=1.0)
    curves(build, "flat", [1.0, 1.0, 1.1], start=1.0)
    speed = secondary(build, "base")["speed"]
    assert (speed["threshold"], speed["reached_at"]) == (0.6, {"42": 60})
    assert secondary(build, "flat")["speed"]["reached_at"] == {"42": None}
    assert secondary(build, "base", baseline="flat")["speed"]["threshold"] is None


def test_a_swept_budget_or_a_horizon_ends_both_curves(build):
    curves(build, "long", [0.2, 0.4, 1.0])
    curves(build, "short", [0.2, 0.4])
    speed = secondary(build, "short")["speed"]
    assert (speed["steps"], speed["area_change"]["delta"]) == ([0, 20, 60], 0)
    assert secondary(build, "long", horizon=70)["speed"]["steps"] == [0, 20, 60]


def test_a_fork_has_its_parents_past(build):
    parent = build.run("base", 1, {20: 0.2, 60: 0.4, 100: 0.4}, start=0.0)
    build.run("fork", 1, {100: 0.9}, start=0.0, fork=Lineage(run=parent.id, arm="base", step=60))
    speed = secondary(build, "fork")["speed"]
    assert (speed["steps"], speed["area_change"]["delta"]) == ([0, 20, 60, 100], pytest.approx(0.1))


def test_every_point_of_a_curve_is_scored_on_the_intermediate_subsample(build):
    run = build.run("base", 1, {50: [1.0, 0.0], 100: [1.0, 1.0, 0.0, 0.0]}, start=[0.0, 0.0, 1.0, 0.0])
    run.cells[0].limit = 2
    assert secondary(build, "base")["speed"]["area"] == mean_score({0: 0, 50: 0.5, 100: 1})


def test_without_curves_only_a_threshold_gets_a_hint(build, command):
    build.arm("base", LOST, start=0.1).arm("other", WON, start=0.1)
    assert secondary(build, "other")["speed"] is None
    assert "eval.every" not in command("report", build.study.path, "--no_plots")
    assert "eval.every" in command("report", build.study.path, "--no_plots", "--threshold", 0.5)
    assert "give a score" in command("report", build.study.path, "--threshold", "nan", status=2)
    refusal = command("report", build.study.path, "--threshold", 1, "--metric", "turns", status=2)
    assert "whether higher or lower is better" in refusal


def test_nine_arms_on_seven_benchmarks_are_marked_in_every_format(tmp_path, command):
    build, chance = Builder(tmp_path, datasets=tuple(f"benchmark{n}" for n in range(7))), random.Random(0)
    for arm in range(9):
        runs = ([{name: chance.random() for name in build.datasets} for _ in range(3)] for _ in range(2))
        curves(build, f"reward=without_component_{arm}", *runs)
    shown = command("report", build.study.path, "--no_plots")
    assert max(map(len, shown.splitlines())) <= 100
    assert shown.partition("Secondary")[2].count(" to ") >= 8 * 7 + 8
    for text in (shown, latex(build.report()), (build.study.path / "report.html").read_text()):
        assert text.count("Secondary (no verdict, not corrected)") == 2


def test_imported_results_against_scipy(imported, shared_data):
    summary = imported(shared_data / "results/m5_csv")
    base, arm = arm_of(summary, "m5_1"), arm_of(summary, "m5_6")
    assert len(arm["secondary"]["metrics"]) == len(arm["metrics"]) - 1
    for name, change in arm["secondary"]["metrics"].items():
        ours, theirs = (list(side["metrics"][name]["values"].values()) for side in (arm, base))
        assert tuple(change["ci"]) == welch(ours, theirs)
    assert arm["secondary"]["speed"]["steps"] == list(range(10, 181, 10))
