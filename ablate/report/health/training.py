"""What the training log alone shows. One odd step is noise, so a symptom has to last."""

import math
from bisect import insort
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Any

from ablate.report.results import is_number, series


@dataclass(frozen=True)
class Flag:
    code: str
    step: int  # where it began
    message: str  # a clause that follows the run's name


Records = list[dict[str, Any]]
Series = list[tuple[int, float]]

LASTING = 5  # logged steps
SILENT_SHARE = 0.98
EMPTY_TOKENS = 4
KL_FLOOR, KL_FACTOR = 1.0, 10
GRADIENT_FLOOR, GRADIENT_FACTOR = 10.0, 20  # the floor lets a run find its signal after a silent start


def training_flags(records: Records) -> list[Flag]:
    """The flags that `records`, the lines of `metrics.jsonl`, give rise to."""
    flags = [
        _no_signal(records),
        _length_collapse(series(records, "completions/mean_length"))
        or _reward_collapse(steady_rewards(records)),
        _blow_up(records, "kl", "kl_blowup", "KL", KL_FACTOR, KL_FLOOR),
        _blow_up(records, "grad_norm", "gradient_blowup", "gradient norm", GRADIENT_FACTOR, GRADIENT_FLOOR),
        _truncation(series(records, "completions/clipped_ratio")),
    ]
    return [flag for flag in flags if flag]


def steady_rewards(records: Records) -> Series:
    """Each step's reward under the last step's weights, so that a curriculum does not move it."""
    keys = [key for key in records[-1] if key.startswith("weights/")] if records else []
    if all(record.get(key) == records[-1][key] for record in records for key in keys):
        return series(records, "reward_mean")
    weights = {f"rewards/{key.removeprefix('weights/')}/mean": records[-1][key] for key in keys}
    return [
        (record["step"], sum(weight * record[key] for key, weight in weights.items() if weight))
        for record in records
        if all(is_number(record.get(key)) for key, weight in weights.items() if weight)
    ]


def clearly_above(high: list[float], low: list[float], errors: float) -> bool:
    """Whether the means of two stretches of steps lie more than so many standard errors apart."""
    if min(len(high), len(low)) < 3:
        return False
    error = math.sqrt(variance(high) / len(high) + variance(low) / len(low))
    return fmean(high) - fmean(low) > errors * error + 1e-9


def _onset(symptoms: list[bool], length: int) -> int | None:
    """The first index with the symptom from which it holds in four fifths of `length` steps."""
    for index in range(len(symptoms) - length + 1):
        if symptoms[index] and sum(symptoms[index : index + length]) >= 0.8 * length:
            return index
    return None


def _no_signal(records: Records) -> Flag | None:
    silent = series(records, "frac_reward_zero_std")
    silent = silent or [(step, float(sd == 0)) for step, sd in series(records, "reward_std")]
    if silent:
        shares = [share for _, share in silent]
        # A run that learned and then saturated is silent too, but not from its start.
        if min(fmean(shares), fmean(shares[: 2 * LASTING])) < SILENT_SHARE:
            return None
        groups = "any group" if min(shares) == 1 else f"{math.floor(100 * fmean(shares))}% of groups"
        return Flag("no_signal", silent[0][0], f"had no reward variance in {groups}, so it could not learn")
    rewards = series(records, "reward_mean")
    if len(rewards) > 1 and len({reward for _, reward in rewards}) == 1:
        step, reward = rewards[0]
        return Flag("no_signal", step, f"had a reward of {reward:g} at every step, so it could not learn")
    return None


def _length_collapse(lengths: Series) -> Flag | None:
    if len(lengths) <= LASTING:
        return None
    # Healthy runs shorten their answers tenfold, so only next to nothing counts.
    first = median(length for _, length in lengths[:LASTING])
    empty = max(first / 100, min(EMPTY_TOKENS, first / 4))
    index = _onset([length < empty for _, length in lengths], LASTING)
    if index is None:
        return None
    step, low = lengths[index][0], median(length for _, length in lengths[index : index + LASTING])
    return Flag("collapse", step, f"fell from {first:.0f} tokens a completion to {low:.0f} at step {step}")


def _reward_collapse(rewards: Series) -> Flag | None:
    values = [reward for _, reward in rewards]
    size = max(LASTING, len(values) // 10)
    if len(values) < 3 * size:
        return None
    peak = max(range(0, len(values) - 2 * size + 1, size), key=lambda i: fmean(values[i : i + size]))
    best, last = values[peak : peak + size], values[-size:]
    floor = fmean(best) / 4
    if floor <= 0 or fmean(last) >= floor or not clearly_above(best, last, errors=5):
        return None
    lows = (i for i in range(peak, len(values)) if values[i] < floor and fmean(values[i : i + size]) < floor)
    step = rewards[next(lows, len(values) - size)][0]
    fall = f"fell from a training reward of {fmean(best):.3g} to {fmean(last):.3g}"
    return Flag("collapse", step, f"{fall}, from step {step} on")


def _blow_up(records: Records, key: str, code: str, noun: str, factor: float, floor: float) -> Flag | None:
    for record in records:
        if isinstance(record.get(key), float) and not math.isfinite(record[key]):
            return Flag(code, record["step"], f"had a {noun} of {record[key]} at step {record['step']}")
    points = [(step, value) for step, value in series(records, key) if value > 0]  # silent steps log 0
    earlier: list[float] = []
    usual = []
    for _, value in points:
        usual.append(earlier[len(earlier) // 2] if len(earlier) >= LASTING else math.inf)
        insort(earlier, value)
    index = _onset([v > max(floor, factor * u) for (_, v), u in zip(points, usual, strict=True)], LASTING)
    if index is None:
        return None
    step, high = points[index][0], median(value for _, value in points[index : index + LASTING])
    return Flag(code, step, f"had its {noun} rise from {usual[index]:.2g} to {high:.3g} at step {step}")


def _truncation(ratios: Series) -> Flag | None:
    length = min(len(ratios), max(LASTING, len(ratios) // 10))
    index = _onset([ratio > 0.5 for _, ratio in ratios], length) if ratios else None
    if index is None:
        return None
    step, share = ratios[index][0], fmean(ratio for _, ratio in ratios[index : index + length])
    return Flag("truncated", step, f"had {share:.0%} of its completions cut off from step {step}")
