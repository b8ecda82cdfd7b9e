"""One GRPO run, from its start policy or last checkpoint to `final/`."""

from typing import Any

import torch
from peft import LoraConfig
from trl import GRPOConfig

from ablate.rollout.adapters import base_tensors
from ablate.rollout.machine import Machine, use_threads
from ablate.rollout.policy import Policy
from ablate.spec.config import Config
from ablate.store.checkpoints import Checkpoint
from ablate.store.runs import RunFolder
from ablate.tasks.scorer import Scorer
from ablate.train.batches import (
    KEPT_OPTIMIZERS,
    default_micro_batch,
    has_router_loss,
    planned_micro_batch,
    split_dependence,
)
from ablate.train.dropout import switch_off_dropout
from ablate.train.keeping import Keeping, trainer_arguments
from ablate.train.new_tokens import expose_bias
from ablate.train.positions import count_positions_from_mask
from ablate.train.reference import anchor_reference, reference_from
from ablate.train.resume import record_numerics
from ablate.train.trainer import EpisodeTrainer


def train(
    config: Config,
    scorer: Scorer,
    start: Policy,
    folder: RunFolder,
    resume: Checkpoint | None,
    hub_base: str | None,
) -> None:
    """Train to the last step. `hub_base` is `name@commit` if an adapter's base model is on the hub."""
    recorded = (folder.provenance().get("numerics") or {}) if resume else {}
    machine, settings = Machine.choose(config.train, recorded.get("fast_paths")), config.train
    threads = settings.threads or recorded.get("threads") or settings.cpu_threads
    use_threads(threads)

    rows = settings.completions_per_step // config.launcher.world_size
    sizes = (folder.record().micro_batch, settings.micro_batch, recorded.get("micro_batch"))
    micro_batch = next(
        (size for size in sizes if size and rows % size == 0), default_micro_batch(config, rows)
    )
    if split_dependence(config, has_router_loss(start.base)):  # the id names the planned size
        micro_batch = planned_micro_batch(config)
    # Made before the model is loaded: under ZeRO-3 it is what makes loading shard the weights.
    arguments = grpo_arguments(config, folder, machine, micro_batch)
    if arguments.process_index == 0:
        numerics = {"threads": threads, "processes": arguments.world_size, "micro_batch": micro_batch}
        backend = {"backend": "vllm"} if arguments.use_vllm else {}
        record_numerics(folder, machine.describe() | backend | numerics, resume)

    trainer = build_trainer(config, scorer, start, arguments, machine)
    adapters = getattr(trainer.model, "peft_config", {})
    for adapter in adapters.values():  # so that plain `peft` finds the base model
        name, _, commit = (hub_base or "").partition("@")
        adapter.base_model_name_or_path, adapter.revision = name or str(start.base), commit or None

    cheap = bool(adapters or config.model.scratch)
    every = [steps for steps in (settings.save_steps, config.eval.every) if steps]
    keeping = Keeping(
        folder,
        save_at=lambda step: any(step % steps == 0 for steps in every) or folder.is_pinned(step),
        keep_optimizer=settings.keep_optimizer or (None if cheap else KEPT_OPTIMIZERS),
        resumable_every=settings.updates_per_batch,
    )
    trainer.run(keeping, resume, machine)
    trainer.accelerator.end_training()


def grpo_arguments(config: Config, folder: RunFolder, machine: Machine, micro_batch: int) -> GRPOConfig:
    settings = config.train
    # A constant rate, so that `max_steps` says only where a run ends.
    defaults: dict[str, Any] = {"lr_scheduler_type": "constant_with_warmup"}
    if config.model.scratch and "gradient_checkpointing" not in settings.trl:
        defaults["activation_checkpointing"] = False
    return GRPOConfig(
        **trainer_arguments(folder, machine) | defaults | settings.trl,
        seed=config.seed,
        max_steps=settings.max_steps,
        learning_rate=settings.learning_rate,
        num_generations=settings.num_generations,
        max_completion_length=config.task.max_completion_length,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=settings.completions_per_step
        // config.launcher.world_size
        // micro_batch,
        trust_remote_code=config.model.trust_remote_code,
    )


def build_trainer(
    config: Config, scorer: Scorer, start: Policy, arguments: GRPOConfig, machine: Machine
) -> EpisodeTrainer:
    """The model is always loaded as the start policy, since that is what TRL anchors the KL to."""
    lora = config.model.lora
    # Updates as small as GRPO's vanish in 16-bit weights, so only a frozen base is held in them.
    dtype = machine.dtype if lora or start.adapter else torch.float32
    model = start.load_model(trainable=True, **{"dtype": dtype} | (arguments.model_init_kwargs or {}))
    if not config.model.dropout:  # before a new adapter is added, whose own rate was asked for
        switch_off_dropout(model)
    peft_config = lora and LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
    )
    rows = scorer.task.rows(config.task.data, "train")
    codec = start.load_codec()
    codec.fit_padding(model)
    expose_bias(model)
    count_positions_from_mask(model)
    with reference_from(start):
        trainer = EpisodeTrainer(model, arguments, config, rows, scorer, codec, machine, peft_config)
    if start.adapter:
        anchor_reference(model)
        trainer.frozen_tensors = base_tensors(model, start.adapter)
    return trainer
