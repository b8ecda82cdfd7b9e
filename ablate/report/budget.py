"""What `train.refill_groups` has cost: the episodes that a run played, beyond those that it trained on."""

from collections.abc import Iterator
from statistics import fmean

from ablate.report.results import RunResults, series
from ablate.report.table import Row, Table
from ablate.report.units import listed

PLAYED = "refill/rollouts"  # in the log of a step


def rollouts_by_arm(table: Table) -> dict[str, float]:
    """Return each arm's mean rollouts up to its compared checkpoints, or nothing if no arm refills."""
    if not any(map(_refills, table.rows)):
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
    yield f"Rollouts for each run, with those that refilling dropped: {listed(counts, most=12)}{unequal}."


def _refills(row: Row) -> bool:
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
