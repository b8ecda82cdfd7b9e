"""The line that each step adds to `metrics.jsonl`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch

from ablate.rewards.weights import CAP, Scores, varies
from ablate.store.jobs import ProgressClock
from ablate.store.runs import Checkpoint, RunFolder
from ablate.trainers.base import Diverged

# TRL's figures about its reward columns and end tokens, which `batch_record` gives in the task's terms.
_REPLACED_LOGS = re.compile(r"reward|rewards/.*/(mean|std)|epoch|completions/.*_length")


class StepLog:
    """Records the steps of a TRL trainer: in `metrics.jsonl`, as the job's progress, and on stdout."""

    def __init__(self, trainer: Any, folder: RunFolder, resume: Checkpoint | None) -> None:
        self._trainer, self._folder = trainer, folder
        if trainer.accelerator.is_main_process:
            self._clock = ProgressClock(folder, resume.step if resume else 0, trainer.args.max_steps)

    def write(self, record: dict[str, Any]) -> None:
        """Record the step that has just ended, or raise `Diverged`. Every process calls this."""
        trainer, step = self._trainer, self._trainer.state.global_step
        trainer.state.log_history.clear()  # it would be written again into every checkpoint
        self._require_numbers(record, step)
        if trainer.accelerator.is_main_process:
            self._folder.append_metrics({"step": step, **record})
            self._clock.reach(step, record.get("reward_mean"))
            shown = (f"{n} {record[n]:.4f}" for n in ("loss", "reward_mean") if record.get(n) is not None)
            print(f"step {step}/{trainer.args.max_steps}", *shown, sep="  ", flush=True)

    def _require_numbers(self, record: dict[str, Any], step: int) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that update.
        names = ("loss",) if self._trainer.args.fp16 else ("loss", "grad_norm")
        broken = [name for name in names if not math.isfinite(record.get(name) or 0.0)]
        trained = (p for p in self._trainer.model.parameters() if p.requires_grad and p.numel())
        peaks = [p.detach().abs().max().float() for p in trained]
        if peaks and not torch.stack(peaks).isfinite().all():
            broken.append("weights")
        if broken:
            raise Diverged(f"non-finite {' and '.join(broken)} at step {step}")


@dataclass(frozen=True)
class Scored:
    """All that training needs of a scored episode. Any process may get it."""

    scores: Scores
    truncated: bool
    prompt_ids: list[int]
    completion_ids: list[int]
    model_mask: list[int]
    tokens: list[int]  # the model's own, without an end token
    logprobs: list[float] | None  # the sampler's, if that is vLLM
    trace: dict[str, Any] | None  # if trajectories are kept

    @property
    def length(self) -> int:
        return sum(self.model_mask)


def flat_share(rewards: Sequence[float | None], group_size: int) -> float:
    """Return the share of groups whose episodes all have the same reward."""
    return fmean(
        not varies(rewards[first : first + group_size]) for first in range(0, len(rewards), group_size)
    )


def batch_record(
    batch: Sequence[Scored], rewards: Sequence[float | None], weights: Mapping[str, float], group_size: int
) -> dict[str, float | None]:
    """Return the figures of a step's episodes: rewards, lengths, and each component's mean and weight."""
    known = _known(rewards)
    record = {
        "reward_mean": _mean(rewards),
        "reward_std": stdev(known) if len(known) > 1 else None,
        "frac_reward_zero_std": flat_share(rewards, group_size),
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


def with_trl_logs(record: dict[str, Any], logs: dict[str, Any]) -> dict[str, Any]:
    """Return a `batch_record`, followed by those of TRL's figures that it does not replace."""
    names = sorted(name for name in logs.keys() - record.keys() if not _REPLACED_LOGS.fullmatch(name))
    return record | {name: logs[name] for name in names}


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float | None]) -> float | None:
    known = _known(values)
    return fmean(known) if known else None
