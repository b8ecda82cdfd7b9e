import csv
from pathlib import Path

import pytest

from ablate.planning import folders
from ablate.scheduling.scheduler import run_state
from tests.jobs import execute
from tests.project import assert_plain

BRIEF = ("warm_start.steps=20", "train.max_steps=2")
DESKS = {"late": "shipping", "charged twice": "billing"}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_writes_a_project_whose_design_draws_no_warning(starter, ablate):
    expected = {"data.csv", "rewards.py", "sweeps/mine.yaml", "launchers/cluster.yaml", ".gitignore"}
    assert set(map(str, files_in(starter.path))) == expected | {
        "conf/eval/mine.yaml",
        "conf/task/mine.yaml",
        "conf/reward/mine.yaml",
    }
    said = ablate("sweep=mine", "launcher=cluster", "--dry_run")
    assert "3 arms × 3 seeds" in said and "warning" not in said


def test_it_changes_no_file_that_exists(starter, ablate):
    starter.write("rewards.py", "# mine")
    Path("data.csv").unlink()
    said = ablate("init")
    assert Path("rewards.py").read_text() == "# mine" and "kept  rewards.py" in said
    assert Path("data.csv").read_bytes() == (folders.shipped("starter") / "data.csv").read_bytes()


def test_a_file_in_the_way_is_named(starter, ablate):
    assert ablate("init", "data.csv", status=2).startswith("error: data.csv: ")


def test_a_new_reward_on_ones_own_csv_takes_two_files_and_one_command(starter, ablate):
    with Path("tickets, March.csv").open("w", newline="") as file:
        rows = [(f"Order {n} is {state}.", desk) for n in range(30) for state, desk in DESKS.items()]
        csv.writer(file).writerows([("ticket", "desk"), *rows])
    before = files_in(starter.path)

    task = Path("conf/task/mine.yaml")
    edited = task.read_text().replace("data.csv", "tickets, March.csv").replace("question", "ticket")
    task.write_text(edited.replace("field: answer", "field: desk"))
    rewards = Path("rewards.py").read_text().replace("answer", "desk")
    Path("rewards.py").write_text(f"{rewards}\ndef short(completions): return [-len(c) for c in completions]")
    assert sum(before[name] != content for name, content in files_in(starter.path).items()) == 2

    study = starter.plan("task=mine", "reward.weights.short=0,1", *BRIEF)
    runs = execute(study, stages=("warm_start", "train", "evaluate"))
    weights = [{k: v for k, v in run.read_metrics()[0].items() if k.startswith("weights/")} for run in runs]
    assert weights == [{"weights/correct": 1, "weights/copied": 0, "weights/short": w} for w in (0, 1)]
    assert [run_state(study, run)[0] for run in study.plan.runs] == ["done", "done"]


def test_a_reward_at_the_top_of_the_file_does_not_become_the_metric(starter, ablate):
    first = "def short(completions): return [-len(c) for c in completions]\n"
    starter.write("rewards.py", first + Path("rewards.py").read_text())
    assert "1 seed on correct," in ablate("-m", "task=mine", "reward.weights.short=0,1", "--dry_run")


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["check", "mine"], "did you mean sweep=mine?"),
        (["task=mine", "reward.weight.short=1"], "did you mean reward.weights.short?"),
        (["task=mine", "reward.weights.short=1"], "give short a `completions` argument"),
        (["reward.weights.short=1"], "name the task that has it"),
    ],
)
def test_a_first_days_slip_gets_its_fix(starter, ablate, words, hint):
    assert hint in ablate(*words, status=2)


@pytest.mark.slow
def test_the_project_learns_as_it_is_and_all_that_it_prints_is_plain(starter):
    done = starter.run("sweep=mine", "--experiments", "correct_only", "seed=42")
    summary = starter.summary("mine")
    assert summary["arms"][0]["metrics"]["correct"]["mean"] > summary["start"]["correct"]
    assert_plain(done.stdout, done.stderr, *starter.logs())
