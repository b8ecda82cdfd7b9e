"""Times `ablate check` beside the sweep that it checks, and compares its estimate with what happens.

    python benchmarks/check_speed.py sweep=reward_weights

The start policy is made first, and counts on neither side. `--starts DIR` copies it from another root.
"""

import argparse
import ctypes
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def ablate(*words: str) -> tuple[str, float]:
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "ablate", *words]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    wall = time.perf_counter() - began
    with suppress(ChildProcessError):
        while os.wait():  # the slots
            pass
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    label = "check" if words[0] == "check" else "sweep"
    print(f"{label}: {wall:.1f} s, {cpu:.1f} s of CPU, load {os.getloadavg()[0]:.1f}")
    return output, wall


def stored_bytes(store: Path) -> int:
    files = (
        file.stat() for kind in ("runs", "evals") for file in (store / kind).rglob("*") if file.is_file()
    )
    return sum({stat.st_ino: stat.st_size for stat in files}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["sweep=reward_weights"])
    parser.add_argument("--starts", type=Path, metavar="DIR", help="a root that has the start policy")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy the root here afterwards")
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that orphans' CPU time counts
    with tempfile.TemporaryDirectory() as root:
        store, study = Path(root, ".store"), ["-m", *arguments.overrides, f"root={root}"]
        if arguments.starts:
            shutil.copytree(arguments.starts / ".store" / "starts", store / "starts")
        ablate("check", *study, "--groups", "8", "--no_estimate")
        shutil.rmtree(store / "checks")

        output, first = ablate("check", *study, "--json")
        _, cached = ablate("check", *study)
        _, sweep = ablate(*study)
        estimate, used = json.loads(output)["estimate"], stored_bytes(store)
        if arguments.keep:
            shutil.copytree(root, arguments.keep, symlinks=True)
    print(f"first check  {first:.1f} s, {first / sweep:.1%} of the sweep")
    print(f"cached check {cached:.1f} s, {cached / sweep:.1%}")
    seconds = estimate["seconds"]
    print(f"time: {seconds:.0f} s estimated, {sweep:.0f} s taken ({seconds / sweep:.2f})")
    print(f"disk: {estimate['bytes'] / 1e6:.0f} MB estimated, {used / 1e6:.0f} MB used")


if __name__ == "__main__":
    main()
