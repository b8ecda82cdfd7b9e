"""Real studies, whose right answers were worked out independently."""

import csv

import pytest

from tests.report.studies import arm_of, warnings_of


def near(value):
    return pytest.approx(value, abs=6e-7)


def mean_and_sd(summary):
    return [(arm["metrics"]["avg_em"]["mean"], arm["metrics"]["avg_em"]["sd"]) for arm in summary["arms"]]


def test_three_reward_shapes_at_matched_budgets(imported, shared_data, tmp_path):
    summary = imported(shared_data / "results/m5_csv")
    assert (summary["metric"], summary["baseline"], summary["horizon"]) == ("avg_em", "m5_1", 180)
    assert mean_and_sd(summary) == [
        near((0.238389, 0.120378)),
        near((0.29932, 0.010892)),
        near((0.260144, 0.031751)),
    ]
    versus = arm_of(summary, "m5_6")["vs_baseline"]
    assert (versus["delta"], versus["ci"]) == (near(0.021755), near([-0.254118, 0.297627]))
    assert "unequal_budget" not in warnings_of(summary)
    findings = "\n".join(summary["findings"])
    assert "222 checkpoints × 7 benchmarks: 1,554 of 1,554 cells scored, none missing" in findings
    assert "(0.3517, m5_1 seed 44, step 310) had a larger budget than 6 of 9 runs" in findings
    assert "m5_1 seed 43 fell from avg_em 0.283 at step 110 to 0.100 at step 130 (collapse)" in findings

    source, written = (
        list(csv.DictReader((folder / "m5_1_s43.csv").read_text().splitlines()))
        for folder in (shared_data / "results/m5_csv", tmp_path / "study/csv")
    )
    for theirs, ours in zip(source, written, strict=True):
        assert {k: float(v) for k, v in ours.items()} == pytest.approx(
            {k: float(v) for k, v in theirs.items()}, abs=2e-6
        )


def test_three_reward_shapes_at_their_best(imported, shared_data):
    summary = imported(shared_data / "results/m5_csv", "--select", "best", "--horizon", 230)
    assert mean_and_sd(summary) == [
        near((0.314408, 0.024621)),
        near((0.314322, 0.007343)),
        near((0.276616, 0.020983)),
    ]
    versus = arm_of(summary, "m5_6")["vs_baseline"]
    assert (versus["delta"], versus["ci"]) == (near(-0.037792), near([-0.090165, 0.014581]))
    assert (round(versus["p"], 4), versus["verdict"]) == (0.1148, "inconclusive")
    warnings = warnings_of(summary)
    assert warnings.keys() == {"rank_flip", "unequal_budget", "selected_on_test"}
    assert warnings["rank_flip"] == "m5_5 and m5_1 swap places at seed 44."
    findings = "\n".join(summary["findings"])
    assert "m5_6 is lowest at 3 of 3 seeds, yet inconclusive" in findings
    assert "1.5 pp for m5_5 to 4.9 pp for m5_1" in findings


@pytest.mark.parametrize(
    ("baseline", "gain"), [("sft", "+0.98 pp (+12.1%)"), ("ranking", "+0.20 pp (+2.2%)")]
)
def test_one_run_an_arm_gives_gains_but_no_verdict(imported, shared_data, baseline, gain):
    summary = imported(
        shared_data / "results/sibling_tables.csv", "--metric", "office_hr@1", "--baseline", baseline
    )
    assert f"sibling is {gain} against {baseline} on office_hr@1." in summary["findings"]
    assert arm_of(summary, "sibling")["vs_baseline"]["verdict"] is None
    assert [arm["name"] for arm in summary["arms"] if arm["metrics"]["industrial_ndcg@3"]["best"]] == [
        "ranking"
    ]
    assert (summary["horizon"], summary["start"]) == (None, None)


@pytest.mark.parametrize(
    ("folder", "scored", "planned", "n"),
    [
        ("flat_m3", 21, 21, [1, 1, 1]),
        ("legacy_archive_v1", 14, 14, [1, 1]),
        ("legacy_partial_multiseed", 4, 12, [0]),
    ],
)
def test_result_folders_import_with_their_true_gaps(imported, shared_data, folder, scored, planned, n):
    summary = imported(shared_data / "results" / folder)
    assert (summary["cells"]["scored"], summary["cells"]["planned"]) == (scored, planned)
    assert [arm["n"] for arm in summary["arms"]] == n


def test_only_the_sick_runs_of_real_logs_are_flagged(imported, shared_data):
    runs = imported(shared_data / "logs")["runs"]
    assert len(runs) == 9
    assert {run["arm"].split("/")[1]: run["flags"] for run in runs if run["flags"]} == {
        "base_with_example_a_guzkoeg4": ["collapse", "kl_blowup"],
        "base_with_example_b_d5ey6zj9": ["collapse", "kl_blowup"],
        "exp_one_urlw74yz": ["no_signal"],
    }
