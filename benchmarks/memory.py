"""Peak memory of one evaluation, and of the report on it, at 50,000 and 500,000 traces.

    python benchmarks/memory.py

A scripted backend stands in for the model, whose memory follows the batch. The reader, the tokenizer, the
episode loop, the scoring and the store are the real ones. The report compares two arms of that many traces
each, with `--rescore`, so that it reads them all. Each figure is the peak resident size of a new process.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ablate.cli import main as cli
from ablate.spec.plan import Arm, Block, Cell, Plan, Run, Setup, run_path
from ablate.store.files import share, write_text
from ablate.store.study import Study

SHAPES = [(5_000, 10), (5_000, 100), (50_000, 1), (500_000, 1)]  # questions, samples
REWARDS = """
def correct(completions, answer, **kwargs):
    return [float(text == str(truth)) for text, truth in zip(completions, answer)]
"""


class Guessing:
    def __init__(self, codec):
        self._turns = [codec.tokenizer.encode(digit, add_special_tokens=False) for digit in "012"]
        self._chance = random.Random(0)

    def generate(self, requests, end_ids, stop):
        return [[*self._chance.choice(self._turns), min(end_ids)] for _ in requests]


def evaluate(folder: Path, samples: int) -> None:
    from ablate.evaluate.cell import CellEvaluation, benchmark_rows
    from ablate.spec.config import Config, EvalConfig
    from ablate.tasks.episode import Episode
    from ablate.tasks.prompts import Prompts
    from ablate.tasks.scorer import Scorer
    from ablate.trainers.start_policy import build_codec

    config = Config(
        task={"_target_": "none"}, model={"scratch": {"vocabulary": 262}}, warm_start={"steps": 1}
    )
    codec = build_codec([Episode({}, "a")], config)
    task = Prompts(Prompts.Config(target="prompts", rewards=str(folder / "rewards.py")))
    study = Study.open(folder / "study")
    run = study.plan.runs[0]
    evaluation = CellEvaluation(
        study.cell_folder(run, run.cells[0]),
        benchmark_rows(task, str(folder / "questions.jsonl"), None, folder),
        Scorer(task),
        EvalConfig(samples=samples, temperature=1, batch_size=200),
    )
    evaluation.generate(Guessing(codec), codec, lambda _: None)
    evaluation.finish({}, {}, compress=False)


def prepare(folder: Path, questions: int) -> Study:
    (folder / "rewards.py").write_text(REWARDS)
    with (folder / "questions.jsonl").open("w") as lines:
        for number in range(questions):
            row = {"prompt": f"What is left when {number} is divided by three?", "answer": number % 3}
            lines.write(json.dumps(row) + "\n")
    setup = Setup(config={"reward": {"weights": {"correct": 1}}})
    cells = [Cell(id="cell", step=1, dataset="test")]
    block = Block(
        baseline="a",
        metric="correct",
        directions={"correct": "higher"},
        columns=["correct"],
        datasets=["test"],
    )
    plan = Plan(
        name="study",
        created="",
        seeds=[0],
        blocks=[block],
        arms=[Arm(name=arm, setup=setup) for arm in "ab"],
        runs=[Run(arm=arm, seed=0, id=arm, path=run_path("", arm, 0), steps=1, cells=cells) for arm in "ab"],
    )
    study = Study(folder / "study", plan)
    study.store.create()
    study.save()
    return study


def second_arm(study: Study) -> None:
    """The first arm's traces, with its scores in another order, so that the page looks for disagreements."""
    first, second = (study.cell_folder(run, run.cells[0]) for run in study.plan.runs)
    shutil.copytree(first.path, second.path, copy_function=share)
    scores = first.scores()
    scores.ids.reverse()
    write_text(second.scores_file, scores.model_dump_json())


def measured(*words: object) -> str:
    command = [sys.executable, __file__, *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]


def own_peak() -> str:
    """From Linux's own record, since `ru_maxrss` may be the parent's."""
    kibibytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return f"{kibibytes / 1024:.0f} MiB ({time.process_time():.0f} s of CPU)"


def peaks(questions: int, samples: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        study = prepare(Path(name), questions)
        evaluation = measured("evaluate", name, samples)
        second_arm(study)
        report = measured("report", study.path, "--rescore", "--no_plots")
        summary = json.loads((study.path / "ablation_summary.json").read_text())
    assert abs(summary["rescored"]["b"]["a"]["mean"] - 1 / 3) < 0.1
    return f"evaluation {evaluation}; report {report}"


def main() -> None:
    for questions, samples in SHAPES:
        print(f"{questions:>7,} questions x {samples:>3}: {peaks(questions, samples)}", flush=True)
    print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["evaluate", folder, samples]:
            evaluate(Path(folder), int(samples))
            print(own_peak())
        case ["report", *_]:
            assert cli.main() == 0
            print(own_peak())
        case _:
            main()
