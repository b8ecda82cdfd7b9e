"""Seeds in stages and tuning, as the scheduler, `status` and the report see them. The scores are made up."""

import json
import random
from collections import Counter

import pytest

import ablate
from ablate.launch.cancel import cancel_runs
from ablate.scheduling.needs import run_range
from ablate.scheduling.scheduler import Scheduler, needed_runs, next_jobs, outstanding
from ablate.store.study import find_runs
from tests.report.studies import Builder, arm_of, warnings_of
from tests.report.test_statistics import BASELINE, A, B

SEEDS = list(range(16))
WORKED = {"base": BASELINE, "a": A, "b": B}
# c is half the margin ahead, and as noisy as the margin.
SCORES = {"base": BASELINE * 4, "a": A * 4, "b": B * 4, "c": [0.885, 0.945] * 8}


def staged(build, arms, seeds=SEEDS):
    build.study.plan.project = str(build.study.store.root)
    return build.planned(list(arms), seeds, margin=0.03, command=["ablate", "sweep=x", "decide.margin=0.03"])


def ready(scheduler):
    return [job.run for job in next_jobs(scheduler.look()) if job.stage == "train"]


def labels(runs):
    return [run.label for run in runs]


def play(build, score, choose=lambda runs: runs[0], until=None):
    """Ends the runs that the scheduler asks for. A score may be a state instead. Returns those runs."""
    scheduler, played = Scheduler.of_study(build.study), []
    while (runs := ready(scheduler)) and len(played) != until:
        played.append(choose(runs))
        found = score(played[-1])
        build.end(played[-1], *((None, found) if isinstance(found, str) else (found,)))
    return played


def from_table(scores):
    return lambda run: scores[run.arm][run.seed]


def verdicts(summary):
    compared = (arm for arm in summary["arms"] if arm["vs_baseline"])
    return {arm["name"]: (arm["vs_baseline"]["verdict"], arm["vs_baseline"]["look"]) for arm in compared}


def test_the_worked_example_stops_at_five_seeds(build, command):
    played = play(staged(build, WORKED), from_table(WORKED))
    assert Counter(run.arm for run in played) == {"base": 5, "a": 5, "b": 5}
    assert not outstanding(Scheduler.of_study(build.study).look())
    summary = build.summary()
    assert verdicts(summary) == {"a": ("better", 5), "b": ("equivalent", 5)}
    low, high = arm_of(summary, "a")["vs_baseline"]["ci"]
    assert (low + high) / 2 == pytest.approx(0.07)
    assert (high - low) / 2 == pytest.approx(0.0549, abs=1e-4)  # at the look's level, and here without q
    assert (summary["cells"]["missing"], summary["warnings"]) == ([], [])
    assert len(ablate.load(build.study.path).scores["seed"].unique()) == 5
    shown = " ".join(command("report", build.study.path, "--no_plots").split())
    assert "b is equivalent to base, within 3 pp" in shown
    assert "Seeds were added in stages, up to 16" in shown


def test_only_open_comparisons_get_seeds_and_the_baseline_runs_while_any_is_open(build):
    played = play(staged(build, SCORES), from_table(SCORES))
    assert Counter(run.arm for run in played) == {"base": 16, "a": 5, "b": 5, "c": 16}
    assert run_range(build.study.plan) == (12, 64)
    summary = build.summary()
    assert verdicts(summary) == {"a": ("better", 5), "b": ("equivalent", 5), "c": ("inconclusive", 16)}
    assert arm_of(summary, "a")["vs_baseline"]["delta"] == pytest.approx(0.07)  # not against all 16
    assert arm_of(summary, "a")["vs_baseline"]["seeds_shared"] == 5


def test_a_comparison_goes_on_while_another_is_still_at_its_look(build):
    scheduler = Scheduler.of_study(staged(build, WORKED).study)
    first = ready(scheduler)
    assert labels(first) == [f"{arm}/seed{seed}" for arm in WORKED for seed in range(3)]
    for run in first[:-1]:
        build.end(run, WORKED[run.arm][run.seed])
    assert labels(ready(scheduler)) == ["b/seed2", "base/seed3", "base/seed4", "a/seed3", "a/seed4"]


@pytest.mark.parametrize("order", range(4))
def test_neither_the_order_of_the_runs_nor_a_restart_changes_anything(tmp_path, order):
    plain, other = (staged(Builder(tmp_path / name), SCORES) for name in ("plain", "other"))
    expected, played, chance = play(plain, from_table(SCORES)), [], random.Random(order)
    while some := play(other, from_table(SCORES), chance.choice, until=chance.randint(1, 9)):
        played += some
    assert sorted(labels(played)) == sorted(labels(expected))
    assert other.summary() == plain.summary()


def test_runs_that_other_studies_have_stored_change_no_verdict(build):
    for run in staged(build, WORKED).study.plan.runs:
        build.end(run, WORKED[run.arm][run.seed] if run.seed < 5 else run.seed / 20)
    summary = build.summary()
    assert verdicts(summary) == {"a": ("better", 5), "b": ("equivalent", 5)}
    assert [arm["n"] for arm in summary["arms"]] == [5, 5, 5]


def test_status_and_the_table_say_which_look_is_open(build, command):
    play(staged(build, WORKED), from_table(WORKED), until=13)
    assert command("status", build.study.path).splitlines()[-2:] == [
        "a: better at 5 seeds",
        "b: open at 3 seeds; next look at 5 seeds",
    ]
    status = json.loads(command("status", build.study.path, "--json"))
    assert len(status["runs"]) == 15
    assert status["comparisons"][1] == {
        "study": "demo",
        "arm": "b",
        "look": 3,
        "next_look": 5,
        "ending": None,
    }
    versus = arm_of(build.summary(), "b")["vs_baseline"]
    assert (versus["verdict"], versus["no_verdict"], versus["look"]) == (None, "still open", 3)


def test_an_arm_that_loses_a_run_keeps_its_flag_and_gets_no_other_seed(build, command):
    scores = {"base": BASELINE * 4, "a": [A[0], "diverged", *A[2:], *A * 3]}
    played = play(staged(build, scores), from_table(scores))
    assert sorted(run.seed for run in played if run.arm == "a") == list(range(8))
    summary = build.summary()
    assert (verdicts(summary), arm_of(summary, "a")["n"]) == ({"a": ("better", 8)}, 7)
    assert "a/seed1 (diverged)" in warnings_of(summary)["lost_runs"]
    assert "1 diverged" in command("report", build.study.path, "--no_plots")


def test_an_arm_that_keeps_failing_is_given_up(build):
    scores = {"base": BASELINE, "a": [A[0], "failed", "failed"]}
    assert len(play(staged(build, scores), from_table(scores))) == 6
    assert arm_of(build.summary(), "a")["vs_baseline"]["no_verdict"] == "lost runs"


def test_a_cancelled_study_starts_no_further_look(build):
    play(staged(build, WORKED), from_table(WORKED), until=2)
    last = ready(Scheduler.of_study(build.study))
    assert cancel_runs(build.study, build.study.plan.runs) == (2 * 7, [])
    for run in last:  # they were about to end
        build.end(run, WORKED[run.arm][run.seed])
    assert not outstanding(Scheduler.of_study(build.study).look())
    assert verdicts(build.summary()) == {"a": (None, 3), "b": (None, 3)}


def test_too_few_questions_stop_a_comparison_before_seeds_are_spent(build):
    def score(run):
        """The arms solve other questions, at every seed alike."""
        solved = [float((question % 2 == 0) == (run.arm == "a")) for question in range(40)]
        return [0.1 * run.seed, *solved]

    assert len(play(staged(build, ["base", "a"]), score)) == 6
    versus = arm_of(summary := build.summary(), "a")["vs_baseline"]
    assert (versus["verdict"], versus["needs_questions"]) == ("inconclusive", True)
    assert versus["advice"]["questions"] > 5000
    assert f" with {versus['advice']['questions']:,} questions" in summary["findings"][-1]


def test_the_margin_is_for_the_planned_metric_alone(build):
    play(staged(build, WORKED), from_table(WORKED))
    for margin in (None, 0.5):
        (table,) = build.report(metric="turns", lower_is_better=("turns",), margin=margin).tables
        assert (table.margin, table.rule.margin) == (margin, margin)


def test_the_advice_raises_the_limit_and_the_study_goes_on_with_the_same_table(tmp_path):
    short = staged(Builder(tmp_path / "short"), WORKED, SEEDS[:3])
    play(short, from_table(WORKED))
    advice = arm_of(short.summary(), "b")["vs_baseline"]["advice"]
    assert advice["command"] == "ablate sweep=x decide.margin=0.03 decide.max_seeds=8"
    assert advice["hours"] == pytest.approx(3 * 5 * (360 + 36) / 3600)


def test_another_margin_replays_the_looks_on_the_runs_that_there_are(build):
    play(staged(build, WORKED), from_table(WORKED))
    assert verdicts(build.summary(margin=0.07))["b"] == ("equivalent", 3)
    assert verdicts(build.summary(margin=0.001))["b"] == ("inconclusive", 5)
    assert verdicts(build.summary(baseline="b"))["base"] == ("equivalent", 5)


def test_an_export_has_the_needed_runs_and_the_same_verdicts(build, command, tmp_path):
    play(staged(build, WORKED), from_table(WORKED))
    assert "15 runs" in command("export", build.study.path, "--out", tmp_path / "copy", "--no_plots")
    assert json.loads(command("report", tmp_path / "copy", "--json", "--no_plots")) == build.summary()


RATES = ("1", "2", "4")


@pytest.fixture
def tuned(tmp_path):
    def plan(**fields):
        arms = [f"{arm},lr={rate}" for arm in ("base", "a") for rate in RATES]
        fields = {"seeds": [0, 1, 2], "tuning_seeds": [100, 101]} | fields
        return Builder(tmp_path / "root", datasets=("dev", "test")).planned(arms, **fields)

    return plan


def peaks(best, lost=()):
    """Each arm has a best rate on dev. On test the largest is best, and the tuning seeds are very lucky."""

    def score(run):
        arm, _, rate = run.arm.partition(",lr=")
        test = 0.99 if run.seed >= 100 else 0.1 * int(rate) + 0.001 * run.seed
        return dict(lost).get(run.label) or {
            "dev": 0.9 if rate == best[arm] else 0.1 * int(rate),
            "test": test,
        }

    return score


def test_each_arm_goes_on_with_its_best_value_at_seeds_that_did_not_choose_it(tuned, command, tmp_path):
    build = tuned()
    played = play(build, peaks({"base": "2", "a": "1"}))
    assert len(played) == run_range(build.study.plan)[1] == 12 + 6
    assert {run.arm for run in played if run.seed < 100} == {"base,lr=2", "a,lr=1"}
    summary = build.summary()
    base, a = summary["arms"]
    assert (summary["baseline"], base["tuning"]["chosen"], base["tuning"]["at_edge"]) == (
        "base",
        {"lr": "2"},
        [],
    )
    assert a["metrics"]["avg_em"]["values"] == pytest.approx({"0": 0.1, "1": 0.101, "2": 0.102})
    assert (a["name"], a["vs_baseline"]["verdict"]) == ("a", "worse")
    assert "lr=1, the best for a, is at the edge" in warnings_of(summary)["edge_of_grid"]
    shown = command("report", build.study.path, "--no_plots")
    assert "lr=1 at the edge" in shown
    assert "Tuning lr: em on dev, at seeds 100 and 101" in shown
    command("export", build.study.path, "--out", tmp_path / "copy", "--no_plots")
    assert json.loads(command("report", tmp_path / "copy", "--json", "--no_plots")) == summary
    assert {run.arm for run in find_runs("demo/a", tmp_path / "root")[1]} == {
        f"a,lr={rate}" for rate in RATES
    }


def test_an_arm_whose_value_is_chosen_does_not_wait_for_the_others(tuned):
    build = tuned(seeds=SEEDS, margin=0.03)
    play(build, peaks({"base": "2", "a": "1"}), until=6)
    assert labels(ready(Scheduler.of_study(build.study)))[6:] == [
        f"base,lr=2/seed{seed}" for seed in range(3)
    ]
    assert arm_of(build.summary(), "a")["n"] == 0
    play(build, peaks({"base": "2", "a": "1"}))
    assert verdicts(build.summary()) == {"a": ("worse", 3)}
    assert len(needed_runs(build.study)) == run_range(build.study.plan)[0]


@pytest.mark.parametrize(("state", "chosen"), [("diverged", "4"), ("failed", "2")])
def test_a_value_that_diverges_does_not_win_by_its_survivors(tuned, state, chosen):
    build = tuned()
    play(build, peaks({"base": "2", "a": "2"}, {"a,lr=2/seed101": state}))
    assert arm_of(build.summary(), "a")["tuning"]["chosen"] == {"lr": chosen}


@pytest.mark.parametrize("fields", [{}, {"seeds": SEEDS, "margin": 0.03}])
def test_an_arm_without_any_tuning_score_is_named_and_runs_no_further(tuned, fields):
    build = tuned(**fields)
    lost = {f"a,lr={rate}/seed{seed}": "failed" for rate in RATES for seed in (100, 101)}
    assert len(play(build, peaks({"base": "2", "a": "2"}, lost))) == 12 + 3
    assert "No tuning run of a has a score" in warnings_of(build.summary())["lost_runs"]
