"""The real command, where the user's code is a cached judge, a reader of files or a training script."""

import shlex
import sys

import pytest

from tests.launch import faults
from tests.project import TOY, wait_until

pytestmark = pytest.mark.slow

STUDY = (*TOY, "launcher.slots=1", "train.max_steps=2", "eval.metric=judged")
JUDGE = """
def judged(completions, **kwargs):
    with open("calls.log", "a") as log:
        print("called", file=log)
    return [float(open("listed.txt").read()) + float(open("unlisted.txt").read()) for _ in completions]
"""


def judged(project):
    """The judge's value in training and in the table."""
    (folder,) = project.folders().values()
    table = project.summary()["arms"][0]["metrics"]["judged"]["mean"]
    return folder.read_metrics()[-1]["rewards/judged/mean"], table


@pytest.fixture
def project(project):
    project.add_rewards(JUDGE)
    for name in ("listed.txt", "unlisted.txt"):
        project.write(name, "1")
    return project


def test_cached_values_follow_the_files_that_they_were_made_from(project):
    command = (*STUDY, "task.components.judged.cache=true", "task.files=[listed.txt]")
    project.run(*command)
    calls = (project.path / "calls.log").read_text()
    # This run asks only for values that are stored.
    cached = [
        *(word for word in command if "max_steps" not in word),
        "train.max_steps=1",
        "train.learning_rate=0",
    ]
    project.run(*cached)
    assert (project.path / "calls.log").read_text() == calls and judged(project) == (2, 2)

    project.write("unlisted.txt", "2")
    output = project.run(*cached).stdout
    assert "unlisted.txt changed" in output and judged(project) == (3, 3)
    project.write("listed.txt", "5")
    project.run(*command)
    assert judged(project) == (7, 7)


def test_an_edit_of_a_file_between_two_runs_leaves_no_verdict(project):
    project.add_rewards(JUDGE + faults.SOURCE)
    hold = faults.arm(project, "hold", step=2, once=False)
    command = project.start("-m", *STUDY, "reward.weights.brevity=0,1", "seed=1,2")
    wait_until(lambda: 2 in faults.step_numbers(project))
    project.write("unlisted.txt", "2")
    hold.unlink()
    command.communicate()
    assert "different_inputs" in {warning["code"] for warning in project.summary()["warnings"]}
    assert project.summary()["arms"][1]["vs_baseline"]["verdict"] is None

    before = len(faults.steps(project))
    project.run("-m", *STUDY, "reward.weights.brevity=0,1", "seed=1,2")
    assert len(faults.steps(project)) == before + 2  # the one run that had seen the old file
    assert "different_inputs" not in {warning["code"] for warning in project.summary()["warnings"]}


SCRIPT = """
import json, os, shutil, sys

json.load(open("settings.json"))
shutil.copytree(os.environ["ABLATE_MODEL"], os.environ["ABLATE_OUTPUT"] + "/final")
"""


def test_what_a_training_command_reads(project, monkeypatch):
    files = {
        "run.sh": 'sh "$(dirname "$0")/steps/inner.sh" "$@" > run.log\n',
        "steps/inner.sh": f"echo $RATE\n{shlex.quote(sys.executable)} train.py\n",
        "train.py": SCRIPT,
        "settings.json": "{}",
        "c.yaml": "rate: 1\n",
    }
    for name, text in files.items():
        project.write(name, text)
    command = (*STUDY, "train.command='sh run.sh --cfg=c.yaml'")
    assert "It does not see what other programs read" in " ".join(project.run(*command).stdout.split())
    project.write("run.log", "other")
    assert project.planned(*command).notes == []
    for name, text in files.items():
        project.write(name, '{"a": 1}' if name == "settings.json" else text + "x=1\n")
        assert f"will be trained again: {name} changed" in project.planned(*command).notes[0]
        project.write(name, text)
    monkeypatch.setenv("RATE", "2")
    assert "the variable RATE changed" in project.planned(*command).notes[0]
