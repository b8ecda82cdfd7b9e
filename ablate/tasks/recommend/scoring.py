"""MiniOneRec's rewards, the metrics of a ranking, and tables of the SID level at which it goes wrong."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import Any

from ablate.tasks.recommend.catalogue import levels

CUTOFFS = (1, 3, 5, 10, 20, 50)

Rows = list[dict[str, Any]]
Ranks = dict[int, list[float]]  # by level and user, the rank of the first beam that is right there


def rewards(ranking: Sequence[str], place: int, target: str) -> dict[str, float]:
    """Return the rewards of the beam at `place`. If the group holds the target, higher misses cost more."""
    if ranking[place] == target:
        return {"rule": 1.0, "ndcg_rule": 0.0}
    share = _discount(place) / _total_discount(len(ranking))
    return {"rule": 0.0, "ndcg_rule": -share if target in ranking else 0.0}


def ranking_metrics(ranking: Sequence[str], target: str, cutoffs: Iterable[int]) -> dict[str, float]:
    """Return the hit rate and the NDCG of one ranking at each cutoff."""
    place = ranking.index(target) if target in ranking else None
    metrics: dict[str, float] = {}
    for k in cutoffs:
        gain = _discount(place) if place is not None and place < k else 0.0
        metrics |= {f"hr@{k}": float(gain > 0), f"ndcg@{k}": gain}
    return metrics


def level_tables(results: Iterable[tuple[Sequence[str], str]], cutoffs: Sequence[int]) -> dict[str, Rows]:
    """Return three tables of accuracy by the level of the SID, from each user's ranking and target."""
    alone: Ranks = defaultdict(list)
    with_prefix: Ranks = defaultdict(list)
    for ranking, target in results:
        beams, wanted = [levels(sid) for sid in ranking], levels(target)
        for end in range(1, len(wanted) + 1):
            for ranks, part in ((alone, slice(end - 1, end)), (with_prefix, slice(end))):
                right = (rank for rank, beam in enumerate(beams, 1) if beam[part] == wanted[part])
                ranks[end].append(next(right, math.inf))
    return {
        "Hit rate at each level": _rates(alone, cutoffs),
        "Cumulative accuracy": _rates(with_prefix, cutoffs),
        "Drop-off of the top beam": _drop_off([_within(1, ranks) for ranks in with_prefix.values()]),
    }


def _discount(place: int) -> float:
    return 1 / math.log2(place + 2)


@cache
def _total_discount(size: int) -> float:
    return sum(map(_discount, range(size)))


def _within(k: int, ranks: Sequence[float]) -> float:
    return fmean(rank <= k for rank in ranks)


def _rates(by_level: Ranks, cutoffs: Sequence[int]) -> Rows:
    return [
        {"level": level} | {f"@{k}": _within(k, ranks) for k in cutoffs} for level, ranks in by_level.items()
    ]


def _drop_off(cumulative: Sequence[float]) -> Rows:
    rows = []
    for level, (before, after) in enumerate(pairwise([None, *cumulative]), 1):
        kept = after / before if before and after is not None else None
        lost = None if kept is None else 1 - kept
        rows.append({"level": level, "cumulative": after, "retention": kept, "drop-off": lost})
    return rows
