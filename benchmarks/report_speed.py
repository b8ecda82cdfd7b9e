"""Times `ablate report --no_plots` on generated studies of 1,554 cells and of ten times as many.

    python benchmarks/report_speed.py

The shape is that of a published study: 9 runs of unequal length, 222 checkpoints, 7 benchmarks and
51,713 questions, with a training log for each run. The larger study has ten times the arms.
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Block, Cell, Plan, Run, Setup, run_path
from ablate.store.cells import CellSummary, QuestionScores
from ablate.store.files import write_json
from ablate.store.study import Study

LAST_STEPS = [(180, 230, 310), (180, 250, 310), (210, 240, 310)]  # for each arm, by seed
HORIZON = 180
QUESTIONS = [3610, 11313, 14267, 7405, 12576, 2417, 125]
SIZES = {f"benchmark{number}": size for number, size in enumerate(QUESTIONS)}
METRICS = ["em", "f1", "acc"]
REPEATS = 5


def generate(root: Path, arms: int) -> Study:
    runs = [
        planned_run(f"arm{arm}", seed, last)
        for arm in range(arms)
        for seed, last in enumerate(LAST_STEPS[arm % 3], 42)
    ]
    directions = dict.fromkeys(METRICS, "higher")
    block = Block(baseline="arm0", metric="avg_em", directions=directions, columns=METRICS, datasets=[*SIZES])
    rewards = ({"weights": {"em": 1, "format": arm / 10}} for arm in range(arms))
    setups = (Setup(config={"reward": reward, "warm_start": {"steps": 0}}) for reward in rewards)
    names = [Arm(name=f"arm{arm}", setup=setup) for arm, setup in enumerate(setups)]
    plan = Plan(name="speed", created="", seeds=[42, 43, 44], blocks=[block], arms=names, runs=runs)
    study = Study(root / f"arms{arms}", plan)
    study.save()
    for run in runs:
        write_results(study, run)
    return study


def planned_run(arm: str, seed: int, last: int) -> Run:
    steps = range(10, last + 1, 10)
    cells = [Cell(id=digest([arm, seed, s, name]), step=s, dataset=name) for s in steps for name in SIZES]
    return Run(arm=arm, seed=seed, id=digest([arm, seed]), path=run_path("", arm, seed), cells=cells)


def write_results(study: Study, run: Run) -> None:
    chance = random.Random(run.id)
    keys = ["reward_mean", "reward_std", "grad_norm", "kl", "completions/mean_length"]
    steps = range(1, run.cells[-1].step + 1)
    study.run_folder(run).write_metrics([{"step": s} | {key: chance.random() for key in keys} for s in steps])
    for cell in run.cells:
        folder, size = study.cell_folder(run, cell), SIZES[cell.dataset]
        score = chance.uniform(0.25, 0.35)
        if cell.step == HORIZON:  # the report opens no other cell's per-question scores
            marks = [float(chance.random() < score) for _ in range(size)]
            scores = QuestionScores(ids=[f"q{i}" for i in range(size)], metrics=dict.fromkeys(METRICS, marks))
            write_json(folder.scores_file, scores.model_dump())
            score = fmean(marks)
        write_json(
            folder.summary_file, CellSummary(n=size, metrics=dict.fromkeys(METRICS, score)).model_dump()
        )


def timed(study: Study) -> tuple[float, float]:
    """Wall and CPU seconds for the whole command, writing into an empty folder so that nothing is reused."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "ablate", "report", str(study.path), "--no_plots", "--out", out]
        before, began = cpu_seconds(), time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        times = time.perf_counter() - began, cpu_seconds() - before
        assert done.returncode == 0, done.stderr
        summary = json.loads((Path(out) / "ablation_summary.json").read_text())
    assert summary["cells"]["scored"] == cell_count(study)
    assert summary["arms"][1]["vs_baseline"]["question_variance"] > 0
    return times


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cell_count(study: Study) -> int:
    return sum(len(run.cells) for run in study.plan.runs)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        studies = [generate(Path(root), arms) for arms in (3, 30)]
        rounds = [[timed(study) for study in studies] for _ in range(REPEATS)]
    medians = []
    for study, times in zip(studies, zip(*rounds, strict=True), strict=True):
        wall, cpu = zip(*times, strict=True)
        medians.append(median(wall))
        spread = f"{min(wall):.2f} to {max(wall):.2f}"
        print(f"{cell_count(study):>6,} cells: {median(wall):.2f} s ({spread}), {median(cpu):.2f} s of CPU")
    print(f"ratio {medians[1] / medians[0]:.1f}; load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
