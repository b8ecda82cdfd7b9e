"""Times four curricula that part at 60% of training, with their beginning shared and without.

    python -m benchmarks.shared_beginning

Both sides are the same launch on one slot, from the same start policy, with all other fast paths on. For
the side that shares nothing, `Setup.beginning` is taken out of the plan. The cost is the time of the
training jobs, which is what a GPU would be held for. The whole launch adds imports, evaluations and the
report, which are the same on both sides.
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ablate import api
from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request

PARTING = 0.6
LATE_FACTORS = {"outcome": 4, "format": 4, "tool": 4, "process": 4}  # each arm raises one weight
WORDS = ("sweep=parting", "curriculum=none", "launcher.slots=1", "train.save_steps=25", "eval.limit=16")


@dataclass(frozen=True)
class Trial:
    training: float  # the seconds of the four training jobs
    whole: float
    weights: list[bytes]
    ids: list[str]


def write_sweep(project: Path, steps: int) -> None:
    points = {
        name: [{"step": round(PARTING * steps), "factors": {name: f}}] for name, f in LATE_FACTORS.items()
    }
    sweep = {"arms": {f"late_{name}": {"curriculum.points": own} for name, own in points.items()}}
    (project / "sweeps").mkdir()
    (project / "sweeps" / "parting.yaml").write_text(json.dumps(sweep))


def launch(project: Path, root: str, words: list[str], shares: bool) -> Trial:
    """Run the sweep in a root of its own, which gets the start policy if that has been made."""
    starts = project / "start" / ".store" / "starts"
    if starts.exists():
        shutil.copytree(starts, project / root / ".store" / "starts")
    planned = plan_study(Request([*WORDS, *words, f"root={root}"], project=project, multirun=True))
    study = planned.study
    for run in () if shares else study.plan.runs:
        study.plan.setup_of(run).beginning = None
    began = time.perf_counter()
    started = api.start(planned)
    assert started
    api.follow(started, lambda _: None)
    failures = api.finish(planned, started).failures
    whole = time.perf_counter() - began
    assert not failures, failures
    folders = [study.run_folder(run) for run in study.plan.runs]
    followers = sum(bool(folder.provenance().get("shared")) for folder in folders)
    assert followers == (len(folders) - 1 if shares else 0), f"{followers} runs took a beginning"
    weights = [(folder.final / "model.safetensors").read_bytes() for folder in folders]
    training = sum(folder.record().seconds for folder in folders)
    return Trial(training, whole, weights, [run.id for run in study.plan.runs])


def main(steps: int, trials: int, warm_start: int) -> None:
    found: dict[bool, list[Trial]] = {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        project, start = Path(folder).resolve(), f"warm_start.steps={warm_start}"
        write_sweep(project, steps)
        launch(project, "start", [start, "train.max_steps=1"], shares=False)
        for number in range(trials):
            for shares in (False, True) if number % 2 else (True, False):
                trial = launch(project, f"{shares}{number}", [start, f"train.max_steps={steps}"], shares)
                found[shares].append(trial)
                side = "shared" if shares else "separate"
                print(
                    f"{side}: training {trial.training:.1f} s, whole launch {trial.whole:.1f} s", flush=True
                )
    first, *others = (*found[True], *found[False])
    assert all((trial.ids, trial.weights) == (first.ids, first.weights) for trial in others), "weights differ"
    print(f"Both sides have the same ids and weights. {len(set(first.weights))} of the 4 arms differ.")
    for name in ("training", "whole"):
        shared, separate = ([getattr(trial, name) for trial in found[side]] for side in (True, False))
        ratios = [ours / theirs for ours, theirs in zip(shared, separate, strict=True)]
        print(
            f"{name}: {median(shared):.1f} s of {median(separate):.1f} s, "
            f"{median(shared) / median(separate):.1%} ({min(ratios):.1%} to {max(ratios):.1%})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--warm_start", type=int, default=200, metavar="STEPS")
    main(**vars(parser.parse_args()))
