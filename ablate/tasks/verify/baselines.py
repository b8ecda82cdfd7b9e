"""What reading the first n candidates earns without a model: the first, the majority, and the oracle."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ablate.spec.reader import Row
from ablate.tasks.verify.answers import same_answer
from ablate.tasks.verify.scoring import winner

FIRST, MAJORITY, ORACLE = NAMES = ("first candidate", "majority", "oracle")


def is_right(candidate: dict[str, Any], row: Row) -> bool:
    """By the data's own grade, where it has one."""
    if candidate["timed_out"]:
        return False
    graded = candidate["is_correct"]
    return same_answer(candidate["answer"], row["ground_truth"]) if graded is None else bool(graded)


def solved(row: Row, n: int) -> dict[str, bool]:
    """The vote is on raw answer strings, and a candidate that timed out has none."""
    candidates = row["candidates"][:n]
    voters = [candidate for candidate in candidates if not candidate["timed_out"]]
    voted = winner([candidate["answer"] for candidate in voters])
    return {
        FIRST: is_right(candidates[0], row),
        MAJORITY: next((is_right(c, row) for c in voters if c["answer"] == voted), False),
        ORACLE: any(is_right(candidate, row) for candidate in candidates),
    }


def baselines(rows: Sequence[Row]) -> list[dict[str, float]]:
    """For each n from 1, the accuracy of each baseline, and the mean `explores` that n candidates take."""
    table = []
    for n in range(1, max(len(row["candidates"]) for row in rows) + 1):
        results = [solved(row, n) for row in rows]
        explores = fmean(min(n, len(row["candidates"])) for row in rows)
        table.append({"explores": explores} | {name: fmean(r[name] for r in results) for name in NAMES})
    return table
