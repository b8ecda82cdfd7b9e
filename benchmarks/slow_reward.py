"""Times a study whose reward sleeps 200 ms for each completion, against the same study without the sleep.

    python -m benchmarks.slow_reward [KEY=VALUE ...]

It does so by default and with `train.fast=false`. SmolLM2-135M with LoRA takes 3 steps of 4 prompts with
4 completions each. Half of the prompts ask for a short answer, so that some rows end while others go on.
The reward is called for one completion at a time, since one that takes a whole batch has to wait for it.
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from benchmarks.sweep.sides import last_of_each
from tests.jobs import execute

SLEEP = 0.2
REWARD = """
import time

def judged(completions, **kwargs):
    time.sleep({sleep} * len(completions))
    return [len(set(completion[-1]["content"])) / 64 for completion in completions]
"""
COUNTRIES = ("France", "Japan", "Italy", "Egypt", "Canada", "Spain")
QUESTIONS = ("What is the capital of {}? Answer in one word.", "Describe a journey through {}.")
STUDY = [
    *("task=prompts", "task.chat=true", "task.data=train.jsonl", "task.eval_data=test.jsonl"),
    *("task.rewards=rewards.py", "task.max_completion_length=48", "model=smollm2_135m"),
    *("train.max_steps=3", "train.prompts_per_step=4", "train.num_generations=4"),
    "train.trl.shuffle_dataset=false",
    "task.components.judged.concurrency=1",
]


def step_seconds(sleep: float, overrides: Sequence[str]) -> list[float]:
    """Train once, and return the seconds of each step."""
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        (project / "rewards.py").write_text(REWARD.format(sleep=sleep))
        for split, countries in (("train", COUNTRIES), ("test", ["Peru"])):
            rows = ({"prompt": question.format(name)} for name in countries for question in QUESTIONS)
            (project / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = last_of_each([*STUDY, *overrides])
        with redirect_stdout(StringIO()):
            (run,) = execute(save(plan_study(Request(words, project=project))))
        return [step["step_time"] for step in run.read_metrics()]


def main(overrides: Sequence[str] = (), sleep: float = SLEEP) -> None:
    for label, switches in (("default", []), ("train.fast=false", ["train.fast=false"])):
        totals = []
        for pause in (0, sleep):
            steps = step_seconds(pause, [*overrides, *switches])
            totals.append(sum(steps))
            each = " + ".join(f"{seconds:.1f}" for seconds in steps)
            print(f"{label}, {pause * 1000:.0f} ms a completion: {each} = {sum(steps):.1f} s", flush=True)
        print(f"{label}: the sleep adds {totals[1] - totals[0]:.1f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
