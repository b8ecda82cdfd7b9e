"""Runs a TRL trainer with ablate's checkpoints, for the warm start and for GRPO."""

import copy
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PrinterCallback, TrainerCallback

from ablate.report.health import training_flags
from ablate.rollout.adapters import add_tensors, load_adapter_whole
from ablate.rollout.runtime import Machine
from ablate.spec.errors import UserError, one_line
from ablate.store.files import remove, sync
from ablate.store.models import load_whole
from ablate.store.runs import Checkpoint, RunFolder
from ablate.trainers.base import Interrupted
from ablate.trainers.handover import Handover
from ablate.trainers.trl.compat import keep_generation_config, labelled_positions_only, redirect_checkpoints
from ablate.trainers.trl.reference import load_reference, save_reference

STEPS_TIMED, SLOWER = 20, 1.25  # the next step may take this much longer than the longest of the last ones


def trainer_arguments(folder: RunFolder, machine: Machine) -> dict[str, Any]:
    """Return the `TrainingArguments` that `Checkpointer` and `StepLog` rely on."""
    on_cpu = machine.device == "cpu"
    # `use_cpu` would switch DeepSpeed off without a word, and on a CPU it finds no backend by itself.
    deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    return {
        "output_dir": str(folder.path),
        "use_cpu": on_cpu and not deepspeed,
        "ddp_backend": "gloo" if on_cpu and deepspeed else None,
        "bf16": machine.precision == "bf16",
        "fp16": machine.precision == "fp16",
        "save_strategy": "no",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }


@dataclass(eq=False)
class Checkpointer(TrainerCallback):
    """Decides when `trainer` saves and stops, and seals each checkpoint once it is complete."""

    trainer: Any
    folder: RunFolder
    resume: Checkpoint | None
    save_at: Callable[[int], bool]  # besides the last step, and a step at which a stop is asked for
    keep_optimizer: int | None  # for this many of the latest checkpoints; None keeps it for all
    resumable_every: int = 1  # rollouts that serve several updates are not saved
    synced_reference: Any = None  # a reference model that changes, and so belongs into each checkpoint
    frozen_tensors: Mapping[str, torch.Tensor] | None = None  # of the base, which came with a given adapter
    handover: Handover | None = None  # it asks for checkpoints at which other runs part from this one
    shown_state: Callable[[], Any] = lambda: None  # the `trainer_state` that rewards get

    def train(self, machine: Machine) -> None:
        """Train to the last step, or raise `Interrupted` after saving."""
        trainer, model = self.trainer, self.trainer.model
        _require_savable(model, trainer.processing_class)
        if isinstance(model, PeftModel):
            # PEFT would ask the hub at each save whether the vocabulary has changed.
            model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=False)
        redirect_checkpoints(trainer, self.folder.staging, _load_weights)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)
        with labelled_positions_only() if "labelled_head" in machine.fast else nullcontext():
            trainer.train(resume_from_checkpoint=str(self.resume.path) if self.resume else None)
        if trainer.state.global_step < trainer.args.max_steps:
            raise Interrupted(f"stopped at step {trainer.state.global_step}")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._deadline, self._stepped = self.folder.deadline(), time.time()
        self._step_seconds: deque[float] = deque(maxlen=STEPS_TIMED)
        if self.resume and self.synced_reference is not None:
            load_reference(self.synced_reference, self.resume.path)
        if self.handover:
            self.handover.begin()
            if self.resume and self.trainer.accelerator.is_main_process:
                self.handover.offer(self.resume.step)  # the last attempt may have ended before it could

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, accelerator = state.global_step, self.trainer.accelerator
        must_stop = self._is_out_of_time() | self.folder.stop_request.exists()
        is_regular = step >= args.max_steps or self.save_at(step)
        sharing = self._sharing(step, will_save=must_stop or is_regular)
        asked = torch.tensor([must_stop, *sharing], dtype=torch.float32, device=accelerator.device)
        stop, is_awaited, holds_state = map(bool, accelerator.reduce(asked, "sum").tolist())
        stop &= step % self.resumable_every == 0
        if self.handover and holds_state:
            self.handover.give_up(accelerator.is_main_process)
        self._is_passing = is_awaited and not (holds_state or stop or is_regular)
        control.should_save = stop or is_regular or self._is_passing
        control.should_training_stop |= stop
        if control.should_save:
            keep_generation_config(self.trainer.model)

    def _sharing(self, step: int, will_save: bool) -> tuple[bool, bool]:
        """Return whether another run waits for this step, and whether the user's code forbids sharing."""
        if not self.handover:
            return False, False
        is_awaited = self.handover.is_due(step)
        is_first = step == (self.resume.step if self.resume else 0) + 1  # so that nobody waits in vain
        looks = will_save or is_awaited or is_first
        return is_awaited, looks and self.handover.holds_state(step, self.shown_state())

    def _is_out_of_time(self) -> bool:
        """Return whether the steps up to the next chance to save may not end before the allocation does."""
        now = time.time()
        self._step_seconds.append(now - self._stepped)  # with any save before it
        self._stepped = now
        return now + SLOWER * max(self._step_seconds) * self.resumable_every > self._deadline

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, accelerator, folder = state.global_step, self.trainer.accelerator, self.folder
        staged = folder.staging / f"checkpoint-{step}"
        if self.synced_reference is not None:
            save_reference(self.synced_reference, staged, accelerator.is_main_process)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            if self.frozen_tensors:
                add_tensors(staged, self.frozen_tensors)
            sync(folder.metrics)  # a checkpoint must never be ahead of the log
            resumable = step % self.resumable_every == 0
            folder.set_passing(step, self._is_passing)
            if self.handover:
                self.handover.vouch_for(step)
            folder.checkpoint(step).seal(staged, resumable)
            remove(folder.staging)
            if resumable:
                folder.drop_passing(step, self.save_at)
            self._drop_old_optimizers()
            if self.handover:
                self.handover.offer(step)
        accelerator.wait_for_everyone()

    def _drop_old_optimizers(self) -> None:
        # Whoever looks into a flagged run will want to fork it from before the trouble.
        if self.keep_optimizer is None or training_flags(self.folder.read_metrics()):
            return
        passing = self.folder.passing_steps()
        resumable = [c for c in self.folder.checkpoints() if c.resumable and c.step not in passing]
        for checkpoint in resumable[: -self.keep_optimizer]:
            if not self.folder.is_pinned(checkpoint.step):
                checkpoint.drop_training_state()


def _require_savable(model: Any, tokenizer: Any) -> None:
    """Save all but the weights to a scratch folder, and raise `UserError` if that fails."""
    keep_generation_config(model)
    parts = {"config": model.config, "generation config": model.generation_config, "tokenizer": tokenizer}
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts.items():
            try:
                part.save_pretrained(scratch)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"no checkpoint could be saved, because of the model's {name} ({one_line(error)}); fix "
                    "that in the model's folder"
                ) from None


def _load_weights(model: Any, checkpoint: Path) -> None:
    """Load every tensor, or raise. `Trainer` skips those that transformers renames when it saves."""
    if isinstance(model, PeftModel):
        for name in model.peft_config:
            saved = checkpoint if name == "default" else checkpoint / name
            if saved.is_dir():  # a fork may only now begin to sync a reference
                load_adapter_whole(model, saved, name, trainable=True)
    else:
        options = {"config": copy.deepcopy(model.config), "dtype": model.dtype}
        model.load_state_dict(load_whole(type(model), checkpoint, "the checkpoint", **options).state_dict())
