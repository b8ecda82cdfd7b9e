"""What the warm start and GRPO add to a `Trainer`: a record of each step, and checkpoints to trust."""

import copy
import math
import os
import tempfile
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
from ablate.store.jobs import ProgressClock
from ablate.store.runs import Checkpoint, RunFolder
from ablate.store.weights import load_whole
from ablate.trainers.base import Diverged, Interrupted
from ablate.trainers.trl.compat import labelled_positions_only


def keep_generation_config(model: Any) -> None:
    """Let the model's `generation_config.json` be saved as it was given.

    transformers saves one with idle settings, such as a temperature without `do_sample`, only if it is as it
    was loaded, and the trainer has put the tokenizer's pad token into it.
    """
    settings = model.generation_config
    settings._original_object_hash = hash(settings)


def require_savable(model: Any, tokenizer: Any) -> None:
    """Save all but the weights to a scratch folder, and raise `UserError` if that fails."""
    keep_generation_config(model)
    parts = {"config": model.config, "generation config": model.generation_config, "tokenizer": tokenizer}
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts.items():
            try:
                part.save_pretrained(scratch)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"no checkpoint could be saved, because of the model's {name} ({one_line(error)}); "
                    "mend that in the model's folder"
                ) from None


@dataclass(frozen=True)
class Keeping:
    folder: RunFolder
    save_at: Callable[[int], bool]
    keep_optimizer: int | None  # for this many of the latest checkpoints; None keeps it for all
    resumable_every: int = 1  # rollouts that serve several updates are not saved


def trainer_arguments(folder: RunFolder, machine: Machine) -> dict[str, Any]:
    """What `KeepingTrainer` needs of its `TrainingArguments`."""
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


class KeepingTrainer:
    """A mixin that goes before a TRL trainer."""

    # Of the trainer that it is mixed into.
    accelerator: Any
    args: Any
    model: Any
    state: Any

    frozen_tensors: Mapping[str, torch.Tensor] = {}  # of the base model, which came with a given adapter

    def run(self: Any, keeping: Keeping, resume: Checkpoint | None, machine: Machine) -> Checkpoint:
        """Train to the last step, and return its checkpoint."""
        self._keeping = keeping
        if self.accelerator.is_main_process:
            self._clock = ProgressClock(keeping.folder, resume.step if resume else 0, self.args.max_steps)
        require_savable(self.model, self.processing_class)
        if isinstance(self.model, PeftModel):
            # PEFT would ask the hub at each save whether the vocabulary has changed.
            self.model.save_pretrained = partial(self.model.save_pretrained, save_embedding_layers=False)
        self.remove_callback(PrinterCallback)
        self.add_callback(_SaveSchedule(keeping, self.accelerator))
        with labelled_positions_only() if "labelled_head" in machine.fast else nullcontext():
            self.train(resume_from_checkpoint=str(resume.path) if resume else None)
        if self.state.global_step < self.args.max_steps:
            raise Interrupted(f"stopped at step {self.state.global_step}")
        return keeping.folder.checkpoint(self.args.max_steps)

    def step_record(self, logs: dict[str, Any]) -> dict[str, Any]:
        """The line of `metrics.jsonl` for the step that TRL has logged as `logs`."""
        return {name: logs.get(name) for name in ("loss", "grad_norm", "learning_rate")}

    def save_extras(self, staged: Path) -> None:
        """Add what the trainer does not save itself."""

    def log(self: Any, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)  # type: ignore[misc]
        self.state.log_history.clear()  # it would be written again into every checkpoint
        if "loss" not in logs:
            return
        step = self.state.global_step
        self._require_numbers(logs)
        if self.accelerator.is_main_process:
            record = self.step_record(logs)
            self._keeping.folder.append_metrics({"step": step, **record})
            self._clock.reach(step, record.get("reward_mean"))
            shown = (
                f"{name} {record[name]:.4f}"
                for name in ("loss", "reward_mean")
                if record.get(name) is not None
            )
            print(f"step {step}/{self.args.max_steps}", *shown, sep="  ", flush=True)

    def _require_numbers(self, logs: dict[str, Any]) -> None:
        # Under fp16 an infinite gradient is routine: the scaler skips that update.
        names = ("loss",) if self.args.fp16 else ("loss", "grad_norm")
        broken = [name for name in names if not math.isfinite(logs.get(name) or 0.0)]
        trained = (p for p in self.model.parameters() if p.requires_grad and p.numel())
        peaks = [p.detach().abs().max().float() for p in trained]
        if peaks and not torch.stack(peaks).isfinite().all():
            broken.append("weights")
        if broken:
            raise Diverged(f"non-finite {' and '.join(broken)} at step {self.state.global_step}")

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one at every save."""

    def _get_output_dir(self: Any, trial: Any) -> str:
        return str(self._keeping.folder.staging)

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        """Load every tensor, or raise. `Trainer` skips those that transformers renames when it saves."""
        folder = Path(resume_from_checkpoint)
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]
        elif isinstance(self.model, PeftModel):
            for name in self.model.peft_config:
                saved = folder if name == "default" else folder / name
                if saved.is_dir():  # a fork may only now begin to sync a reference
                    load_adapter_whole(self.model, saved, name, trainable=True)
        else:
            options = {"config": copy.deepcopy(self.model.config), "dtype": self.model.dtype}
            loaded = load_whole(type(self.model), folder, "the checkpoint", **options)
            self.model.load_state_dict(loaded.state_dict())

    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        step, keeping = self.state.global_step, self._keeping
        keep_generation_config(self.model)
        super()._save_checkpoint(model, trial)  # type: ignore[misc]
        staged = keeping.folder.staging / f"checkpoint-{step}"
        self.save_extras(staged)
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            if self.frozen_tensors:
                add_tensors(staged, self.frozen_tensors)
            sync(keeping.folder.metrics)  # a checkpoint must never be ahead of the log
            keeping.folder.checkpoint(step).seal(staged, resumable=step % keeping.resumable_every == 0)
            remove(keeping.folder.staging)
            _drop_old_optimizers(keeping)
        self.accelerator.wait_for_everyone()


class _SaveSchedule(TrainerCallback):
    def __init__(self, keeping: Keeping, accelerator: Any) -> None:
        self._keeping = keeping
        self._accelerator = accelerator

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, keeping = state.global_step, self._keeping
        asked = torch.tensor(float(keeping.folder.stop_request.exists()), device=self._accelerator.device)
        stop = bool(self._accelerator.reduce(asked, "sum")) and step % keeping.resumable_every == 0
        control.should_save = stop or step >= args.max_steps or keeping.save_at(step)
        control.should_training_stop |= stop


def _drop_old_optimizers(keeping: Keeping) -> None:
    # Whoever looks into a flagged run will want to fork it from before the trouble.
    if keeping.keep_optimizer is None or training_flags(keeping.folder.read_metrics()):
        return
    resumable = [checkpoint for checkpoint in keeping.folder.checkpoints() if checkpoint.resumable]
    for checkpoint in resumable[: -keeping.keep_optimizer]:
        if not keeping.folder.is_pinned(checkpoint.step):
            checkpoint.drop_training_state()
