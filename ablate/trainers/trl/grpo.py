"""One GRPO run. `EpisodeTrainer` holds the training step, from top to bottom:

    rows -> rollouts -> scores -> advantages -> loss -> log -> checkpoint

The loop, the loss and the optimizer are TRL's own.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig
from trl.models import unwrap_model_for_generation

from ablate.evaluate.traces import make_trace
from ablate.rewards.advantage import Advantages, advantages
from ablate.rewards.controls import counted_weights
from ablate.rewards.order import data_order, difficulties
from ablate.rewards.weights import weights_at
from ablate.rollout.adapters import base_tensors
from ablate.rollout.backends.base import NonFiniteOutput
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.loop import play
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
from ablate.trainers import batches
from ablate.trainers.base import Diverged, Training
from ablate.trainers.model_setup import keep_adapter_in_fp32, load_trainable, new_adapter
from ablate.trainers.resume import record_numerics
from ablate.trainers.trl.checkpointing import Checkpointer, trainer_arguments
from ablate.trainers.trl.compat import Batch, HookedGRPOTrainer, reference_loaded_by
from ablate.trainers.trl.fields import SAMPLING, vllm_correction
from ablate.trainers.trl.reference import SyncedAdapter, anchor_reference, load_reference_model
from ablate.trainers.trl.split_loss import SplitLoss
from ablate.trainers.trl.step_log import Scored, StepLog, batch_record, with_trl_logs
from ablate.trainers.trl.tree_loss import TreeLoss
from ablate.trainers.trl.vllm_rollouts import start_engine, uses_vllm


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

    # Made before the model is loaded: under ZeRO-3 it is what makes loading shard the weights.
    arguments = _arguments(config, folder, machine, sizes.micro_batch)
    if arguments.process_index == 0:
        numerics = {"threads": threads, "processes": arguments.world_size, **asdict(sizes)}
        record_numerics(folder, machine.describe(vllm) | numerics, resume)

    trainer = EpisodeTrainer(run, scorer, arguments, machine, sizes, vllm)
    for adapter in getattr(trainer.model, "peft_config", {}).values():  # so that plain `peft` finds the base
        name, _, commit = (run.hub_base or "").partition("@")
        adapter.base_model_name_or_path, adapter.revision = name or str(run.start.base), commit or None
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

        train = config.train
        length = math.ceil(train.max_steps / train.updates_per_batch) * train.prompts_per_step
        ranks = difficulties(self._rows, config.curriculum)
        self._order = data_order(len(self._rows), length, config.seed, bool(arguments.shuffle_dataset), ranks)

        syncs_adapter = arguments.sync_ref_model and bool(config.model.lora or hasattr(model, "peft_config"))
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
        self._tree_loss = TreeLoss(self, super().log_probs) if "shared_prompt" in machine.fast else None
        self._split_loss = SplitLoss(self, super().log_probs, self._tree_loss, sizes.micro_batch_tokens)
        self._rollout_rows = sizes.rollout_rows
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

    def _step_rows(self) -> list[Row]:
        """Return this process's share of the step's rows."""
        train, accelerator = self._config.train, self.accelerator
        share = train.prompts_per_step // accelerator.num_processes
        first = self.state.global_step // train.updates_per_batch * train.prompts_per_step
        first += accelerator.process_index * share
        return [self._rows[number] for number in self._order[first : first + share]]

    # 2. Rollouts

    def rollouts(self) -> tuple[list[str], dict[str, Any]]:
        step = self.state.global_step
        self._sampled_logprobs: list[list[float]] | None = None
        try:
            if self.use_vllm and not self._engine:  # DeepSpeed's shards cannot be read any earlier
                self._engine = self._start_engine()
            # All chance in a step follows from this, also in the user's code: a resume needs no state.
            set_seed(derive_seed("step", self._config.seed, step, self.accelerator.process_index))
            self._episodes = episodes = self.play_batch()
        except NonFiniteOutput as error:
            raise Diverged(f"non-finite logits at step {step + 1}") from error
        drop = self.args.mask_truncated_completions
        prompts = [self._codec.decode(e.prompt_ids) if self.log_completions else "" for e in episodes]
        return prompts, {
            "prompt_ids": [e.prompt_ids for e in episodes],
            "completion_ids": [e.completion_ids for e in episodes],
            "env_mask": [[0] * len(e.model_mask) if drop and e.truncated else e.model_mask for e in episodes],
            "logprobs": self._sampled_logprobs,
        }

    def play_batch(self) -> list[Episode]:
        """Play a group of episodes for each of this process's rows."""
        task, rows, accelerator = self._scorer.task, self._step_rows(), self.accelerator
        sampling = {name: getattr(self.args, name) for name in SAMPLING} | (self.args.generation_kwargs or {})
        if self._engine:
            seed = derive_seed("vllm", self._config.seed, self.state.global_step, accelerator.process_index)
            with self._folder.noting_failed_rollouts():
                episodes, self._sampled_logprobs = self._engine.play(
                    task, rows, self.num_generations, sampling, seed
                )
            return episodes
        unwrapped: Any = nullcontext(self.model)
        if self.model_wrapped is not self.model:
            unwrapped = unwrap_model_for_generation(self.model_wrapped, accelerator)
        with unwrapped as model, accelerator.autocast(), self._folder.noting_failed_rollouts():
            backend = local_backend(
                task, "train", model, self._codec, sampling, self._rollout_rows, self._machine.fast
            )
            return play(task, rows, self.num_generations, backend, self._codec)

    # 3. Scores and 4. advantages

    def rewards_and_advantages(self) -> tuple[Sequence[float | None], Sequence[float]]:
        config, group_size, step = self._config, self.num_generations, self.state.global_step
        weights = weights_at(config.reward.weights, config.curriculum, step)
        own_scores = self._scorer.score(self._episodes, group_size, self._reward_context())
        own = []
        for episode, scores in zip(self._episodes, own_scores, strict=True):
            tokens = self._codec.chosen_ids(episode)
            own.append(Scored(scores, episode.truncated, sum(episode.model_mask), tokens))
        batch: list[Scored] = gather_object(own)  # of all processes

        found = advantages(config, [s.scores for s in batch], weights, [s.tokens for s in batch], step)
        record = batch_record(batch, found.rewards, counted_weights(config, weights), group_size)
        self._batch_record = record | found.logs
        if config.train.keep_trajectories:
            self._write_trajectories(batch, found)
        return found.rewards, found.values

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
        tokenizer = self._codec.tokenizer
        return Context(self._shown_state, self._columns, tokenizer, training=True, **self.reward_loggers)

    def _note_read(self, field: str) -> None:
        """Record that a reward has read where the run ends. A longer run cannot go on from this one then."""
        if field in ("max_steps", "num_train_epochs") and not self._budget_read:
            self._budget_read = True
            if self.accelerator.is_main_process:
                self._folder.add_provenance(reads_budget=True)

    def _write_trajectories(self, batch: Sequence[Scored], found: Advantages) -> None:
        """Gather the episodes of all processes, and write them with their rewards and advantages."""
        first, step = self.accelerator.process_index * len(self._episodes), self.state.global_step + 1
        own = [make_trace(self._scorer, e, batch[first + n].scores) for n, e in enumerate(self._episodes)]
        traces = gather_object(own)
        if self.accelerator.is_main_process:
            records = (
                trace | {"step": step, "group": n // self.num_generations, "reward": r, "advantage": a}
                for n, (trace, r, a) in enumerate(zip(traces, found.rewards, found.values, strict=True))
            )
            self._folder.trajectories.write(step, records)

    # 5. Loss. It is TRL's; `SplitLoss` bounds its memory, and `TreeLoss` computes shared tokens once.

    def micro_batches(self, batch: Batch) -> list[Batch] | None:
        return self._tree_loss.micro_batches(batch, self._split_loss.own_passes) if self._tree_loss else None

    def training_step(self, *args: Any, **options: Any) -> Any:
        with self._tree_loss.attention if self._tree_loss else nullcontext():
            return super().training_step(*args, **options)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> Any:
        return self._split_loss.loss(model, inputs, super().compute_loss)

    def log_probs(self, *args: Any, **options: Any) -> Any:
        return self._split_loss.log_probs(*args, **options)

    # 6. Log

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)  # this adds TRL's figures to `logs`
        if "loss" in logs:
            self._step_log.write(with_trl_logs(self._batch_record, logs))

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
        )
        checkpointer.train(self._machine)


def _arguments(config: Config, folder: RunFolder, machine: Machine, micro_batch: int) -> GRPOConfig:
    settings = config.train
    # A constant rate, so that `max_steps` says only where a run ends.
    defaults: dict[str, Any] = {"lr_scheduler_type": "constant_with_warmup"} | vllm_correction(settings.trl)
    if config.model.scratch and "gradient_checkpointing" not in settings.trl:
        defaults["activation_checkpointing"] = False
    applied = {"use_vllm": False, "model_init_kwargs": None}  # by ablate itself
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
