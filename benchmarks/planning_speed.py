"""Times `--dry_run` of 1,000 and 10,000 runs against composing each with Hydra, then `status` and `--help`.

    python benchmarks/planning_speed.py

It also times a sweep over a task's setting on 200,000 rows, against one variant of it.
`status` looks at 1,000 finished runs, each with a real run's log of 100 steps.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from hydra import compose, initialize_config_dir

from ablate.store.study import Study

CONF = Path(__file__).resolve().parents[1] / "conf"


def timed(folder: str, *words: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ablate", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - began


def dry_run(folder: str, seeds: int, name: str) -> float:
    arms = ("reward=baseline,uniform", "reward.weights.tool=1,2,3,4,5")
    return timed(folder, "-m", *arms, f"seed=range(0,{seeds})", f"name={name}", "--dry_run")


def write_large_task(folder: str, rows: int) -> None:
    rng, words = random.Random(0), ["mill", "apples", "bought", "sold", "seven", "each", "day", "left"]
    for name, count in (("train", rows), ("test", 100)):
        lines = (
            json.dumps({"prompt": " ".join(rng.choices(words, k=40)), "answer": n}) for n in range(count)
        )
        Path(folder, f"{name}.jsonl").write_text("\n".join(lines))
    Path(folder, "rewards.py").write_text(
        "def size(completions, **_):\n    return list(map(len, completions))\n"
    )


def task_sweep(folder: str, variants: int, *more: str) -> float:
    """Time a dry run on the files of `write_large_task`, in a new root."""
    files = ("task.data=train.jsonl", "task.eval_data=test.jsonl", "task.rewards=rewards.py")
    lengths = f"task.max_completion_length=range(8,{8 + variants})"
    root = f"root={Path(tempfile.mkdtemp(dir=folder)).name}"
    return timed(folder, "-m", "task=prompts", "task.chat=true", *files, lengths, *more, root, "--dry_run")


def composing_each(seeds: int) -> float:
    began = time.perf_counter()
    with initialize_config_dir(str(CONF), version_base=None):
        for reward in ("baseline", "uniform"):
            for tool in range(1, 6):
                for seed in range(seeds):
                    compose("ablate", [f"reward={reward}", f"++reward.weights.tool={tool}", f"+seed={seed}"])
    return time.perf_counter() - began


def finish_like(real: Study, study: Study) -> None:
    """Give each of the study's runs a copy of a real one's log and scores."""
    model = real.plan.runs[0]
    for run in study.plan.runs:
        bulky = shutil.ignore_patterns("checkpoints", "*.safetensors", "tokenizer*", "traces.jsonl")
        shutil.copytree(
            real.run_folder(model).path, study.run_folder(run).path, ignore=bulky, dirs_exist_ok=True
        )
        scores = real.cell_folder(model, model.cells[0]).path
        shutil.copytree(scores, study.cell_folder(run, run.cells[0]).path, ignore=bulky, dirs_exist_ok=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"dry run of 1,000 in a new root, which checks the task: {dry_run(folder, 100, 'first'):.2f} s")
        small, large = (
            median(dry_run(folder, seeds, f"s{seeds}-{n}") for n in range(3)) for seeds in (100, 1000)
        )
        each = composing_each(100)
        print(
            f"dry run of 1,000: {small:.2f} s; composing each: {each:.1f} s, {each / small:.0f} times as long"
        )
        print(f"dry run of 10,000: {large:.2f} s, {large / small:.1f} times as long as 1,000")

        write_large_task(folder, 200_000)
        one, six = task_sweep(folder, 1), task_sweep(folder, 6)
        print(f"dry run on 200,000 rows: {one:.1f} s for one variant of the task, {six:.1f} s for six")

        timed(folder, "name=real", "seed=1000", "warm_start.steps=20")
        timed(folder, "-m", "seed=range(0,1000)", "warm_start.steps=20", "name=many", "--dry_run")
        finish_like(*(Study.open(Path(folder, "artifacts", name)) for name in ("real", "many")))
        for words in (["status", "many"], ["status", "many", "--json"], ["--help"]):
            print(f"ablate {' '.join(words)}: {median(timed(folder, *words) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
