"""A study shaped like `sweeps/reward_weights.yaml`, and a paper to set its tables and figures in."""

import random
import re
import subprocess
from statistics import fmean

import yaml

from ablate.store.cells import CellSummary, Chart, QuestionScores
from ablate.store.jobs import Spent
from tests.project import CHECKOUT
from tests.report.studies import Builder, log

ARMS = list(yaml.safe_load((CHECKOUT / "sweeps/reward_weights.yaml").read_text())["arms"])
COMPONENTS = ("format", "tool", "arguments", "process", "outcome")
LEVELS = ["easy"] * 60 + ["hard"] * 50 + ["medium"] * 6 + [None] * 4
CONFIG = {
    "model": {"name": "/home/someone/models/Qwen2.5-0.5B", "lora": {"rank": 16}},
    "warm_start": {"steps": 200},
    "train": {"prompts_per_step": 8, "num_generations": 4, "learning_rate": 1e-6, "trl": {"beta": 0.04}},
    "eval": {"temperature": 0.0, "samples": 1},
}
NUMERICS = {"hardware": "NVIDIA H100", "precision": "bf16", "versions": {"torch": "2.9.1", "trl": "1.2.0"}}


def evaluate(study, run, cell, metrics, columns=None, **summary):
    """Store a cell with these scores for each question, and with these columns in its traces."""
    folder = study.cell_folder(run, cell)
    ids = [f"q{index}" for index in range(len(metrics["em"]))]
    traces = [{"id": name, "sample": 0, "prompt": "", "turns": [], "metrics": {}} for name in ids]
    for trace, own in zip(traces, columns or [], strict=False):
        trace["columns"] = own
    folder.resume(1)
    folder.append([trace | {"components": {}, "ending": "finished"} for trace in traces])
    folder.close_traces(compress=False)
    means = {name: fmean(v for v in values if v is not None) for name, values in metrics.items()}
    folder.finish(
        CellSummary(n=len(ids), metrics=means, **summary), QuestionScores(ids=ids, metrics=metrics), {}
    )


def nine_arms(root, arms=ARMS):
    """Three seeds of each arm, with curves, logs and a chart. One run of the fourth arm has diverged."""
    build, chance = Builder(root), random.Random(0)
    hardness = [chance.random() * 0.8 + (0.2 if level == "hard" else 0) for level in LEVELS]
    for number, arm in enumerate(arms):
        gain = [0.3, 0.28, 0.55, -0.15, 0.2, 0.36, 0.42, 0.1, 0.31][number]
        for seed in (42, 43, 44):
            rising = [[0.3 + gain * s / 100 + chance.gauss(0, 0.05) for s in range(100)] for _ in range(7)]
            logged = {f"rewards__{name}__mean": own for name, own in zip(COMPONENTS, rising, strict=False)}
            tokens = [(step + 1) * (4000 + 500 * number) for step in range(100)]
            training = log(rising[5], entropy=rising[6], num_tokens=tokens, step_time=[18.0] * 100, **logged)
            state = "diverged" if (number, seed) == (3, 44) else "done"
            steps = dict.fromkeys((25, 50, 75, 100))
            run = build.run(arm, seed, steps, start=0.3, state=state, training=training, config=CONFIG)
            build.study.run_folder(run).write_spent([Spent(gpus=2, seconds=3600)])
            build.study.run_folder(run).add_provenance(numerics=NUMERICS)
            for cell in run.start_cells + run.cells[: 2 if state == "diverged" else None]:
                skill = 0.35 + gain * (cell.step / 100) ** 0.5
                noise = random.Random(cell.id)
                metrics = {
                    "em": [float(h + noise.gauss(0, 0.1) < skill) for h in hardness],
                    "turns": [float(noise.randint(1, 3)) for _ in hardness],
                    "tool_calls": [float(noise.randint(0, 2)) for _ in hardness],
                    "completion_tokens": [noise.gauss(60 + number * cell.step / 15, 20) for _ in hardness],
                }
                points = [(k, min(1.0, skill + 0.04 * k)) for k in range(1, 6)]
                chart = Chart(title="Accuracy by budget", x="calls", y="accuracy", points=points)
                columns = [{"difficulty": level, "answer": index} for index, level in enumerate(LEVELS)]
                evaluate(build.study, run, cell, metrics, columns, charts={"budget": chart})
    return build.study


def typeset(folder, body, options="twocolumn", preamble=r"\usepackage{booktabs,graphicx}"):
    """Run pdflatex on `body`, and return the lines of its log that say that something does not fit."""
    head = rf"\documentclass[{options}]{{article}}{preamble}"
    (folder / "paper.tex").write_text(rf"{head}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout[-2000:]
    return re.findall(r"^.*(?:Overfull|Float too large).*$", done.stdout, re.MULTILINE)
