"""At which level of the SID a ranking goes wrong."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from ablate.tasks.recommend.catalogue import levels

Rows = list[dict[str, Any]]
Ranks = list[list[float]]  # for each level that a target has, the rank of the first beam that is right there


def level_tables(results: Iterable[tuple[Sequence[str], str]], cutoffs: Sequence[int]) -> dict[str, Rows]:
    """From each user's ranking and target."""
    alone: Ranks = []
    with_prefix: Ranks = []
    for ranking, target in results:
        beams, wanted = [levels(sid) for sid in ranking], levels(target)
        for end in range(1, len(wanted) + 1):
            if end > len(alone):
                alone, with_prefix = [*alone, []], [*with_prefix, []]
            for ranks, part in ((alone, slice(end - 1, end)), (with_prefix, slice(end))):
                right = (rank for rank, beam in enumerate(beams, 1) if beam[part] == wanted[part])
                ranks[end - 1].append(next(right, math.inf))
    return {
        "Hit rate at each level": _rates(alone, cutoffs),
        "Cumulative accuracy": _rates(with_prefix, cutoffs),
        "Drop-off of the top beam": _drop_off([_within(1, ranks) for ranks in with_prefix]),
    }


def _within(k: int, ranks: Sequence[float]) -> float:
    return fmean(rank <= k for rank in ranks)


def _rates(by_level: Ranks, cutoffs: Sequence[int]) -> Rows:
    return [
        {"level": level} | {f"@{k}": _within(k, ranks) for k in cutoffs}
        for level, ranks in enumerate(by_level, 1)
    ]


def _drop_off(cumulative: Sequence[float]) -> Rows:
    rows = []
    for level, (before, after) in enumerate(pairwise([None, *cumulative]), 1):
        kept = after / before if before and after is not None else None
        lost = None if kept is None else 1 - kept
        rows.append({"level": level, "cumulative": after, "retention": kept, "drop-off": lost})
    return rows
