"""Each benchmark still does its work, at a small size. None of its timings is judged."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from ablate.store.study import Study
from benchmarks import gpu_speed, limits, memory, memory_gpu, planning_speed, report_speed, slow_reward
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import word_problems
from benchmarks.sweep.sides import workloads
from tests.jobs import execute
from tests.project import CHECKOUT, TOY
from tests.recommend.shops import write_category
from tests.recommend.test_study import SMALL
from tests.tiny_models import build_model, save_model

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
# The command itself, with a tiny model in SmolLM2's place.
SMALL_REASONING = """
import sys
from dataclasses import replace
from pathlib import Path
from benchmarks.sweep import __main__ as sweep

def shrunk(*arguments, whole=sweep.workloads):
    ours = [f"model.name='{sys.argv[1]}'", "task.max_completion_length=24", "train.max_steps=1"]
    theirs = ["grpo.max_completion_length=24", "grpo.max_steps=1"]
    return {
        name: replace(workload, fixed=workload.fixed + ours, peers=workload.peers + theirs)
        for name, workload in whole(*arguments).items()
    }

sweep.workloads, sweep.RESULTS = shrunk, Path.cwd() / "bench.json"
sweep.main(sys.argv[2:])
"""


def write_gsm8k(folder):
    for split, apples in (("train", range(4)), ("test", [9])):
        rows = ({"question": f"{n} + 7000?", "answer": f"Add.\n#### {n + 7000}"} for n in apples)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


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


def test_planning_speed_of_a_task_sweep(project):
    planning_speed.write_large_task(project.path, rows=20)
    planning_speed.task_sweep(project.path, 2, "name=sweep")
    (folder,) = project.path.glob("*/sweep")
    assert [arm.setup.train_rows for arm in Study.open(folder).plan.arms] == [20, 20]


@pytest.mark.soak
def test_shared_beginning(project):
    shown = python(project, "-m", "benchmarks.shared_beginning", "--steps=5", "--trials=1", "--warm_start=20")
    assert re.search(r"the same ids and weights.*\ntraining: .*%.*\nwhole: ", shown)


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


@pytest.mark.soak
def test_reasoning_is_timed_against_the_peer_that_works(project):
    model, data = save_model(project.path / "model"), write_gsm8k(project.path)
    words = ["reasoning", "groups_of_4", "--trials", 1, "--gsm8k", data, "--vllm-python", "absent"]
    shown = python(project, "-c", SMALL_REASONING, model, *words)
    assert shown.count("peer, vllm is left out") == 1 and shown.count("times as fast") == 2
    for entry in json.loads((project.path / "bench.json").read_text())["workloads"].values():
        assert entry["chosen_peer"] == "basic" and entry["peer"]["trials"] == [entry["tried_peers"]["basic"]]
        for (trial,) in (entry["peer"]["trials"], entry["ablate"]["trials"]):
            assert trial["flat_groups"] == 1 and 1 < trial["mean_length"] <= 24  # noise earns nothing


@pytest.mark.parametrize(
    ("name", "named", "tried"),
    [
        ("reasoning", [], ["basic", "vllm"]),
        ("groups_of_4", [], ["vllm"]),
        ("groups_of_4", ["reasoning=basic"], ["basic"]),
        ("tiny", ["basic", "tiny=submitit_local"], ["submitit_local"]),
        ("lora", ["basic", "tiny=submitit_local"], ["basic"]),
    ],
)
def test_which_peers_are_tried(tmp_path, name, named, tried):
    results = {"reasoning": {"chosen_peer": "vllm"}}
    assert list(sweep.peers_to_try(workloads(tmp_path)[name], named, results)) == tried


def test_without_gsm8k_the_other_workloads_are_timed(tmp_path, capsys):
    _, chosen = sweep.parse(["--gsm8k", str(tmp_path)])
    assert [workload.name for workload in chosen] == ["tiny", "lora"]
    assert "GSM8K is not in" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        sweep.parse(["reasoning", "--gsm8k", str(tmp_path)])
    assert "--gsm8k FOLDER" in capsys.readouterr().err


def test_rewards_of_word_problems():
    texts = ["So 5.\nThe answer is $1,200.", "The answer is 1200 or 7", "The answer is: 3", "1200.0", ""]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert word_problems.correct(completions, ["1,200"] * 5) == [1, 0, 0, 1, 0]
    assert word_problems.formatted(completions) == [1, 0, 1, 0, 0]


def test_the_useful_flops_are_those_that_torch_counts():
    lora = LoraConfig(r=4, target_modules="all-linear")
    model = get_peft_model(build_model("llama"), lora)
    model.set_attn_implementation("eager")
    model.enable_input_require_grads()
    sizes, length = limits.Sizes.of(model), 12
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, length, dtype=torch.long), logits_to_keep=7).logits.sum().backward()
    masked = 12 * sizes.queries * length * (length - 1) // 2  # eager attention also computes these
    groups = [limits.Group(5, [7], is_flat=False), limits.Group(5, [7, 9], is_flat=True)]
    assert limits.Work(sizes, [groups]).loss_flops() == pytest.approx(
        counter.get_total_flops() - masked, 1e-3
    )


def test_limits(project, preflight_in_process):
    workload = workloads(project.path, write_gsm8k(project.path))["no_flat_group"]
    workload.folder.mkdir()
    workload.write_data(workload.folder)
    model = save_model(project.path / "model", eos_token_id=None)
    words = [*workload.fixed, f"model.name='{model}'", "task.max_completion_length=3"]
    work = limits.train(words, project.path)
    assert [[len(group.completions) for group in step] for step in work.steps] == [[8, 8], [8, 8]]
    shown = limits.report(work, limits.product_peak(64), limits.reading_peak(64))
    assert re.search(r"Work: 4 groups.* 3 tokens a completion\nDecoding: .*\nLoss", shown)


def test_slow_reward(project, capsys, preflight_in_process):
    model = save_model(project.path / "model")
    slow_reward.main([f"model.name='{model}'", "task.max_completion_length=2", "train.max_steps=1"], 0.001)
    assert len(re.findall(r"[01] ms a completion", capsys.readouterr().out)) == 4
