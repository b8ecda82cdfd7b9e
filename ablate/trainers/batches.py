"""How a step's completions are split over processes and forward passes, also after running out of memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Stage
from ablate.store.files import try_json
from ablate.store.jobs import JobRecord
from ablate.trainers import recomputation
from ablate.trainers.base import trainer_for

DEFAULT_MICRO_BATCH = 8
DEFAULT_TOKENS_PER_PASS = 16384  # enough to keep a GPU busy; about 16 GB of activations in a model of 9B
DEFAULT_ROLLOUT_ROWS = 64  # generating keeps no activations, so it fits more rows than a backward pass
KEPT_OPTIMIZERS = 2  # of a run that trains all of a pretrained model
# A run whose numerics name no rollout batch generated this many times the rows of its micro-batch.
ROLLOUT_ROWS_PER_MICRO_BATCH = 8


@dataclass(frozen=True)
class Sizes:
    """How much a process holds at once. Rounding depends on these, so they are among a run's numerics."""

    micro_batch: int
    micro_batch_tokens: int | None
    rollout_rows: int


def rows_per_process(config: Config) -> int:
    """Return how many of a step's completions each process trains on."""
    return config.train.completions_per_step // config.launcher.world_size


def largest_divisor(total: int, at_most: int) -> int:
    return next(size for size in range(min(total, at_most), 0, -1) if total % size == 0)


def default_micro_batch(config: Config, rows: int) -> int:
    """Return how many of `rows` go into one forward pass, if the config does not say."""
    return rows if config.model.scratch else largest_divisor(rows, DEFAULT_MICRO_BATCH)


def planned_micro_batch(config: Config) -> int:
    """Return the micro-batch that a run begins with. Running out of memory may lower it later."""
    return config.train.micro_batch or default_micro_batch(config, rows_per_process(config))


def tokens_per_pass(config: Config, router_loss: bool = False) -> int | None:
    """Return the most padded tokens in a forward pass of the loss, or None if only the micro-batch bounds it.

    A pass holds at least one row, however long. `router_loss` is the model's `has_router_loss`.
    """
    if not trainer_for(config).can.use_rollouts or split_dependence(config, router_loss):
        return None
    return config.train.micro_batch_tokens or (None if config.model.scratch else DEFAULT_TOKENS_PER_PASS)


def rollout_rows(config: Config) -> int:
    """Return how many episodes a process generates at once without vLLM, unless it runs out of memory."""
    rows = rows_per_process(config)
    return rows if config.model.scratch else min(rows, DEFAULT_ROLLOUT_ROWS)


def has_router_loss(model_folder: Path) -> bool:
    """Return whether the model is a mixture of experts whose own config asks for a balancing loss."""
    settings = try_json(model_folder / "config.json") or {}
    return bool((settings.get("text_config") or settings).get("router_aux_loss_coef"))


def split_dependence(config: Config, router_loss: bool = False) -> str | None:
    """Return the setting under which the objective depends on how a step is split, if there is one.

    TRL takes these means and quantiles within a micro-batch. Its other losses add up to the same gradient
    for any split. `router_loss` is the model's `has_router_loss`.
    """
    trl = config.train.trl
    if not trainer_for(config).can.use_rollouts:
        return None
    if trl.get("loss_type") == "bnpo":
        return "train.trl.loss_type=bnpo"
    if trl.get("top_entropy_quantile", 1) not in (1, None):
        return "train.trl.top_entropy_quantile"
    for name in ("entropy_coef", "use_adaptive_entropy", "router_aux_loss_coef"):
        if trl.get(name):
            return f"train.trl.{name}"
    if router_loss and trl.get("router_aux_loss_coef") is None:
        return "the model's router_aux_loss_coef"
    if trl.get("optim") in ("lomo", "adalomo"):  # they update in every backward pass
        return f"train.trl.optim={trl['optim']}"
    return None


def split_identity(config: Config, router_loss: bool) -> dict[str, int]:
    """Return what the split adds to a run's id: nothing, unless it matters and is not the default one."""
    if not split_dependence(config, router_loss):
        return {}
    parts = {}
    if planned_micro_batch(config) != default_micro_batch(config, config.train.completions_per_step):
        parts["micro_batch"] = planned_micro_batch(config)
    if config.launcher.world_size > 1:
        parts["processes"] = config.launcher.world_size
    return parts


def sizes_of_attempt(config: Config, router_loss: bool, job: JobRecord, began: Mapping[str, Any]) -> Sizes:
    """Return the sizes that running out of memory has forced, else the config's, else those it began with.

    `began` are the numerics of a run that is resumed, and empty for a new one.
    """
    require_token_limit_to_count(config, router_loss)
    train, rows = config.train, rows_per_process(config)
    at_once = job.rollout_rows or began.get("rollout_rows") or rollout_rows(config)
    if "micro_batch" in began and "rollout_rows" not in began:
        at_once = job.rollout_rows or ROLLOUT_ROWS_PER_MICRO_BATCH * began["micro_batch"]
    if split_dependence(config, router_loss):  # the id names the planned size
        return Sizes(planned_micro_batch(config), None, at_once)
    sizes = (job.micro_batch, train.micro_batch, began.get("micro_batch"))
    micro_batch = next((n for n in sizes if n and rows % n == 0), default_micro_batch(config, rows))
    tokens = began.get("micro_batch_tokens") if began else tokens_per_pass(config)
    return Sizes(micro_batch, job.micro_batch_tokens or train.micro_batch_tokens or tokens, at_once)


def smaller_sizes(
    config: Config, stage: Stage, job: JobRecord, used: Mapping[str, Any], dependence: str | None
) -> dict[str, Any]:
    """Return the changes to the record of a job that ran out of memory, or none if nothing can shrink.

    `used` are the run's numerics, and `dependence` its `split_dependence`. No change alters the objective.
    """
    if stage == "evaluate":
        return _retry("micro_batch", (job.micro_batch or config.eval.batch_size) // 2)
    if job.failed_in_rollouts:
        return _retry("rollout_rows", min(used["rollout_rows"], _rows_of(config, used)) // 2)
    if stage == "train" and used.get(recomputation.KEY) is False and recomputation.asked_for(config) is None:
        error = "out of memory; checkpointing the activations"
        return {"state": "pending", "error": error, "activation_checkpointing": True}
    if stage == "train" and dependence:
        return {"state": "failed", "error": out_of_memory_advice(config, dependence)}
    rows = _rows_of(config, used) if stage == "train" else config.warm_start.batch_size
    current = job.micro_batch or used.get("micro_batch") or default_micro_batch(config, rows)
    changes = _retry("micro_batch", current // 2 and largest_divisor(rows, current // 2))
    if changes and used.get("micro_batch_tokens"):
        # Whichever of the two has bounded a pass, the next ones are half as large.
        changes["micro_batch_tokens"] = math.ceil(used["micro_batch_tokens"] / 2)
        changes["error"] += f", in passes of {changes['micro_batch_tokens']} tokens"
    return changes


def _rows_of(config: Config, used: Mapping[str, Any]) -> int:
    processes: int = used.get("processes", config.launcher.world_size)
    return config.train.completions_per_step // processes


def _retry(field: str, rows: int) -> dict[str, Any]:
    doing = "generating" if field == "rollout_rows" else "trying"
    error = f"out of memory; {doing} {rows} rows at a time"
    return {"state": "pending", "error": error, field: rows} if rows else {}


def out_of_memory_advice(config: Config, dependence: str) -> str:
    """Return the error of a run that may not be retried with a smaller micro-batch."""
    size = planned_micro_batch(config)
    if size == 1:
        return "out of memory at train.micro_batch=1; use model.lora, a smaller model or shorter completions"
    smaller = largest_divisor(rows_per_process(config), size // 2)
    return (
        f"out of memory at train.micro_batch={size}. Under {dependence} a smaller micro-batch changes the "
        f"objective, so it is not tried; set train.micro_batch={smaller} for all arms"
    )


def require_token_limit_to_count(config: Config, router_loss: bool = False) -> None:
    """Raise `UserError` if `train.micro_batch_tokens` is set where it would bound nothing."""
    if not config.train.micro_batch_tokens or tokens_per_pass(config, router_loss):
        return
    dependence = split_dependence(config, router_loss)
    if dependence:
        raise UserError(
            f"train.micro_batch_tokens is refused: under {dependence} a micro-batch takes one pass; "
            "leave it out, and set train.micro_batch for all arms"
        )
    raise UserError("train.micro_batch_tokens is refused: train.command makes its own passes; leave it out")


def require_even_split(config: Config) -> None:
    """Raise `UserError` unless each process gets whole groups, and whole micro-batches."""
    train, processes = config.train, config.launcher.world_size
    if train.prompts_per_step % processes:
        raise UserError(
            f"train.prompts_per_step={train.prompts_per_step} cannot be split over {processes} processes; "
            f"make it a multiple of {processes}"
        )
    rows = rows_per_process(config)
    if train.micro_batch and rows % train.micro_batch:
        raise UserError(
            f"train.micro_batch={train.micro_batch} does not divide the {rows} completions of a process "
            f"in a step; try {largest_divisor(rows, train.micro_batch)}"
        )
