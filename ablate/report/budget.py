"""What `train.refill_groups` has cost: the episodes that a run played, beyond those that it trained on."""

from collections.abc import Iterator
from statistics import fmean

from ablate.report.results import series
from ablate.report.table import Row, Table
from ablate.report.units import listed

PLAYED = "refill/rollouts"  # in the log of a step


def rollouts_by_arm(table: Table) -> dict[str, float]:
    """Return each arm's mean rollouts up to its compared checkpoints, or nothing if no arm refills."""
    if not any(map(_refills, table.rows)):
        return {}
    return {row.name: _rollouts(row) for row in table.rows if row.n and row.setups}


def budget_findings(table: Table) -> Iterator[str]:
    played = rollouts_by_arm(table)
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


def _rollouts(row: Row) -> float:
    counts = []
    for results, checkpoint in row.counted.items():
        train = (results.run.setup or row.setups[0]).config["train"]
        logged = dict(series(results.training, PLAYED))
        batches = range(1, checkpoint.step + 1, train["trl"].get("num_iterations", 1))
        usual = train["prompts_per_step"] * train["num_generations"]
        counts.append(sum(logged.get(step, usual) for step in batches))
    return fmean(counts)
