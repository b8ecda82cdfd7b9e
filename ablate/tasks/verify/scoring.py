"""The scores of an episode, and those of the baselines that read the candidates without a model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.reader import Row
from ablate.tasks.verify.answers import normalized, same_answer
from ablate.tasks.verify.config import Weights
from ablate.tasks.verify.data import Cost
from ablate.tasks.verify.protocol import ENDINGS

FIRST, MAJORITY, ORACLE = NAMES = ("first candidate", "majority", "oracle")
_NO_COST = Cost().model_dump()


@dataclass(frozen=True)
class Attempt:
    revealed: Sequence[dict[str, Any]]
    answer: str | None  # None unless it was submitted
    ending: str


def score_attempt(attempt: Attempt, row: Row, right: bool, weights: Weights | None) -> Scores:
    """Return all scores. The price components are negative amounts, so that their weights are the prices."""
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


def own_cost(row: Row) -> dict[str, Any]:
    return row.get("cost") or _NO_COST


def prices(row: Row, weights: Weights) -> tuple[float, float]:
    """Return what the reward charges on this row for an explore, and for a dollar."""
    cost = own_cost(row)
    return (
        weights.per_explore + weights.row_per_explore * cost["per_explore"],
        weights.per_usd + weights.row_per_usd * cost["per_usd"],
    )


def winner(answers: Sequence[str]) -> str | None:
    """Return the commonest answer. A tie goes to the one seen first."""
    return next((answer for answer, _ in Counter(answers).most_common(1)), None)


def baselines(rows: Sequence[Row]) -> list[dict[str, float]]:
    """Return each baseline's accuracy, and the mean `explores`, on the first n candidates for n from 1."""
    table = []
    for n in range(1, max(len(row["candidates"]) for row in rows) + 1):
        results = [solved(row, n) for row in rows]
        explores = fmean(min(n, len(row["candidates"])) for row in rows)
        table.append({"explores": explores} | {name: fmean(r[name] for r in results) for name in NAMES})
    return table


def solved(row: Row, n: int) -> dict[str, bool]:
    """Return which baselines solve a row with `n` candidates. The vote is on raw answer strings.

    A candidate that timed out has no vote.
    """
    candidates = row["candidates"][:n]
    voters = [candidate for candidate in candidates if not candidate["timed_out"]]
    voted = winner([candidate["answer"] for candidate in voters])
    return {
        FIRST: is_right(candidates[0], row),
        MAJORITY: next((is_right(c, row) for c in voters if c["answer"] == voted), False),
        ORACLE: any(is_right(candidate, row) for candidate in candidates),
    }


def is_right(candidate: dict[str, Any], row: Row) -> bool:
    """Return whether a candidate is right, by the data's own grade where it has one."""
    if candidate["timed_out"]:
        return False
    graded = candidate["is_correct"]
    return same_answer(candidate["answer"], row["ground_truth"]) if graded is None else bool(graded)
