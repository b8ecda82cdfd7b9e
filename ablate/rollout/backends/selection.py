"""Which backend plays a task with a model that is loaded in this process."""

from collections.abc import Collection
from typing import Any

from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.backends.beam import BeamBackend
from ablate.rollout.backends.kv_decoder import sampling_backend
from ablate.rollout.codec import Codec
from ablate.tasks.base import Task


def local_backend(
    task: Task,
    split: str,
    model: Any,
    codec: Codec,
    sampling: dict[str, Any],
    batch_size: int,
    fast: Collection[str],
) -> Backend | Ranker:
    """`split` is `train` for groups as training plays them, and `test` for an evaluation."""
    if task.choices is None:
        return sampling_backend(model, codec, sampling, batch_size, fast)
    if split == "test":
        return BeamBackend(model, codec, task.choices, batch_size, width=task.choices.eval_beams)
    temperature = sampling["temperature"] or 1.0
    return BeamBackend(
        model, codec, task.choices, batch_size, sampled=task.choices.sampled, temperature=temperature
    )
