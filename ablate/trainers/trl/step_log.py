"""What a batch of scored episodes adds to `metrics.jsonl`, and to the kept trajectories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from accelerate.utils import gather_object

from ablate.evaluate.traces import make_trace
from ablate.rewards.weights import CAP, Scores
from ablate.store.runs import Trajectories
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer

# Closer rewards differ by rounding alone.
_SAME_REWARD = 1e-9


@dataclass(frozen=True)
class Scored:
    scores: Scores
    reward: float | None
    truncated: bool
    length: int  # the model's own tokens
    tokens: list[int]  # the same, without an end token


def batch_record(
    batch: Sequence[Scored], weights: Mapping[str, float], group_size: int
) -> dict[str, float | None]:
    rewards = [item.reward for item in batch]
    groups = [_known(rewards[first : first + group_size]) for first in range(0, len(rewards), group_size)]
    record = {
        "reward_mean": _mean(rewards),
        "reward_std": stdev(known) if len(known := _known(rewards)) > 1 else None,
        "frac_reward_zero_std": fmean(
            not group or max(group) - min(group) < _SAME_REWARD for group in groups
        ),
        "completions/mean_length": fmean(item.length for item in batch),
        "completions/max_length": max(item.length for item in batch),
        "completions/clipped_ratio": fmean(item.truncated for item in batch),
    }
    for name in batch[0].scores:
        values = [item.scores.get(name) for item in batch]
        if name in weights:
            record[f"rewards/{name}/mean"] = _mean(values)
            record[f"rewards/{name}/not_applicable"] = values.count(None)
            record[f"weights/{name}"] = weights[name]
        elif name != CAP:
            record[f"metrics/{name}"] = _mean(values)
    return record


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float | None]) -> float | None:
    return fmean(known) if (known := _known(values)) else None


def keep_batch(
    trainer: Any,
    kept: Trajectories,
    scorer: Scorer,
    own: Sequence[Episode],
    batch: Sequence[Scored],
    advantages: Sequence[float],
) -> None:
    """Every process calls it with its `own` episodes. `batch` and `advantages` are those of all of them."""
    first, step = trainer.accelerator.process_index * len(own), trainer.state.global_step + 1
    traces = gather_object([make_trace(scorer, e, batch[first + n].scores) for n, e in enumerate(own)])
    if trainer.accelerator.is_main_process:
        records = (
            trace | {"step": step, "group": n // trainer.num_generations, "reward": s.reward, "advantage": a}
            for n, (trace, s, a) in enumerate(zip(traces, batch, advantages, strict=True))
        )
        kept.write(step, records)
