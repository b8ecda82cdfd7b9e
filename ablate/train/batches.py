"""How a step's completions are split over processes and forward passes."""

from ablate.spec.config import Config
from ablate.spec.errors import UserError

DEFAULT_MICRO_BATCH = 8
KEPT_OPTIMIZERS = 2  # of a run that trains all of a pretrained model
# Generating keeps no activations, so it fits this many times more rows than a backward pass.
ROLLOUT_ROWS_PER_MICRO_BATCH = 8


def largest_divisor(total: int, at_most: int) -> int:
    return next(size for size in range(min(total, at_most), 0, -1) if total % size == 0)


def default_micro_batch(config: Config, rows: int) -> int:
    return rows if config.model.scratch else largest_divisor(rows, DEFAULT_MICRO_BATCH)


def require_even_split(config: Config) -> None:
    """Each process plays whole groups, so that a step holds the same prompts however many there are."""
    train, processes = config.train, config.launcher.world_size
    if train.prompts_per_step % processes:
        raise UserError(
            f"train.prompts_per_step={train.prompts_per_step} cannot be split over {processes} processes; "
            f"make it a multiple of {processes}"
        )
    rows = train.completions_per_step // processes
    if train.micro_batch and rows % train.micro_batch:
        raise UserError(
            f"train.micro_batch={train.micro_batch} does not divide the {rows} completions of a process "
            f"in a step; try {largest_divisor(rows, train.micro_batch)}"
        )
