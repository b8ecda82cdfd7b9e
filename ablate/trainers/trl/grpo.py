"""One GRPO run. `EpisodeTrainer` holds the training step, from top to bottom:

    rows -> rollouts -> scores -> advantages -> loss -> log -> checkpoint

The loop, the loss and the optimizer are TRL's own.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig
from trl.models import unwrap_model_for_generation

from ablate.evaluate.traces import make_trace
from ablate.report.budget import PLAYED
from ablate.rewards.advantage import Advantages, advantages
from ablate.rewards.controls import counted_weights, paid_scores
from ablate.rewards.order import data_order, difficulties
from ablate.rewards.refill import further_rows, kept_groups, varying_groups
from ablate.rewards.weights import total_reward, weights_at
from ablate.rollout.adapters import base_tensors
from ablate.rollout.backends.base import NonFiniteOutput
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.loop import play
from ablate.rollout.overlap import Overlap
from ablate.rollout.runtime import Machine, use_threads
from ablate.rollout.vllm.colocated import ColocatedEngine
from ablate.spec.config import Config
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.store.runs import Checkpoint, RunFolder
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.components.trainer_state import Course
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer
from ablate.trainers import batches, recomputation
from ablate.trainers.base import Diverged, Training
from ablate.trainers.model_setup import (
    keep_adapter_in_fp32,
    load_trainable,
    needed_and_available,
    new_adapter,
)
from ablate.trainers.resume import record_numerics
from ablate.trainers.trl.checkpointing import Checkpointer, trainer_arguments
from ablate.trainers.trl.compat import Batch, HookedGRPOTrainer, one_pass_head, reference_loaded_by
from ablate.trainers.trl.fields import SAMPLING, vllm_correction
from ablate.trainers.trl.reference import SyncedAdapter, anchor_reference, load_reference_model
from ablate.trainers.trl.split_loss import SplitLoss
from ablate.trainers.trl.step_log import Scored, StepLog, batch_record, flat_share, with_trl_logs
from ablate.trainers.trl.tree_loss import TreeLoss
from ablate.trainers.trl.vllm_rollouts import engine_bytes, start_engine, uses_vllm

T = TypeVar("T")


def train(run: Training) -> None:
    """Train to the last step, or raise `Interrupted` after saving."""
    config, folder, resume, scorer = run.config, run.folder, run.resume, run.scorer()
    # A resume keeps the numerics that the run began with, unless the config asks for others.
    recorded = (folder.provenance().get("numerics") or {}) if resume else {}
    machine = Machine.choose(config.train, recorded.get("fast_paths"))
    threads = config.train.threads or recorded.get("threads") or config.train.cpu_threads
    use_threads(threads)
    vllm = uses_vllm(run, machine, scorer.task.choices is not None)
    sizes = batches.sizes_of_attempt(
        config, batches.has_router_loss(run.start.base), folder.record(), recorded
    )

    recomputes = _recomputes(run, machine, recorded, threads, vllm)

    # Made before the model is loaded: under ZeRO-3 it is what makes loading shard the weights.
    arguments = _arguments(config, folder, machine, sizes.micro_batch, recomputes)
    if arguments.process_index == 0:
        numerics = {"threads": threads, "processes": arguments.world_size, **asdict(sizes)}
        record_numerics(folder, machine.describe(vllm) | numerics, resume)
        # Added apart, since a change of it changes no result.
        folder.add_provenance(numerics=folder.provenance()["numerics"] | {recomputation.KEY: recomputes})

    trainer = EpisodeTrainer(run, scorer, arguments, machine, sizes, vllm)
    for adapter in getattr(trainer.model, "peft_config", {}).values():  # so that plain `peft` finds the base
        name, _, commit = (run.hub_base or "").partition("@")
        adapter.base_model_name_or_path, adapter.revision = name or str(run.start.base), commit or None
    if machine.device == "cpu" and machine.fast and not recomputes:
        recomputation.keep_freed_memory()
    trainer.run(resume)
    trainer.accelerator.end_training()


class EpisodeTrainer(HookedGRPOTrainer):
    """TRL's `GRPOTrainer`, fed by ablate's episode loop and the task's reward components."""

    def __init__(
        self,
        run: Training,
        scorer: Scorer,
        arguments: GRPOConfig,
        machine: Machine,
        sizes: batches.Sizes,
        vllm: bool = False,
    ) -> None:
        """Load the start policy, also on a resume, since that is what TRL anchors the KL to."""
        config, start = run.config, run.start
        self._config, self._scorer, self._folder, self._machine = config, scorer, run.folder, machine
        model = load_trainable(config, start, machine)
        self._rows = scorer.task.rows(config.task.data, "train")
        self._columns = column_names(self._rows)
        self._codec = start.load_codec()
        self._codec.fit_padding(model)
        self._shown_state: Any = None  # the `trainer_state` that rewards get
        self._budget_read = False
        self._handover = run.handover
        self._sampled_logprobs: list[list[float]] | None = None  # of the latest batch, under vLLM
        self._refill_record: dict[str, float] = {}

        train = config.train
        length = math.ceil(train.max_steps / train.updates_per_batch) * train.prompts_per_step
        self._ranks = ranks = difficulties(self._rows, config.curriculum)
        self._order = data_order(len(self._rows), length, config.seed, bool(arguments.shuffle_dataset), ranks)
        self._draw = 0  # which of a step's batches is being played; only refilling goes beyond the first

        has_adapter = bool(config.model.lora or hasattr(model, "peft_config"))
        if arguments.ddp_find_unused_parameters is None and recomputation.asked_for(config) is None:
            # transformers would let this follow the checkpointing, and with it the order of DDP's sums.
            arguments.ddp_find_unused_parameters = has_adapter or bool(config.model.scratch)
        syncs_adapter = arguments.sync_ref_model and has_adapter
        arguments.sync_ref_model &= not syncs_adapter  # TRL would refuse it
        with reference_loaded_by(partial(load_reference_model, start)):
            super().__init__(
                model=model,
                args=arguments,
                # The rows of a step follow from its number. TRL's loader only has to count the steps.
                train_dataset=Dataset.from_dict({"prompt": [""] * train.prompts_per_step}),
                processing_class=self._codec.tokenizer,
                peft_config=new_adapter(config),
            )
        keep_adapter_in_fp32(self.model, start)
        self.use_vllm = vllm  # only now, so that TRL corrects for an engine, and starts none of its own
        self._start_engine = partial(start_engine, run, machine, self.model, self._codec)
        self._engine: ColocatedEngine | None = None
        machine.prepare(self.model)
        machine.prepare(self.ref_model)
        if syncs_adapter:
            self.add_callback(SyncedAdapter(self.model))
        plain, lean, skips = (
            super().log_probs,
            "lean_forward" in machine.fast,
            "skip_zero_rows" in machine.fast,
        )
        self._tree_loss = TreeLoss(self, plain, lean) if "shared_prompt" in machine.fast else None
        self._split_loss = SplitLoss(self, plain, self._tree_loss, sizes.micro_batch_tokens, skips)
        self._rollout_rows = sizes.rollout_rows
        self._overlap = Overlap() if "overlap" in machine.fast else None
        if not self.is_deepspeed_enabled:  # its shards cannot be used yet
            self._probe_fast_paths()
        self._frozen_tensors = {}
        if start.adapter:
            anchor_reference(model)
            self._frozen_tensors = base_tensors(model, start.adapter)

    def _probe_fast_paths(self) -> None:
        """Try the fast paths on the start policy, so that all arms and every resume choose the same ones."""
        if self._tree_loss:
            self._tree_loss.is_exact()
        if not self.use_vllm:
            task, fast = self._scorer.task, self._machine.fast
            with self.accelerator.autocast():
                local_backend(task, "train", self.model, self._codec, {"temperature": 1}, 1, fast)

    # 1. Rows

    def _batch_rows(self) -> list[Row]:
        """Return this process's share of the batch's rows."""
        train, step = self._config.train, self.state.global_step
        first = step // train.updates_per_batch * train.prompts_per_step
        numbers = self._order[first : first + train.prompts_per_step]
        if self._draw:
            numbers = further_rows(numbers, len(self._rows), self._ranks, self._config.seed, step, self._draw)
        return [self._rows[number] for number in self._own_share(numbers)]

    def _own_share(self, items: Sequence[T]) -> Sequence[T]:
        share = len(items) // self.accelerator.num_processes
        return items[self.accelerator.process_index * share :][:share]

    # 2. Rollouts

    def rollouts(self) -> tuple[list[str], dict[str, Any]]:
        step = self.state.global_step
        self._weights = weights_at(self._config.reward.weights, self._config.curriculum, step)
        try:
            if self.use_vllm and not self._engine:  # DeepSpeed's shards cannot be read any earlier
                self._engine = self._start_engine()
            # All chance in a step follows from this, also in the user's code: a resume needs no state.
            set_seed(derive_seed("step", self._config.seed, step, self.accelerator.process_index))
            self._first_batch = self._scored_batch(draw=0)
            self._batch = self._refilled(self._first_batch)
        except NonFiniteOutput as error:
            raise Diverged(f"non-finite logits at step {step + 1}") from error
        own, drop = self._own_share(self._batch), self.args.mask_truncated_completions
        prompts = [self._codec.decode(e.prompt_ids) if self.log_completions else "" for e in own]
        masks = [[0] * len(e.model_mask) if drop and e.truncated else e.model_mask for e in own]
        self._find_advantages(has_loss=[any(mask) for mask in masks])
        return prompts, {
            "prompt_ids": [e.prompt_ids for e in own],
            "completion_ids": [e.completion_ids for e in own],
            "env_mask": masks,
            "logprobs": [e.logprobs for e in own] if self._engine else None,
        }

    def _refilled(self, first: list[Scored]) -> list[Scored]:
        """Return the batch to train on. With `train.refill_groups`, groups that vary replace the others."""
        config, size, step = self._config, self.num_generations, self.state.global_step
        refill, wanted = config.train.refill_groups, config.train.prompts_per_step
        if not refill:
            return first
        played: list[Scored] = []
        varying: list[bool] = []
        for draw in range(refill.max_batches):
            batch = self._scored_batch(draw) if draw else first
            played += batch
            varying += varying_groups(config, [item.scores for item in batch], self._weights, step)
            if sum(varying) >= wanted:
                break
        self._refill_record = {PLAYED: len(played), "refill/unfilled": max(0, 1 - sum(varying) / wanted)}
        return [item for group in kept_groups(varying, wanted) for item in played[group * size :][:size]]

    def play_batch(self) -> list[Episode]:
        """Play a group of episodes for each of this process's rows."""
        task, rows, accelerator = self._scorer.task, self._batch_rows(), self.accelerator
        sampling = {name: getattr(self.args, name) for name in SAMPLING} | (self.args.generation_kwargs or {})
        if self._engine:
            seed = derive_seed("vllm", self._config.seed, self.state.global_step, accelerator.process_index)
            seed = derive_seed(seed, self._draw) if self._draw else seed
            with self._folder.noting_failed_rollouts():
                episodes, self._sampled_logprobs = self._engine.play(
                    task, rows, self.num_generations, sampling, seed, self._overlap
                )
            return episodes
        unwrapped: Any = nullcontext(self.model)
        if self.model_wrapped is not self.model:
            unwrapped = unwrap_model_for_generation(self.model_wrapped, accelerator)
        with unwrapped as model, accelerator.autocast(), self._folder.noting_failed_rollouts():
            backend = local_backend(
                task, "train", model, self._codec, sampling, self._rollout_rows, self._machine.fast
            )
            return play(task, rows, self.num_generations, backend, self._codec, overlap=self._overlap)

    # 3. Scores

    def _scored_batch(self, draw: int) -> list[Scored]:
        """Play and score one batch, and return the episodes of all processes."""
        self._draw, self._episodes = draw, []  # the last ones may hold environments
        context, early = self._reward_context(), None
        if self._overlap:
            place = (self.state.global_step, self.accelerator.process_index, draw)
            early = self._scorer.early_scores(context, derive_seed("scores", self._config.seed, *place))
            self._overlap.scoring = early
        self._episodes = episodes = self.play_batch()
        all_scores = self._scorer.score(episodes, self.num_generations, context, early)
        keeps_traces = self._config.train.keep_trajectories
        own = [
            Scored(
                scores,
                episode.truncated,
                episode.prompt_ids,
                episode.completion_ids,
                episode.model_mask,
                self._codec.chosen_ids(episode),
                self._sampled_logprobs[place] if self._sampled_logprobs else None,
                make_trace(self._scorer, episode, scores) if keeps_traces else None,
            )
            for place, (episode, scores) in enumerate(zip(episodes, all_scores, strict=True))
        ]
        return list(gather_object(own))

    def _reward_context(self) -> Context:
        """Return what rewards are told. TRL's own state counts epochs over the placeholder data set."""
        self.accelerator.wait_for_everyone()  # for the main process's line in the log
        step, micro_batch = self.state.global_step, self.args.per_device_train_batch_size
        course = Course(self._config.train, len(self._rows), self._folder.read_metrics, micro_batch)
        if self._shown_state is None:
            self._shown_state = course.state_at(step, self._note_read)
        course.move(self._shown_state, step)
        for name in ("num_input_tokens_seen", "total_flos", "is_local_process_zero", "is_world_process_zero"):
            setattr(self._shown_state, name, getattr(self.state, name))
        loggers = dict(self.reward_loggers)
        if self._config.train.refill_groups:  # its columns would have values of episodes that are dropped
            del loggers["log_extra"]
        return Context(self._shown_state, self._columns, self._codec.tokenizer, training=True, **loggers)

    def _note_read(self, field: str) -> None:
        """Record that a reward has read where the run ends. A longer run cannot go on from this one then."""
        if field in ("max_steps", "num_train_epochs") and not self._budget_read:
            self._budget_read = True
            if self.accelerator.is_main_process:
                self._folder.add_provenance(reads_budget=True)

    # 4. Advantages

    def _find_advantages(self, has_loss: list[bool]) -> None:
        """Compute them before TRL asks, since they tell which rows the old policy has to score."""
        scores, tokens = [s.scores for s in self._batch], [s.tokens for s in self._batch]
        self._found = advantages(self._config, scores, self._weights, tokens, self.state.global_step)
        own = torch.tensor(self._own_share(self._found.values), dtype=torch.float32, device="cpu")
        self._split_loss.begin_batch(own, torch.tensor(has_loss, device="cpu"))

    def rewards_and_advantages(self) -> tuple[Sequence[float | None], Sequence[float]]:
        config, size, step = self._config, self.num_generations, self.state.global_step
        found, first, weights = self._found, self._first_batch, self._weights
        # Refilling picks groups by their rewards, so only the first batch shows how the policy does.
        paid, paid_weights = paid_scores(config, [s.scores for s in first], weights, step)
        rewards = [total_reward(scores, paid_weights, config.reward) for scores in paid]
        record = batch_record(first, rewards, counted_weights(config, weights), size)
        record["frac_reward_zero_std"] = flat_share(found.rewards, size)
        self._batch_record = record | found.logs | self._refill_record
        if config.train.keep_trajectories and self.accelerator.is_main_process:
            self._write_trajectories(found)
        return found.rewards, found.values

    def _write_trajectories(self, found: Advantages) -> None:
        step, size = self.state.global_step + 1, self.num_generations
        records = (
            (item.trace or {}) | {"step": step, "group": n // size, "reward": r, "advantage": a}
            for n, (item, r, a) in enumerate(zip(self._batch, found.rewards, found.values, strict=True))
        )
        self._folder.trajectories.write(step, records)

    # 5. Loss. It is TRL's; `SplitLoss` picks the rows of each pass, and `TreeLoss` lays out their tokens.

    def micro_batches(self, batch: Batch) -> list[Batch] | None:
        return self._tree_loss.micro_batches(batch, self._split_loss.own_passes) if self._tree_loss else None

    def training_step(self, *args: Any, **options: Any) -> Any:
        with self._tree_loss.attention if self._tree_loss else nullcontext():
            return super().training_step(*args, **options)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> Any:
        return self._split_loss.loss(model, inputs, super().compute_loss)

    def log_probs(self, *args: Any, **options: Any) -> Any:
        in_one_pass = "labelled_head" in self._machine.fast and not self.reads_entropy
        with one_pass_head() if in_one_pass else nullcontext():
            return self._split_loss.log_probs(*args, **options)

    # 6. Log

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)  # this adds TRL's figures to `logs`
        if "loss" in logs:
            self._step_log.write(with_trl_logs(self._batch_record, logs))
            if PLAYED in self._batch_record:  # further updates on this batch play nothing
                self._batch_record[PLAYED] = 0

    # 7. Checkpoint

    def run(self, resume: Checkpoint | None) -> None:
        """Take all steps that are left, and save a checkpoint after each that the config names."""
        config, folder = self._config, self._folder
        every = [steps for steps in (config.train.save_steps, config.eval.every) if steps]
        small = hasattr(self.model, "peft_config") or config.model.scratch
        self._step_log = StepLog(self, folder, resume)
        checkpointer = Checkpointer(
            self,
            folder,
            resume,
            save_at=lambda step: any(step % steps == 0 for steps in every) or folder.is_pinned(step),
            keep_optimizer=config.train.keep_optimizer or (None if small else batches.KEPT_OPTIMIZERS),
            resumable_every=config.train.updates_per_batch,
            synced_reference=self.ref_model if self.args.sync_ref_model else None,
            frozen_tensors=self._frozen_tensors,
            handover=self._handover,
            shown_state=lambda: self._shown_state,
        )
        checkpointer.train(self._machine)


def _recomputes(run: Training, machine: Machine, began: dict[str, Any], threads: int, vllm: bool) -> bool:
    """Return whether the run checkpoints its activations on this machine."""
    needed, available = needed_and_available(run.config, run.loss_bytes, machine, threads)
    if vllm:
        available -= engine_bytes(run, machine, available)
    return recomputation.recomputes(run.config, run.folder.record(), began, needed, available)


def _arguments(
    config: Config, folder: RunFolder, machine: Machine, micro_batch: int, recomputes: bool
) -> GRPOConfig:
    settings = config.train
    # A constant rate, so that `max_steps` says only where a run ends.
    defaults: dict[str, Any] = {"lr_scheduler_type": "constant_with_warmup"} | vllm_correction(settings.trl)
    applied = {"use_vllm": False, "model_init_kwargs": None}  # by ablate itself
    if settings.trl.get("gradient_checkpointing") is None:
        applied[recomputation.KEY] = recomputes
    return GRPOConfig(
        **trainer_arguments(folder, machine) | defaults | settings.trl | applied,
        seed=config.seed,
        max_steps=settings.max_steps,
        learning_rate=settings.learning_rate,
        num_generations=settings.num_generations,
        max_completion_length=config.task.max_completion_length,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batches.rows_per_process(config) // micro_batch,
        trust_remote_code=config.model.trust_remote_code,
    )
