"""What an episode did, and what that scores."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.reader import Row
from ablate.tasks.verify.answers import normalized
from ablate.tasks.verify.config import Weights
from ablate.tasks.verify.protocol import ENDINGS
from ablate.tasks.verify.rows import Cost

_NO_COST = Cost().model_dump()


@dataclass(frozen=True)
class Attempt:
    revealed: Sequence[dict[str, Any]]
    answer: str | None  # None unless it was submitted
    ending: str


def own_cost(row: Row) -> dict[str, Any]:
    return row.get("cost") or _NO_COST


def prices(row: Row, weights: Weights) -> tuple[float, float]:
    """What the reward charges on this row for an explore, and for a dollar."""
    cost = own_cost(row)
    return (
        weights.per_explore + weights.row_per_explore * cost["per_explore"],
        weights.per_usd + weights.row_per_usd * cost["per_usd"],
    )


def winner(answers: Sequence[str]) -> str | None:
    """The commonest answer. A tie goes to the one seen first."""
    return next((answer for answer, _ in Counter(answers).most_common(1)), None)


def score_attempt(attempt: Attempt, row: Row, right: bool, weights: Weights | None) -> Scores:
    """The price components are negative amounts, so that their weights are the prices."""
    explores, usd = len(attempt.revealed), math.fsum(c["cost_usd"] for c in attempt.revealed)
    cost, charged = own_cost(row), weights and prices(row, weights)
    seen = [normalized(c["answer"]) for c in attempt.revealed if c["answer"] and not c["timed_out"]]
    chosen = normalized(attempt.answer) if seen and attempt.answer is not None else None
    return {
        "correct": float(right),
        "per_explore": 0.0 - explores,
        "per_usd": 0.0 - usd,
        "row_per_explore": 0.0 - cost["per_explore"] * explores,
        "row_per_usd": 0.0 - cost["per_usd"] * usd if cost["per_usd"] else None,
        "accuracy": float(right),
        "explores": explores,
        "cost": charged[0] * explores + charged[1] * usd if charged else None,
        "cost_usd": usd if any(c["cost_usd"] for c in row["candidates"]) else None,
        "accuracy_disagree": float(right) if len(set(seen)) > 1 else None,
        "follows_first": None if chosen is None else float(chosen == seen[0]),
        "follows_vote": None if chosen is None else float(chosen == winner(seen)),
        **{f"{ending}_rate": float(attempt.ending == ending) for ending in ENDINGS},
    }
