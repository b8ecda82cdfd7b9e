"""One GRPO run: TRL's `GRPOTrainer`, fed by the episode loop and the task's components.

The loss and the optimizer are TRL's own.
"""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.models import unwrap_model_for_generation

from ablate.rewards.advantage import advantages
from ablate.rewards.order import data_order, difficulties
from ablate.rewards.weights import total_reward, weights_at
from ablate.rollout.adapters import base_tensors
from ablate.rollout.backends.base import NonFiniteOutput
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.backends.vllm import ColocatedBackend
from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine, use_threads
from ablate.spec.config import Config
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.store.runs import Checkpoint, RunFolder
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.components.trainer_state import Course
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer
from ablate.trainers.base import Diverged
from ablate.trainers.batches import (
    KEPT_OPTIMIZERS,
    ROLLOUT_ROWS_PER_MICRO_BATCH,
    default_micro_batch,
    has_router_loss,
    planned_micro_batch,
    split_dependence,
)
from ablate.trainers.model_setup import expose_bias, switch_off_dropout
from ablate.trainers.positions import count_positions_from_mask
from ablate.trainers.resume import record_numerics
from ablate.trainers.trl.checkpointing import Keeping, KeepingTrainer, trainer_arguments
from ablate.trainers.trl.fields import SAMPLING
from ablate.trainers.trl.reference import (
    SyncedAdapter,
    anchor_reference,
    load_reference,
    reference_from,
    save_reference,
)
from ablate.trainers.trl.step_log import Scored, batch_record, keep_batch
from ablate.trainers.trl.tree_loss import TreeLoss

# TRL's figures about its reward columns and end tokens, which `batch_record` gives in the task's terms.
_REPLACED_LOGS = re.compile(r"reward|rewards/.*/(mean|std)|epoch|completions/.*_length")


class EpisodeTrainer(KeepingTrainer, TreeLoss, GRPOTrainer):
    def __init__(
        self,
        model: Any,
        arguments: GRPOConfig,
        config: Config,
        rows: Sequence[Row],
        scorer: Scorer,
        codec: Codec,
        machine: Machine,
        peft_config: Any = None,
    ) -> None:
        self._config, self._rows, self._scorer, self._codec = config, rows, scorer, codec
        self._fast, self.use_tree = machine.fast, "shared_prompt" in machine.fast
        self._budget_read, self._columns = False, column_names(rows)
        self._shown_state: Any = None
        train = config.train
        length = math.ceil(train.max_steps / train.updates_per_batch) * train.prompts_per_step
        ranks = difficulties(rows, config.curriculum)
        self._order = data_order(len(rows), length, config.seed, bool(arguments.shuffle_dataset), ranks)
        syncs_adapter = arguments.sync_ref_model and bool(peft_config or hasattr(model, "peft_config"))
        arguments.sync_ref_model &= not syncs_adapter  # TRL would refuse it
        super().__init__(
            model=model,
            args=arguments,
            # The rows of a step follow from its number. TRL's loader only has to count the steps.
            train_dataset=Dataset.from_dict({"prompt": [""] * train.prompts_per_step}),
            reward_funcs=_unused,
            rollout_func=lambda _prompts, _trainer: self._rollouts(),
            processing_class=codec.tokenizer,
            peft_config=peft_config,
        )
        for prepared in (self.model, self.ref_model):
            machine.prepare(prepared)
        if syncs_adapter:
            self.add_callback(SyncedAdapter(self.model))
        self.reward_func_names = ["total"]
        self.mask_truncated_completions = False  # TRL takes a turn that ends in a stop string for truncated
        if not self.is_deepspeed_enabled:  # its shards cannot be used yet
            self._probe_fast_paths()

    def _probe_fast_paths(self) -> None:
        """On the start policy, so that all arms and every resume come to the same verdicts."""
        if self.use_tree:
            self._tree_is_right()
        if not self.use_vllm:
            with self.accelerator.autocast():
                local_backend(
                    self._scorer.task, "train", self.model, self._codec, {"temperature": 1}, 1, self._fast
                )

    def play_batch(self) -> list[Episode]:
        """This process's share of the step's episodes."""
        train, accelerator = self._config.train, self.accelerator
        share = train.prompts_per_step // accelerator.num_processes
        first = self.state.global_step // train.updates_per_batch * train.prompts_per_step
        first += accelerator.process_index * share
        rows = [self._rows[number] for number in self._order[first : first + share]]
        sampling = {name: getattr(self.args, name) for name in SAMPLING} | (self.args.generation_kwargs or {})
        if self.use_vllm:
            return self._play_in_vllm(rows, sampling)
        batch_size = ROLLOUT_ROWS_PER_MICRO_BATCH * self.args.per_device_train_batch_size
        wrapped = self.model_wrapped is not self.model
        bare = (
            unwrap_model_for_generation(self.model_wrapped, accelerator)
            if wrapped
            else nullcontext(self.model)
        )
        with bare as model, accelerator.autocast():
            task = self._scorer.task
            backend = local_backend(task, "train", model, self._codec, sampling, batch_size, self._fast)
            return play(task, rows, train.num_generations, backend, self._codec)

    def _play_in_vllm(self, rows: Sequence[Row], sampling: dict[str, Any]) -> list[Episode]:
        config, step = self._config, self.state.global_step
        seed = derive_seed("vllm", config.seed, step, self.accelerator.process_index)
        backend = ColocatedBackend(self.vllm_generation, sampling, seed)
        with backend.with_current_weights():
            episodes = play(self._scorer.task, rows, config.train.num_generations, backend, self._codec)
        self._last_loaded_step = step  # or TRL would send the weights once more
        self._sampled_logprobs = [backend.logprobs(episode) for episode in episodes]
        return episodes

    def _generate_and_score_completions(self, _placeholders: Any) -> Any:
        step = self.state.global_step
        # All chance in a step, the user's code included, follows from this: a resume needs no saved state.
        set_seed(derive_seed("step", self._config.seed, step, self.accelerator.process_index))
        try:
            self._episodes = self.play_batch()
        except NonFiniteOutput as error:
            raise Diverged(f"non-finite logits at step {step + 1}") from error
        shown = [self._codec.decode(e.prompt_ids) if self.log_completions else "" for e in self._episodes]
        batch = super()._generate_and_score_completions([{"prompt": prompt} for prompt in shown])
        self._logs["advantages"].extend(self._advantages)  # it holds one batch, so TRL's own drop out
        by_process = batch["advantages"].new_tensor(self._advantages).view(-1, len(shown))
        self._in_group_order = batch | {"advantages": by_process[self.accelerator.process_index]}
        return dict(self._in_group_order)

    def _rollouts(self) -> dict[str, Any]:
        drop = self.args.mask_truncated_completions
        return {
            "prompt_ids": [episode.prompt_ids for episode in self._episodes],
            "completion_ids": [episode.completion_ids for episode in self._episodes],
            "env_mask": [
                [0] * len(e.model_mask) if drop and e.truncated else e.model_mask for e in self._episodes
            ],
            "logprobs": self._sampled_logprobs if self.use_vllm else None,
        }

    def _calculate_rewards(self, *_: Any) -> torch.Tensor:
        config, group_size = self._config, self._config.train.num_generations
        weights = weights_at(config.reward.weights, config.curriculum, self.state.global_step)
        own = zip(
            self._episodes, self._scorer.score(self._episodes, group_size, self._context()), strict=True
        )
        batch: list[Scored] = gather_object(
            [
                Scored(
                    s,
                    total_reward(s, weights, config.reward),
                    e.truncated,
                    sum(e.model_mask),
                    self._codec.chosen_ids(e),
                )
                for e, s in own
            ]
        )
        found = advantages(config, [item.scores for item in batch], weights, [item.tokens for item in batch])
        self._advantages = found.values  # of all processes
        self._batch_record = batch_record(batch, weights, group_size) | found.logs
        if config.train.keep_trajectories:
            kept = self._keeping.folder.trajectories
            keep_batch(self, kept, self._scorer, self._episodes, batch, found.values)
        totals = [[math.nan if item.reward is None else item.reward] for item in batch]
        return torch.tensor(totals, dtype=torch.float32, device=self.accelerator.device)

    def _context(self) -> Context:
        """Return what rewards are told. TRL's own state counts epochs over the placeholder data set."""
        self.accelerator.wait_for_everyone()  # for the main process's line in the log
        log, micro_batch = self._keeping.folder.read_metrics, self.args.per_device_train_batch_size
        course, step = Course(self._config.train, len(self._rows), log, micro_batch), self.state.global_step
        if self._shown_state is None:
            self._shown_state = course.state_at(step, self._note_read)
        course.move(self._shown_state, step)
        for name in ("num_input_tokens_seen", "total_flos", "is_local_process_zero", "is_world_process_zero"):
            setattr(self._shown_state, name, getattr(self.state, name))
        logs = {"log_metric": self._log_metric, "log_extra": self._log_completion_extra}
        return Context(self._shown_state, self._columns, self._codec.tokenizer, training=True, **logs)

    def _note_read(self, field: str) -> None:
        """A reward that reads where the run ends makes a longer run more than a continuation."""
        if field in ("max_steps", "num_train_epochs") and not self._budget_read:
            self._budget_read = True
            if self.accelerator.is_main_process:
                self._keeping.folder.add_provenance(reads_budget=True)

    def step_record(self, logs: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in logs.items() if not _REPLACED_LOGS.fullmatch(name)}
        return self._batch_record | {
            name: kept[name] for name in sorted(kept.keys() - self._batch_record.keys())
        }

    def save_extras(self, staged: Path) -> None:
        if self.args.sync_ref_model:
            save_reference(self.ref_model, staged, self.accelerator.is_main_process)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Take the moments from the checkpoint, and the rates from the config, which a fork may change."""
        if checkpoint is None:
            return
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        wanted = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.base_lrs = [group["initial_lr"] for group in wanted]
            for group, settings, rate in zip(
                self.optimizer.param_groups, wanted, scheduler.lr_lambdas, strict=True
            ):
                group.update(settings, lr=settings["initial_lr"] * rate(scheduler.last_epoch))
            scheduler._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The last thing that a resume loads, with or without DeepSpeed."""
        super()._load_rng_state(checkpoint)
        if checkpoint and self.args.sync_ref_model:
            load_reference(self.ref_model, Path(checkpoint))


def _unused(**_: Any) -> list[float]:
    raise AssertionError("EpisodeTrainer computes the rewards itself")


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
