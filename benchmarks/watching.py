"""Times what watching the user's code costs, and how long a finished study takes to run again.

    python benchmarks/watching.py

The README's study has no code of the user's, so nothing in it is watched. Here it gets a component that asks
for a variable and reads a file for every completion. Its jobs run in turn, in one process that has the
libraries imported, with the watcher and without.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

REWARDS = """
import os

def listed(completions, **kwargs):
    return [len(open("words.txt").read()) * float(os.environ.get("BONUS", 0)) for _ in completions]
"""
OWN = ("task.rewards=rewards.py", "reward.weights.listed=0.1")


def write_project(folder: Path) -> None:
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "words.txt").write_text("one two three\n")


def job_seconds(folder: Path, watched: bool, overrides: list[str]) -> float:
    """Return the CPU seconds that one run and its evaluation take, in a child process."""
    from ablate.launch.execution import Execution
    from ablate.launch.session import begin
    from ablate.launch.worker import watch_job
    from ablate.planning.planner import plan_study, save
    from ablate.planning.sweep import Request
    from ablate.scheduling.graph import graph_of

    planned = plan_study(Request([*OWN, "train.threads=1", *overrides], project=folder, retrain=[]))
    launch = begin(save(planned), planned.launcher, None)
    seconds = 0.0
    for job in (job for job in graph_of(launch.study).values() if not job.done()):
        job.folder.path.mkdir(parents=True, exist_ok=True)
        child = os.fork()
        if not child:
            os.chdir(folder)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if watched:
                watch_job(launch, job)
            Execution(job, planned.launcher, launch).whole()
            os._exit(0)
        _, status, usage = os.wait4(child, 0)
        assert status == 0, f"{job.label} failed"
        seconds += 0 if job.stage == "warm_start" else usage.ru_utime + usage.ru_stime
    return seconds


def command_seconds(folder: Path, *words: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ablate", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - began


def main() -> None:
    from ablate.launch.environment import SETTINGS

    os.environ.update(SETTINGS)
    from ablate.launch.worker import import_libraries

    import_libraries()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder)
        pairs = [[job_seconds(folder, watched, []) for watched in (False, True)] for _ in range(7)]
        plain, watched = (median(times) for times in zip(*pairs, strict=True))
        extra = sorted(100 * (with_watcher / without - 1) for without, with_watcher in pairs)
        print(f"a run and its evaluations: {plain:.2f} s of CPU, and {watched:.2f} s when watched")
        print(f"extra in each pair: median {median(extra):+.1f}%, from {extra[0]:+.1f}% to {extra[-1]:+.1f}%")

        study = ("-m", "reward=baseline,uniform,outcome_only", "seed=42,43,44", *OWN)
        command_seconds(folder, *study)
        print(f"the finished study again: {median(command_seconds(folder, *study) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
