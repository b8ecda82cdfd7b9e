"""What TRL lacks for a synced reference model: a place in checkpoints, and following a LoRA policy."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.callbacks import SyncRefModelCallback

FILE = "reference.pt"
REFERENCE = "ref"  # the adapter that TRL scores the KL with, and that checkpoints hold beside the policy


class SyncedAdapter(TrainerCallback):
    """Every `ref_model_sync_steps`, moves a frozen copy of the adapter towards the one that is trained."""

    def __init__(self, model: Any) -> None:
        fresh = REFERENCE not in model.peft_config
        if fresh:
            model.add_adapter(REFERENCE, model.peft_config["default"])
        self._model = model
        self._weights(REFERENCE).requires_grad_(False)
        if fresh:
            self._mix(1.0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self._mix(args.ref_model_mixup_alpha)

    def _mix(self, share: float) -> None:
        SyncRefModelCallback.sync_target_model(self._weights("default"), self._weights(REFERENCE), share)

    def _weights(self, adapter: str) -> Any:
        named = self._model.named_parameters()
        return torch.nn.ParameterList(weight for name, weight in named if adapter in name.split("."))


def save_reference(model: Any, checkpoint: Path, writes: bool) -> None:
    """Every process calls this, since each may hold a shard, and one of them `writes`."""
    weights: dict[str, Any] = {}
    for name, weight in model.named_parameters():
        with _whole(weight):
            weights |= {name: weight.detach().to("cpu", copy=True)} if writes else {}
    if writes:
        torch.save(weights, checkpoint / FILE)


def load_reference(model: Any, checkpoint: Path) -> None:
    """A fork that only now begins to sync has nothing to load."""
    if (checkpoint / FILE).exists():
        weights = torch.load(checkpoint / FILE, weights_only=True, mmap=True)
        for name, weight in model.named_parameters():
            with _whole(weight, modifier_rank=0):
                weight.data.copy_(weights[name])


def _whole(weight: Any, modifier_rank: int | None = None) -> AbstractContextManager[Any]:
    if not is_deepspeed_zero3_enabled():
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([weight], modifier_rank=modifier_rank)  # type: ignore[no-any-return]
