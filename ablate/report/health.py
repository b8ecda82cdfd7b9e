"""Run health: flags for a run that collapsed, blew up, or could not learn.

`ablate status` and the trainer call this, so it imports nothing heavy.
"""

import math
from bisect import insort
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import fmean, median
from typing import Any

from ablate.report.results import RunResults, collect_run, is_number, series
from ablate.scores.metrics import Metric, block_metrics, planned_metric
from ablate.spec.plan import Block, Run
from ablate.spec.version import __version__
from ablate.stats.significance import clearly_above, rate_error
from ablate.store.runs import RunFolder
from ablate.store.study import Study

LASTING = 5  # logged steps
SILENT_SHARE = 0.98
EMPTY_TOKENS = 4
KL_FLOOR, KL_FACTOR = 1.0, 10
GRADIENT_FLOOR, GRADIENT_FACTOR = 10.0, 20  # the floor lets a run find its signal after a silent start
LEAST_WEIGHT, WIDEST_GAP = 0.9, 0.1  # of vLLM's correction; rounding alone gives 1 and about 0.01
# They judge what a reward has taught, and a control is meant to teach nothing. Its collapse still shows,
# since any arm would beat it.
_OF_THE_REWARD = ("no_signal", "reward_hacking", "truncated")
SMALLEST_FALL = 0.05  # where the number of questions cannot say what noise is
# For readers of a paper, who do not know the codes.
IN_WORDS = {
    "collapse": "collapse",
    "no_signal": "no variance in the reward",
    "kl_blowup": "a blow-up of the KL",
    "gradient_blowup": "a blow-up of the gradient",
    "truncated": "mostly cut-off completions",
    "sampler_mismatch": "a mismatch between sampler and trainer",
    "reward_hacking": "a falling score with a rising reward",
    "numerics_changed": "a restart with other hardware or libraries",
}

Records = list[dict[str, Any]]
Series = list[tuple[int, float]]


@dataclass(frozen=True)
class Flag:
    code: str
    step: int  # where it began
    message: str  # a clause that follows the run's name


@dataclass(frozen=True)
class _Point:
    step: int
    score: float
    merit: float  # the score, turned so that higher is better
    questions: int  # 0 where it is not known


def run_entry(study: Study, run: Run) -> dict[str, Any]:
    """Read a run from the store, and return its entry in `status --json`."""
    results = collect_run(study, run)
    return entry_of(results, flags_of(results, _block_of(study, run)))


def flags_of(results: RunResults, block: Block) -> list[Flag]:
    """Return a run's flags, earliest first. They judge the study's own metric, whichever a report shows."""
    metric = planned_metric(block, block_metrics(block))
    flags = _log_flags(results) + _held_out_flags(results, metric)
    if results.learns_nothing:
        flags = [flag for flag in flags if flag.code not in _OF_THE_REWARD]
    for change in results.provenance.get("numerics_changed") or []:
        step, keys = change["step"], ", ".join(change["keys"])
        flags.append(Flag("numerics_changed", step, f"was resumed at step {step} with other {keys}"))
    return sorted(flags, key=lambda flag: flag.step)


def entry_of(results: RunResults, flags: list[Flag]) -> dict[str, Any]:
    run = results.run
    return {
        **({"block": run.block} if run.block else {}),
        "arm": run.arm,
        "seed": run.seed,
        "id": run.id,
        "state": results.state,
        "path": run.path,
        "flags": list(dict.fromkeys(flag.code for flag in flags)),
        "health": [asdict(flag) for flag in flags],
        "error": results.error,
    }


def keep_log_flags(folder: RunFolder) -> None:
    """Store the flags of a finished run's log, so that `status` need not read a thousand logs."""
    flags = [asdict(flag) for flag in training_flags(folder.read_metrics())]
    folder.add_provenance(log_flags={"of": _log_stamp(folder), "flags": flags})


def training_flags(records: Records) -> list[Flag]:
    """Return the flags that the lines of `metrics.jsonl` show. A symptom has to last; one step is noise."""
    flags = [
        _no_signal(records),
        _length_collapse(series(records, "completions/mean_length"))
        or _reward_collapse(_steady_rewards(records)),
        _blow_up(records, "kl", "kl_blowup", "KL", KL_FACTOR, KL_FLOOR),
        _blow_up(records, "grad_norm", "gradient_blowup", "gradient norm", GRADIENT_FACTOR, GRADIENT_FLOOR),
        _truncation(series(records, "completions/clipped_ratio")),
        _sampler_mismatch(records),
    ]
    return [flag for flag in flags if flag]


def reward_rose(spans: Iterable[tuple[RunResults, int, int]]) -> bool:
    """Return whether the training reward clearly rose in these runs together, each between its two steps."""
    early: list[float] = []
    late: list[float] = []
    for results, first, last in spans:
        rewards = [value for step, value in _steady_rewards(results.training) if first <= step <= last]
        size = min(len(rewards) // 2, max(LASTING, len(rewards) // 4))
        early += rewards[:size]
        late += rewards[len(rewards) - size :]
    return clearly_above(late, early, errors=3)


def _log_flags(results: RunResults) -> list[Flag]:
    kept = results.provenance.get("log_flags")
    if kept and kept["of"] == _log_stamp(results.folder):
        return [Flag(**flag) for flag in kept["flags"]]
    return training_flags(results.training)


def _log_stamp(folder: RunFolder) -> list[Any]:
    """Return what stored flags depend on: the log, and the release, whose rules may differ."""
    return [__version__, folder.metrics.stat().st_size if folder.metrics.exists() else 0]


def _block_of(study: Study, run: Run) -> Block:
    return next(block for block in study.plan.blocks if block.label == run.block)


def _held_out_flags(results: RunResults, metric: Metric) -> list[Flag]:
    curve = metric.curve(results.history)
    ceiling = 1 if metric.sign < 0 and all(0 <= score <= 1 for score in curve.values()) else 0
    points = []
    for checkpoint in results.history:
        if checkpoint.step in curve:
            score = curve[checkpoint.step]
            questions = sum(e.summary.n or 0 for e in metric.evaluations(checkpoint))
            points.append(_Point(checkpoint.step, score, ceiling + metric.sign * score, questions))
    if len(points) < 2 or metric.direction is None:
        return []
    flags = [_collapse(points, metric.name), _reward_hacking(points, results, metric.name)]
    return [flag for flag in flags if flag]


def _fell(peak: _Point, later: _Point) -> bool:
    """Return whether `later` is worse by more than the choice of questions explains."""
    fall = peak.merit - later.merit
    if peak.questions and later.questions and 0 <= later.merit <= peak.merit <= 1:
        return fall > max(3 * rate_error((peak.merit, peak.questions), (later.merit, later.questions)), 0.01)
    return fall > max(SMALLEST_FALL, 0.1 * abs(peak.merit))


def _collapse(points: list[_Point], name: str) -> Flag | None:
    """Flag the loss of half of the best score so far, for two checkpoints in a row or at the end."""
    peak = points[0]
    for index, point in enumerate(points):
        peak = max(point, peak, key=lambda p: p.merit)
        pair = points[index : index + 2]
        if peak.merit > 0 and all(p.merit < peak.merit / 2 and _fell(peak, p) for p in pair):
            return Flag("collapse", point.step, _decline(peak, point, name))
    return None


def _reward_hacking(points: list[_Point], results: RunResults, name: str) -> Flag | None:
    peak, last = max(reversed(points), key=lambda p: p.merit), points[-1]
    if not (_fell(peak, last) and reward_rose([(results, peak.step, last.step)])):
        return None
    return Flag("reward_hacking", peak.step, f"{_decline(peak, last, name)} while its training reward rose")


def _decline(peak: _Point, low: _Point, name: str) -> str:
    verb = "fell" if low.score < peak.score else "rose"
    return f"{verb} from {name} {peak.score:.3f} at step {peak.step} to {low.score:.3f} at step {low.step}"


def _steady_rewards(records: Records) -> Series:
    """Return each step's reward under the last step's weights, so that a curriculum does not move it."""
    keys = [key for key in records[-1] if key.startswith("weights/")] if records else []
    if all(record.get(key) == records[-1][key] for record in records for key in keys):
        return series(records, "reward_mean")
    weights = {f"rewards/{key.removeprefix('weights/')}/mean": records[-1][key] for key in keys}
    return [
        (record["step"], sum(weight * record[key] for key, weight in weights.items() if weight))
        for record in records
        if all(is_number(record.get(key)) for key, weight in weights.items() if weight)
    ]


def _onset(symptoms: list[bool], length: int) -> int | None:
    """Return the first index with the symptom from which it holds in four fifths of `length` steps."""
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
    return Flag("collapse", step, f"fell from {first:.0f} tokens per completion to {low:.0f} at step {step}")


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
    return Flag(
        "truncated",
        step,
        f"had {share:.0%} of its completions cut off at the length limit, from step {step} on",
    )


def _sampler_mismatch(records: Records) -> Flag | None:
    """Flag rollouts by vLLM that the loss discounts, or whose chances are not the policy's."""
    weights = series(records, "sampling/importance_sampling_ratio/mean")
    gaps = series(records, "sampling/sampling_logp_difference/mean")
    clauses = {
        "had its rollouts weighted by {:.2f} on average": (weights, [w < LEAST_WEIGHT for _, w in weights]),
        "had log-probabilities {:.2f} away from vLLM's": (gaps, [gap > WIDEST_GAP for _, gap in gaps]),
    }
    for clause, (points, symptoms) in clauses.items():
        length = min(len(points), LASTING)
        index = _onset(symptoms, length) if points else None
        if index is not None:
            step, usual = points[index][0], median(value for _, value in points[index : index + length])
            return Flag("sampler_mismatch", step, f"{clause.format(usual)} from step {step}")
    return None
