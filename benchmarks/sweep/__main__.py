"""Times a whole sweep, from the command to the scores, against Hydra around stock TRL.

    python -m benchmarks.sweep [tiny] [lora] [--trials 3] [--levers] [--ours KEY=VALUE ...]

It adds its figures to `artifacts/bench.json`. `--levers` times ablate once as it is, and once with each
fast path switched off.
"""

import argparse
from typing import Any

from ablate.spec.config import FastConfig
from ablate.spec.launcher import cpu_cores
from ablate.spec.version import library_versions
from ablate.store.files import try_json, write_json
from benchmarks.sweep.measuring import CHECKOUT, summary
from benchmarks.sweep.sides import Workload, workloads

RESULTS = CHECKOUT / "artifacts/bench.json"
LAUNCHERS = ("basic", "submitit_local")
ALL_ON = "launcher.worker=auto"
LEVERS = [ALL_ON, *(f"train.fast.{name}=false" for name in FastConfig.model_fields), "launcher.worker=fresh"]


def told(label: str, trial: dict[str, Any]) -> dict[str, Any]:
    print(
        f"  {label:<36}{trial['wall_s']:7.1f} s{trial['cpu_s']:7.1f} s CPU{trial['peak_mb']:7.0f} MB",
        flush=True,
    )
    return trial


def against_peer(workload: Workload, trials: int, overrides: list[str]) -> dict[str, Any]:
    """The sides take turns. The peer's first turn tries both launchers, and it keeps the faster."""
    tried = {launcher: told(f"peer, {launcher}", workload.peer(launcher)) for launcher in LAUNCHERS}
    launcher = min(tried, key=lambda name: tried[name]["wall_s"])
    theirs, ours = [tried[launcher]], [told("ablate", workload.ablate(*overrides))]
    while len(ours) < trials:
        theirs.append(told(f"peer, {launcher}", workload.peer(launcher)))
        ours.append(told("ablate", workload.ablate(*overrides)))
    peer, ablate = summary(theirs), summary(ours)
    speedup = peer["wall_s"]["median"] / ablate["wall_s"]["median"]
    print(f"  {speedup:.2f} times as fast; {ablate['outside_jobs']['median']:.1%} of slot time outside jobs")
    peer |= {"launcher": launcher, "first_trials": tried}
    return {"speedup": speedup, "ablate": ablate, "peer": peer}


def main() -> None:
    known = workloads(RESULTS.with_suffix(""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(known))
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--levers", action="store_true")
    parser.add_argument(
        "--ours", nargs="*", default=[], help="further overrides, such as launcher.runs_per_gpu=4"
    )
    arguments = parser.parse_args()
    results = (try_json(RESULTS) or {"workloads": {}}) | {
        "cores": cpu_cores(),
        "versions": library_versions(),
    }
    for name in arguments.names:
        print(name, flush=True)
        known[name].prepare()
        entry = results["workloads"].setdefault(name, {})
        if arguments.levers:
            entry["levers"] = {off: told(off, known[name].ablate(*arguments.ours, off)) for off in LEVERS}
        else:
            entry |= against_peer(known[name], arguments.trials, arguments.ours)
        write_json(RESULTS, results)


if __name__ == "__main__":
    main()
