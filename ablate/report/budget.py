"""What a run has spent up to a step: tokens, time, and rollouts, of which `train.refill_groups` adds some."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

import numpy as np

from ablate.report.results import RunResults, series
from ablate.report.table import Row, Table
from ablate.report.units import listed
from ablate.spec.errors import UserError

PLAYED = "refill/rollouts"  # in the log of a step

Unit = Literal["steps", "tokens", "gpu_hours", "hours"]


def spent_at(results: RunResults, steps: Sequence[int], unit: Unit) -> list[float]:
    """Return what a run had spent at each of these steps. Between two logged steps, it grows evenly."""
    if unit == "steps":
        return list(steps)
    label, is_time = results.run.label, unit != "tokens"
    logged = seconds_by_step(results) if is_time else dict(series(results.training, "num_tokens"))
    if max(steps) > max(logged, default=0):
        key = "step_time" if is_time else "num_tokens"
        raise UserError(f"--x {unit}: the log of {label} has no {key} at step {max(steps)}; use --x steps")
    factor = 1 / 3600 if is_time else 1.0
    if unit == "gpu_hours":
        attempts = results.folder.spent()
        if not attempts:
            raise UserError(f"--x gpu_hours: no GPU is recorded for {label}; use --x hours")
        factor *= attempts[-1].gpus
    known, amounts = zip(*sorted(({0: 0.0} | logged).items()), strict=True)
    return [factor * float(amount) for amount in np.interp(steps, known, amounts)]


def seconds_by_step(results: RunResults) -> dict[int, float]:
    """Return the time of all steps up to each logged one. A log that skips steps holds their mean time."""
    seconds, total, before = {}, 0.0, 0
    for step, time in sorted(dict(series(results.training, "step_time")).items()):
        total += time * (step - before)
        seconds[step], before = total, step
    return seconds


def rollouts_by_arm(table: Table) -> dict[str, float]:
    """Return each arm's mean rollouts up to its compared checkpoints, or nothing if no arm refills."""
    if not any(map(refills, table.rows)):
        return {}
    return {
        row.name: fmean(_played(table, r, c.step) for r, c in row.counted.items())
        for row in table.rows
        if row.n and row.setups
    }


def budget_findings(table: Table) -> Iterator[str]:
    played = table.rollouts
    usual = played.get(table.baseline.name)
    if not played:
        return
    counts = [
        f"{name} {count:,.0f}" + (f" ({count / usual:.2f}×)" if usual and count != usual else "")
        for name, count in played.items()
    ]
    unequal = ", so equal steps are not equal budgets" if len(set(played.values())) > 1 else ""
    yield (
        f"Rollouts for each run, including those that refilling dropped: {listed(counts, most=12)}{unequal}."
    )


def refills(row: Row) -> bool:
    return any(setup.config.get("train", {}).get("refill_groups") for setup in row.setups)


def _played(table: Table, results: RunResults, last: int) -> float:
    """Return a run's rollouts up to a step. Those before a fork had its parent's sizes."""
    fork, parent = results.run.fork, table.parent_of(results)
    first = min(fork.step, last) if fork and parent else 0
    setups = next(row.setups for row in table.rows if results in row.runs)
    train = (results.run.setup or setups[0]).config["train"]
    logged, updates = dict(series(results.training, PLAYED)), train["trl"].get("num_iterations", 1)
    batches = (step for step in range(first + 1, last + 1) if (step - 1) % updates == 0)
    own = sum(logged.get(step, train["prompts_per_step"] * train["num_generations"]) for step in batches)
    return own + (_played(table, parent, first) if parent else 0)
