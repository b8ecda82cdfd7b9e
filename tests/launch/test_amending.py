"""`fork`, `eval` and `gc` on a study that exists."""

import json

import pytest

from ablate.scheduling.scheduler import run_state
from tests.launch import faults
from tests.project import TOY

pytestmark = pytest.mark.slow

SWEEP = ("-m", *TOY, "reward.weights.brevity=0,1", "seed=1,2", "launcher.slots=1", "eval.metric=brevity")
ARM = "reward.weights.brevity=0"


def evaluated(project):
    """When each cell in the store was written."""
    return {path: path.stat().st_mtime_ns for path in project.root.glob(".store/evals/*/*/*/summary.json")}


def test_a_fork_joins_its_study_and_gc_frees_only_what_nothing_needs(project):
    project.run(*SWEEP)
    assert (
        "you can fork at these steps: 2, 4"
        in project.run("fork", f"study/{ARM}/seed1", "--step", 3, status=2).stderr
    )
    output = project.run("fork", f"study/{ARM}", "--step", 2, "reward=uniform", "--name", "late").stdout
    assert faults.step_numbers(project)[16:] == [3, 4, 3, 4]
    assert "\nbrevity=0 " in output.rpartition("late")[0]  # the parent is in the table, under its short name
    project.run("fork", project.folders()["late/seed1"].path.name, "--step", 4, "train.max_steps=5")
    assert f"forked from {ARM} at step 2" in project.run("status", "study").stdout

    # The study's own command, now without the forks' parent, and with one seed.
    project.run(*SWEEP[:4], "reward.weights.brevity=1,2", "seed=1", *SWEEP[6:])
    arms = {arm["name"]: arm["n"] for arm in project.summary()["arms"]}
    assert (arms["late"], arms["late@4,train.max_steps=5"], ARM in arms) == (2, 1, False)

    runs = set(project.root.glob(".store/runs/*"))
    assert "Nothing was deleted" in project.run("gc", "--checkpoints").stdout
    assert set(project.root.glob(".store/runs/*")) == runs
    assert "a run that no study uses" not in project.run("gc").stdout  # left out is not given up
    project.run("gc", "--checkpoints", "--set_aside", "--delete")
    (gone,) = runs - set(project.root.glob(".store/runs/*"))  # brevity=1 at seed 2
    study = project.study()
    assert gone.name not in {run.id for run in study.plan.runs}
    for run in study.plan.runs:
        assert run_state(study, run) == ("done", None) and study.run_folder(run).done
        if run.fork:
            assert not study.store.run(run.fork.run).checkpoint(run.fork.step).damage()
    assert [c.step for c in project.folders()["reward.weights.brevity=2/seed1"].checkpoints()] == [4]


def test_eval_adds_cells_without_training_and_never_computes_one_twice(project):
    project.run(*SWEEP)
    first = evaluated(project)
    assert len(first) == 4 + 1  # the start policy once, for all arms

    more = ("eval.benchmarks.seen=train.jsonl", "eval.every=2", "eval.intermediate_limit=3")
    project.run("eval", "study", *more, "eval.compress_intermediate=true")
    assert evaluated(project).items() >= first.items()
    assert len(evaluated(project)) == 4 * 2 * 2 + 2
    assert len(faults.steps(project)) == 16
    folder = project.root / "study" / ARM / "seed1"
    assert (folder / "step_2" / "seen" / "traces.jsonl.gz").exists()
    assert json.loads((folder / "step_2" / "seen" / "summary.json").read_text())["n"] == 3
    final = json.loads((folder / "eval" / "summary.json").read_text())["metrics"]
    assert final["avg_brevity"] == pytest.approx((final["test_brevity"] + final["seen_brevity"]) / 2)
    assert project.summary()["metric"] == "avg_brevity"

    damaged = next(iter(first))
    damaged.write_text('{"metr')
    before = evaluated(project)
    project.run("eval", "study")
    assert [path for path, written in evaluated(project).items() if written != before[path]] == [damaged]

    assert (
        "train.learning_rate is part of training"
        in project.run("eval", "study", "train.learning_rate=1", status=2).stderr
    )
    assert "18 of 34" in project.run("eval", "study", "eval.every=1").stdout  # odd steps were never saved


def test_a_probe_samples_an_untrained_model_over_settings_and_seeds(project):
    project.run(*TOY, "launcher.slots=1")
    model, played = project.root / "study" / "uniform" / "seed42" / "final", len(faults.steps(project))
    settings = ("task=toy", "name=probe", "task.max_completion_length=1,4", "seed=1,2", "launcher.slots=1")
    project.run("eval", model, *settings, "eval.samples=4", "eval.temperature=1")
    assert len(faults.steps(project)) == played
    short, long = (arm["metrics"] for arm in project.summary("probe")["arms"])
    assert short["completion_tokens"]["mean"] == 1 < long["completion_tokens"]["mean"]
    assert len(set(long["brevity"]["values"].values())) == 2
    assert long["correct_pass@4"]["mean"] >= long["correct"]["mean"]
