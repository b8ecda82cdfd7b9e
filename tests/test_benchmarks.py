"""Each benchmark still does its work, at a small size. None of its timings is judged."""

import json
import os
import re
import subprocess
import sys

import pytest

from ablate.store.study import Study
from benchmarks import gpu_speed, memory, memory_gpu, planning_speed, report_speed
from tests.jobs import execute
from tests.project import CHECKOUT, TOY
from tests.recommend.shops import write_category
from tests.recommend.test_study import SMALL
from tests.tiny_models import save_model

pytestmark = pytest.mark.slow

# In a process of its own, since a trial adopts and waits for every child.
BOTH_SIDES = """
import json
from pathlib import Path
from benchmarks.sweep.sides import Workload

grid = ["reward=baseline", "seed=42"]
ours = ["warm_start.steps=20", "train.max_steps=2", "eval.limit=8"]
theirs = [*grid, "grpo.max_steps=2", "max_turn_length=8"]
workload = Workload("tiny", grid, ours, theirs, Path.cwd() / "bench")
workload.prepare()
print(json.dumps([workload.ablate(), workload.peer("basic")]))
"""


def python(project, *words):
    env = os.environ | project.env | {"PYTHONPATH": str(CHECKOUT)}
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_report_speed(tmp_path):
    study = report_speed.generate(tmp_path, arms=2)
    report_speed.timed(study)  # which requires every cell to be scored
    assert report_speed.cell_count(study) == 146 * 7


def test_watching(project):
    script = """
from pathlib import Path
from benchmarks import watching

watching.write_project(Path.cwd(), watching.REWARDS["for each completion"])
small = ["warm_start.steps=5", "train.max_steps=1", "eval.limit=2"]
print(watching.watchers_share(Path.cwd(), small))
"""
    assert 0 <= float(python(project, "-c", script).split()[-1]) < 1
    assert "words.txt" in "".join(path.read_text() for path in project.root.glob(".store/records/*/*"))


def test_memory():
    assert re.fullmatch(r"evaluation \d+ MiB .*; report \d+ MiB .*", memory.peaks(questions=300, samples=2))


def test_memory_estimate(project):
    script = """
import sys
from pathlib import Path
from benchmarks import memory_estimate

overrides = [*memory_estimate.CASES["LoRA, long answers"](8), f"model.name='{sys.argv[1]}'"]
print(*memory_estimate.compare(Path.cwd(), *overrides))
"""
    model = save_model(project.path / "model", eos_token_id=None)
    tokens, estimated, measured = map(int, python(project, "-c", script, model).split())
    assert tokens == 8 and estimated > 0 and measured > 0


def test_gpu_speed(capsys, preflight_in_process):
    """This also builds the models and studies of `memory_gpu`, whose meter needs a GPU."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 112, "intermediate_size": 64, "vocab_size": 100_000}
    short = (memory_gpu.LORA, "train.max_steps=2", "train.prompts_per_step=1")
    gpu_speed.main(memory_gpu.Case(memory_gpu.QWEN2_5_0_5B | sizes, 16, 2, short), "cpu")
    assert len(re.findall(r"Off: .* s a step", capsys.readouterr().out)) == 5


def test_planning_speed(project):
    planning_speed.composing_each(seeds=1)
    planning_speed.dry_run(project.path, seeds=2, name="dry")
    assert len(Study.open(project.root / "dry").plan.runs) == 20
    project.run(*TOY)
    project.run("-m", *TOY[:2], "name=many", "seed=1,2", "--dry_run")
    planning_speed.finish_like(project.study(), project.study("many"))
    assert [run["state"] for run in project.json("status", "many")["runs"]] == ["done"] * 2


def test_check_speed(project):
    shown = python(project, "-m", "benchmarks.check_speed", *TOY)
    assert re.search(r"first check .*\ncached check .*\ntime: .*\ndisk: ", shown)


def test_beam_speed(project, preflight_in_process):
    write_category(project)
    (folder,) = execute(project.plan(*SMALL))
    shown = python(
        project, "-m", "benchmarks.beam_speed", folder.final, "task.folder=shop", "task.eval_beams=4"
    )
    assert "12 users: the same ranking" in shown


def test_both_sides_of_the_sweep_train_and_score_the_same_runs(project):
    ours, theirs = json.loads(python(project, "-c", BOTH_SIDES))
    for side in (ours, theirs):
        assert {arm: list(seeds) for arm, seeds in side["scores"].items()} == {"baseline": ["42"]}
