"""The wall time, CPU time and peak memory of a command and of all that it starts. Linux only."""

import ctypes
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ablate.launch.environment import SETTINGS

CHECKOUT = Path(__file__).resolve().parents[2]
_PR_SET_CHILD_SUBREAPER = 36


class CommandFailed(SystemExit):
    """A side could not do its trial. Unless it is caught, the benchmark ends with this message."""


def measure(command: list[str], folder: Path) -> dict[str, float]:
    """`peak_mb` is that of the largest single process, which is one run."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become ours, and so are counted
    environment = os.environ | SETTINGS | {"PYTHONPATH": str(CHECKOUT)}
    log, load, began = folder / "output.log", os.getloadavg()[0], time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    _, status, usage = os.wait4(process.pid, 0)
    wall, usages, process.returncode = time.perf_counter() - began, [usage], status
    with suppress(ChildProcessError):
        while True:
            usages.append(os.wait4(-1, 0)[2])
    if status:
        raise CommandFailed(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return {
        "wall_s": wall,
        "cpu_s": sum(usage.ru_utime + usage.ru_stime for usage in usages),
        "peak_mb": max(usage.ru_maxrss for usage in usages) / 1024,
        "load_before": load,
    }


def learning(steps: Sequence[dict[str, Any]], reward: str) -> dict[str, float]:
    """Return the means over logged steps that show whether both sides have met the same work."""
    keys = {"flat_groups": "frac_reward_zero_std", "mean_length": "completions/mean_length", "reward": reward}
    return {name: fmean(step[key] for step in steps) for name, key in keys.items()}


def summary(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the median and range of each figure, and the trials themselves."""
    figures = {name: [trial[name] for trial in trials] for name in trials[0] if name != "scores"}
    spread = {name: {"median": median(v), "min": min(v), "max": max(v)} for name, v in figures.items()}
    return spread | {"trials": trials}
