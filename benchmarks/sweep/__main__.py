"""Times a whole sweep, from the command to the scores, against Hydra around stock TRL.

    python -m benchmarks.sweep [WORKLOAD ...] [--trials 3] [--peer [WORKLOAD=]PEER ...] [--ours KEY=VALUE ...]

Each trial is added to `artifacts/bench.json` as it ends. `--levers` times ablate once as it is, and once
with each fast path switched off.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ablate.spec.config import FastConfig
from ablate.spec.launcher import cpu_cores
from ablate.spec.version import library_versions
from ablate.store.files import try_json, write_json
from benchmarks.sweep.data import GSM8K, why_no_gsm8k
from benchmarks.sweep.measuring import CHECKOUT, CommandFailed, summary
from benchmarks.sweep.sides import PEERS, VLLM_PYTHON, Workload, workloads

RESULTS = CHECKOUT / "artifacts/bench.json"
ALL_ON = "launcher.worker=auto"
LEVERS = [ALL_ON, *(f"train.fast.{name}=false" for name in FastConfig.model_fields), "launcher.worker=fresh"]

Trial = dict[str, Any]


def told(label: str, trial: Trial) -> Trial:
    """Print a trial's line, and return the trial."""
    print(
        f"  {label:<36}{trial['wall_s']:7.1f} s{trial['cpu_s']:7.1f} s CPU{trial['peak_mb']:7.0f} MB"
        f"{trial['flat_groups']:6.0%} flat{trial['mean_length']:6.0f} tokens  reward {trial['reward']:.3f}",
        flush=True,
    )
    return trial


class Comparison:
    """The trials of one workload, in which the sides take turns. `save` gets all figures after each."""

    def __init__(self, workload: Workload, save: Callable[[dict[str, Any]], None]) -> None:
        self.workload, self._save = workload, save
        self.peer = ""
        self._tried: dict[str, Trial] = {}
        self._failed: dict[str, str] = {}
        self._trials: dict[str, list[Trial]] = {"peer": [], "ablate": []}

    def run(self, peers: Sequence[str], trials: int, ours: Sequence[str] = ()) -> None:
        """Try each of `peers` once. The fastest try is the peer's first trial."""
        for number in range(trials):
            seed = self.workload.seed_of(number)
            if number == 0:
                self._add("peer", self._fastest(peers, seed))
            else:
                self._add("peer", told(f"peer, {self.peer}", self.workload.peer(self.peer, *seed)))
            self._add("ablate", told("ablate", self.workload.ablate(*seed, *ours)))
        figures = self.figures()
        outside = figures["ablate"]["outside_jobs"]["median"]
        print(
            f"  {figures['speedup']:.2f} times as fast; {outside:.1%} of slot time outside jobs", flush=True
        )

    def figures(self) -> dict[str, Any]:
        found: dict[str, Any] = {side: summary(done) for side, done in self._trials.items() if done}
        if "ablate" in found:
            found["speedup"] = found["peer"]["wall_s"]["median"] / found["ablate"]["wall_s"]["median"]
        return found | {"chosen_peer": self.peer, "tried_peers": self._tried, "failed_peers": self._failed}

    def _fastest(self, peers: Sequence[str], seed: Sequence[str]) -> Trial:
        for peer in peers:
            try:
                self._tried[peer] = told(f"peer, {peer}", self.workload.peer(peer, *seed))
            except CommandFailed as failure:
                self._failed[peer] = str(failure)
                print(f"  peer, {peer} is left out: {failure}", flush=True)
            self._save(self.figures())
        if not self._tried:
            raise CommandFailed(f"no peer has finished {self.workload.name}")
        self.peer = min(self._tried, key=lambda peer: self._tried[peer]["wall_s"])
        return self._tried[self.peer]

    def _add(self, side: str, trial: Trial) -> None:
        self._trials[side].append(trial)
        self._save(self.figures())


def peers_to_try(workload: Workload, named: Sequence[str], results: dict[str, Any]) -> Sequence[str]:
    """Return the peer that `--peer` names, or else the one that a variant's main workload has, or all."""
    by_workload = {name: peer for name, _, peer in (word.rpartition("=") for word in named)}
    choices = [by_workload.get(name) for name in (workload.name, workload.config, "")]
    if workload.config != workload.name:
        choices.append(results.get(workload.config, {}).get("chosen_peer"))
    return [choice for choice in choices if choice][:1] or workload.candidates


def parse(words: Sequence[str] | None) -> tuple[argparse.Namespace, list[Workload]]:
    """Return the arguments, and the workloads that they choose."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(workloads(Path()))}; all by default")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--levers", action="store_true")
    parser.add_argument("--peer", nargs="+", default=[], help=f"try only this one of {', '.join(PEERS)}")
    parser.add_argument("--ours", nargs="*", default=[], help="overrides, such as launcher.runs_per_gpu=4")
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--vllm-python", type=Path, default=VLLM_PYTHON, help="a Python that has vLLM")
    arguments = parser.parse_args(words)
    known = workloads(RESULTS.with_suffix(""), arguments.gsm8k, arguments.vllm_python.absolute())
    named = [word.rpartition("=") for word in arguments.peer]
    for name in [*arguments.names, *(name for name, _, _ in named if name)]:
        if name not in known:
            parser.error(f"{name} is no workload; choose from {', '.join(known)}")
    for _, _, peer in named:
        if peer not in PEERS:
            parser.error(f"{peer} is no peer; choose from {', '.join(PEERS)}")
    if arguments.trials < 1:
        parser.error("--trials must be at least 1")
    chosen, missing = [known[name] for name in arguments.names or known], why_no_gsm8k(arguments.gsm8k)
    if missing and any(workload.config == "reasoning" for workload in chosen):
        if arguments.names:
            parser.error(missing)
        print(f"The reasoning workloads are left out: {missing}")
        chosen = [workload for workload in chosen if workload.config != "reasoning"]
    return arguments, chosen


def save(name: str, figures: dict[str, Any]) -> None:
    """Replace a workload's comparison or its levers in the results."""
    entries = saved()
    before = entries.get(name, {})
    kept = {key: value for key, value in before.items() if key == "levers" or "levers" in figures}
    entries[name] = kept | figures
    write_json(RESULTS, {"workloads": entries, "cores": cpu_cores(), "versions": library_versions()})


def saved() -> dict[str, Any]:
    return dict((try_json(RESULTS) or {}).get("workloads", {}))


def main(words: Sequence[str] | None = None) -> None:
    arguments, chosen = parse(words)
    prepared = set()
    for workload in chosen:
        print(workload.name, flush=True)
        if workload.folder not in prepared:  # variants share their start policy and data
            workload.prepare()
            prepared.add(workload.folder)
        if arguments.levers:
            levers = {}
            for off in LEVERS:
                levers[off] = told(off, workload.ablate(*arguments.ours, off))
                save(workload.name, {"levers": levers})
        else:
            peers = peers_to_try(workload, arguments.peer, saved())
            Comparison(workload, partial(save, workload.name)).run(peers, arguments.trials, arguments.ours)


if __name__ == "__main__":
    main()
