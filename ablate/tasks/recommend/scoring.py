"""MiniOneRec's rewards, and the metrics of a ranking."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

CUTOFFS = (1, 3, 5, 10, 20, 50)


def rewards(ranking: Sequence[str], place: int, target: str) -> dict[str, float]:
    """Of the completion at `place` in its group. If that holds the target, higher misses cost more."""
    if ranking[place] == target:
        return {"rule": 1.0, "ndcg_rule": 0.0}
    share = _discount(place) / _total_discount(len(ranking))
    return {"rule": 0.0, "ndcg_rule": -share if target in ranking else 0.0}


def ranking_metrics(ranking: Sequence[str], target: str, cutoffs: Iterable[int]) -> dict[str, float]:
    place = ranking.index(target) if target in ranking else None
    metrics: dict[str, float] = {}
    for k in cutoffs:
        gain = _discount(place) if place is not None and place < k else 0.0
        metrics |= {f"hr@{k}": float(gain > 0), f"ndcg@{k}": gain}
    return metrics


def _discount(place: int) -> float:
    return 1 / math.log2(place + 2)


@cache
def _total_discount(size: int) -> float:
    return sum(map(_discount, range(size)))
