"""A task class, and a training script, of the user's own."""

import json
import shlex
import sys

import pytest

from tests.project import TOY

pytestmark = pytest.mark.slow

TASK = """
from ablate.tasks import Reply, Task


class Guess(Task):
    components = ("found",)
    metrics = {"guesses": "lower"}

    def generate_rows(self, split):
        return [{"number": str(n)} for n in range(self.config.highest)]

    def prompt(self, row):
        return [{"role": "user", "content": "Guess my number."}]

    def demonstrations(self, rows, mistakes, rng):
        return [(row, [str(rng.randrange(self.config.highest)) for _ in range(3)]) for row in rows * 8]

    def step(self, episode):
        if episode.text == episode.row["number"]:
            return Reply(ending="found")
        return Reply(observation="No.")

    def score(self, episode):
        return {"found": episode.ending == "found", "guesses": len(episode.turns)}
"""

SCRIPT = """
import json, os, shutil, signal, sys
from pathlib import Path

config, seed, output, resume = sys.argv[1:]
output, model = Path(output), os.environ["ABLATE_MODEL"]
settings = json.loads(Path(config).read_text())
with open("calls.txt", "a") as calls:
    print(seed, settings["reward"]["weights"]["brevity"], Path(resume).name or "fresh", file=calls)
if not resume:
    shutil.copytree(model, output / "checkpoint-2")
    os.kill(os.getpid(), signal.SIGKILL)
if seed == "2":
    sys.exit("bad luck")
(output / "metrics.jsonl").write_text('{"step": 4, "reward_mean": 0.5}\\n')
shutil.copytree(model, output / "final")
"""


def test_a_multi_turn_task_named_in_yaml(project):
    project.write("guess.py", TASK)
    project.write(
        "conf/task/guess.yaml", "_target_: guess.py:Guess\nhighest: 3\nmax_turns: 3\nmax_turn_length: 4"
    )
    project.run(
        "task=guess",
        "model=toy",
        "name=study",
        "warm_start.steps=40",
        "eval.metric=found",
        "launcher.slots=1",
    )
    folder = project.root / "study" / "uniform" / "seed42"
    traces = [json.loads(line) for line in (folder / "eval" / "traces.jsonl").read_text().splitlines()]
    assert {trace["ending"] for trace in traces} == {"found", "out_of_turns"}
    assert max(len(trace["turns"]) for trace in traces) == 3
    assert any(
        json.loads(line)["grad_norm"] > 0 for line in (folder / "metrics.jsonl").read_text().splitlines()
    )


def test_a_script_is_launched_retried_evaluated_and_reported(project):
    project.write("train.py", SCRIPT)
    command = (
        f"train.command='{shlex.quote(sys.executable)} train.py {{config}} {{seed}} {{output}} {{resume}}'"
    )
    sweep = (
        "-m",
        *TOY,
        command,
        "reward.weights.brevity=0.5",
        "seed=1,2",
        "eval.every=2",
        "launcher.slots=1",
    )
    assert "train.command ended with status 1: bad luck" in project.run(*sweep, status=1).stdout
    calls = (project.path / "calls.txt").read_text().splitlines()
    assert calls == ["1 0.5 fresh", "1 0.5 checkpoint-2", "2 0.5 fresh", "2 0.5 checkpoint-2"]
    summary = project.summary()
    assert [run["state"] for run in summary["runs"]] == ["done", "failed"]
    assert summary["arms"][0]["metrics"]["brevity"]["mean"] == summary["start"]["brevity"]
    assert project.folders()["uniform/seed1"].read_metrics() == [{"step": 4, "reward_mean": 0.5}]
    assert (project.root / "study" / "uniform" / "seed1" / "step_2" / "test" / "metric_score.txt").exists()

    before = project.folders()["uniform/seed1"].path.name
    project.write("train.py", SCRIPT + "# edited\n")
    assert project.plan(*sweep[1:]).plan.runs[0].id == before
    project.write("train.py", SCRIPT.replace("0.5", "0.6"))
    assert project.plan(*sweep[1:]).plan.runs[0].id != before
