"""`train.keep_trajectories`: each training episode as a trace, with its reward and advantage."""

from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object

from ablate.evaluate.traces import make_trace
from ablate.store.trajectories import Trajectories
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer
from ablate.train.step_log import Scored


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
