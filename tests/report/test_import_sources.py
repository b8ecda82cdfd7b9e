"""An import of several sources, some of which are studies."""

import json

import pytest

from ablate.store.study import Study
from tests.report.studies import answers, arm_of, log, warnings_of

HEADER = "arm,seed,step,dataset,em\n"


@pytest.fixture
def joined(command, tmp_path):
    def run(*words, out="both"):
        command("import", *words, "--out", tmp_path / out)
        return json.loads(command("report", tmp_path / out, "--json", "--no_plots"))

    return run


@pytest.fixture
def refused(command, tmp_path):
    return lambda *words: command("import", *words, "--out", tmp_path / "both", status=2)


def values(summary, arm, metric="em"):
    return arm_of(summary, arm)["metrics"][metric]["values"]


def test_one_more_source_adds_to_an_import_and_one_fewer_is_refused(joined, refused, source):
    folder = source(
        {"old.csv": HEADER + "a,1,9,nq,0.5\n", "new.csv": HEADER + "a,2,9,nq,0.25\nb,1,9,nq,0.75\n"}
    )
    joined(folder / "old.csv")
    summary = joined(folder / "old.csv", folder / "new.csv")
    assert (values(summary, "a"), values(summary, "b")) == ({"1": 0.5, "2": 0.25}, {"1": 0.75})
    assert "holds something else" in refused(folder / "old.csv")


def test_an_earlier_import_is_a_source_with_its_damage(joined, source, tmp_path):
    folder = source(
        {"old.csv": HEADER + "a,1,9,nq,0.5\n,2,9,nq,0.5\n", "new.csv": HEADER + "a,1,9,pop,0.25\n"}
    )
    joined(folder / "old.csv", out="first")
    summary = joined(tmp_path / "first", folder / "new.csv")
    assert values(summary, "a", "avg_em") == {"1": 0.375}
    assert "old.csv:3: names no arm" in warnings_of(summary)["unreadable"]


def test_two_values_for_one_score_are_refused(refused, source):
    folder = source({"old.csv": HEADER + "a,1,9,nq,0.5\n", "new.csv": HEADER + "a,1,9,nq,0.25\n"})
    assert "is 0.25, but 0.5 in an earlier source" in refused(folder / "old.csv", folder / "new.csv")


def test_a_trained_study_keeps_its_table_beside_imported_arms(build, joined, refused, source, tmp_path):
    for arm, rate in ("a", 0.3), ("b", 0.7):
        for seed in 1, 2:
            build.run(arm, seed, {100: answers(rate + seed / 50, 0)}, start=0.1, training=log([0.25, 0.5]))
    build.run("b", 3, {100: None}, state="failed")
    own = build.summary()
    other = source({"verl.csv": "arm,seed,step,acc\nverl,1,100,0.5\nverl,2,100,0.75\n"})
    assert "acc on eval, but the sources before it have em on test" in refused(build.study.path, other)
    summary = joined(build.study.path, other, "--rename", "em", "acc", "--rename", "eval", "test")
    assert (summary["metric"], values(summary, "verl", "acc")) == ("acc", {"1": 0.5, "2": 0.75})
    before, after = (arm_of(each, "b")["vs_baseline"] for each in (own, summary))
    assert after["question_variance"] == before["question_variance"] > 0
    assert (after["delta"], after["ci"]) == (before["delta"], before["ci"])
    assert summary["start"]["acc"] == 0.1
    assert "b/seed3 (failed)" in warnings_of(summary)["lost_runs"]
    assert "by their names alone" in warnings_of(summary)["different_evaluation"]
    both = Study.open(tmp_path / "both")
    run = both.plan.runs[0]
    assert list(next(both.cell_folder(run, run.cells[0]).traces())["metrics"]) == ["acc"]
    assert [record["reward_mean"] for record in both.run_folder(run).read_metrics()] == [0.25, 0.5]


def test_the_default_metric_is_one_that_every_source_has(joined, source):
    folder = source({"old.csv": "arm,em,f1\na,0.5,0.75\n", "new.csv": "arm,f1\nb,0.25\n"})
    assert joined(folder / "old.csv", folder / "new.csv")["metric"] == "f1"


def test_a_study_with_several_blocks_is_refused(build, refused, source):
    build.arm("a", [0.5], block="small").arm("a", [0.5], block="large")
    assert "several blocks" in refused(build.study.path, source({"a.csv": HEADER + "c,1,100,test,0.5\n"}))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("f2", "x", "no such arm, benchmark or metric"), ("f1", "em", "two metrics"), ("a", "b", "two runs")],
)
def test_a_name_that_is_unknown_or_taken_is_refused(refused, source, old, new, message):
    folder = source({"a.csv": "arm,em,f1\na,0.5,0.75\nb,0.25,0.5\n"})
    assert message in refused(folder, "--rename", old, new)
