"""Measures what watching the user's code costs, and how long a finished study takes to run again.

    python benchmarks/watching.py

The README's study has no code of the user's, so nothing in it is watched. Here one of its runs gets a
component that reads a file and a variable. Two equal runs differ in time by far more than the watcher costs,
so the stack is sampled instead: a sample counts if the watcher is at work, or is the innermost frame.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import FrameType

SAMPLE_SECONDS = 0.002
VALUE = "len(open('words.txt').read()) * float(os.getenv('BONUS', 0))"
REWARDS = {
    "for each batch": f"return [{VALUE}] * len(completions)",
    "for each completion": f"return [{VALUE} for _ in completions]",
}
OWN = ("task.rewards=rewards.py", "reward.weights.listed=0.1")


def write_project(folder: Path, body: str) -> None:
    (folder / "rewards.py").write_text(f"import os\n\ndef listed(completions, **kwargs):\n    {body}\n")
    (folder / "words.txt").write_text("one two three\n")


def is_watching(frame: FrameType | None) -> bool:
    # Where a wrapper of `native` is innermost, the time is that of the compiled function that it calls.
    if frame and frame.f_code.co_filename.endswith("/dependencies/watcher.py"):
        return True
    while frame and frame.f_code.co_name != "quietly":
        frame = frame.f_back
    return frame is not None


class Sampler:
    """Adds up this process's CPU seconds, without its own."""

    def __init__(self) -> None:
        self.watching = self.total = 0.0
        signal.signal(signal.SIGPROF, self._sample)
        self._wait()

    def _wait(self) -> None:
        self._since = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, SAMPLE_SECONDS)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        seconds = time.process_time() - self._since
        self.total += seconds
        if is_watching(frame):
            self.watching += seconds
        self._wait()


def watchers_share(folder: Path, overrides: list[str]) -> float:
    """Train and evaluate one run, and return the share of that CPU time which the watcher takes."""
    from ablate.launch.execution import Execution
    from ablate.launch.session import begin
    from ablate.launch.worker import watch_job
    from ablate.planning.planner import plan_study, save
    from ablate.planning.sweep import Request
    from ablate.scheduling.graph import graph_of

    planned = plan_study(Request([*OWN, "train.threads=1", *overrides], project=folder, retrain=[]))
    launch = begin(save(planned), planned.launcher, None)
    watching = total = 0.0
    for job in (job for job in graph_of(launch.study).values() if not job.done()):
        job.folder.path.mkdir(parents=True, exist_ok=True)
        child = os.fork()
        if not child:
            os.chdir(folder)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sampler = Sampler()
            watch_job(launch, job)
            Execution(job, planned.launcher, launch).whole()
            (folder / "seconds").write_text(f"{sampler.watching} {sampler.total}")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, f"{job.label} failed"
        if job.stage != "warm_start":
            own, whole = map(float, (folder / "seconds").read_text().split())
            watching, total = watching + own, total + whole
    return watching / total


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
        for when, body in REWARDS.items():
            write_project(folder, body)
            shares = [f"{watchers_share(folder, []):.1%}" for _ in range(3)]
            print(f"a file and a variable {when}: {', '.join(shares)} of the CPU time", flush=True)

        study = ("-m", "reward=baseline,uniform,outcome_only", "seed=42,43,44", *OWN)
        command_seconds(folder, *study)
        print(f"the finished study again: {median(command_seconds(folder, *study) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
