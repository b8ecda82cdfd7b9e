"""A reference model that follows a LoRA policy, which TRL offers only for whole models."""

from typing import Any

import torch
from transformers import TrainerCallback
from trl.trainer.callbacks import SyncRefModelCallback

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
