"""All that ablate uses of the private parts of TRL and of transformers' `Trainer`.

A test holds that this list is complete, and that no other module uses one. `releases.py` looks for each in a
release that has not been tried; after a change here, run `python -m tests.trainers.record_parts`.

| Name | What it is used for |
|---|---|
| `_generate_and_score_completions` | To take the rollouts and advantages from ablate. |
| `_calculate_rewards` | To score episodes, where TRL would score texts. |
| `_last_loaded_step` | To keep TRL from sending weights to an engine, since it has none. |
| `_logs`, `_log_metric`, `_log_completion_extra` | To add to TRL's log. |
| `_metrics` | To log the loss of a micro-batch once, though it takes several passes. |
| `_prepare_inputs`, `_buffered_inputs`, `_step` | To choose the rows of each micro-batch. |
| `_get_per_token_logps_and_entropies` | To compute a shared prompt once. |
| `_load_optimizer_and_scheduler`, `_last_lr` | To let a fork change its learning rate. |
| `_get_output_dir`, `_load_from_checkpoint` | To stage a checkpoint, and to load every tensor of one. |
| `_original_object_hash` | To save a generation config as it was given. |
| `_use_triton` | To skip the output layer at positions without a loss, on a CPU too. |
| `_ChunkedLogProbFunction` | To compute the output layer and its gradient in one pass on a CPU. |
| `create_model_from_path` | To load the reference model as the policy was loaded. |
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import trl.trainer.utils
from torch import Tensor

from ablate.trainers.head import head_log_probs

# ablate starts vLLM itself. TRL would import it for nothing, which takes seconds, and fails if it is broken.
with patch.object(import_module("trl.import_utils"), "is_vllm_available", return_value=False):
    import trl.trainer.grpo_trainer
    from trl import GRPOTrainer

Batch = dict[str, Any]  # TRL's padded tensors, by name


class HookedGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer` with four public hooks in place of its private ones. They are called in this order."""

    def rollouts(self) -> tuple[list[str], dict[str, Any]]:
        """Play this process's episodes. Return the prompts and a result of TRL's `rollout_func`."""
        raise NotImplementedError

    def rewards_and_advantages(self) -> tuple[Sequence[float | None], Sequence[float]]:
        """Score the latest `rollouts`, and return the values of all processes."""
        raise NotImplementedError

    def micro_batches(self, batch: Batch) -> list[Batch] | None:
        """Split a batch that is still in the order of its groups. None leaves that to TRL."""
        raise NotImplementedError

    def log_probs(self, model: Any, ids: Tensor, mask: Tensor, width: int, *args: Any, **options: Any) -> Any:
        """Return the log-probabilities of the last `width` tokens, their entropies, and any router loss."""
        return super()._get_per_token_logps_and_entropies(model, ids, mask, width, *args, **options)

    @property
    def reads_entropy(self) -> bool:
        """Whether the objective depends on the entropies, which are otherwise only logged."""
        return bool(self.args.entropy_coef or self.use_adaptive_entropy or self.top_entropy_quantile < 1)

    @contextmanager
    def unlogged(self) -> Iterator[Collection[str]]:
        """Keep TRL's loss from adding to the log meanwhile, and yield the names that it would have added."""
        metrics: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        with patch.object(self, "_metrics", metrics):
            yield metrics["train"]

    def add_to_log(self, figures: Mapping[str, float]) -> None:
        """Add a micro-batch's figures. A step logs the mean of those that are not NaN, or else None."""
        for name, value in figures.items():
            self._metrics["train"][name].append(value)

    def __init__(self, **arguments: Any) -> None:
        settings = arguments["args"]
        if settings.loss_type == "cispo" and settings.epsilon_high is None:
            settings.epsilon_high = 5.0  # as in TRL 1.20; 1.17 would cap every weight at epsilon, 0.2
        # TRL insists on a reward function, though only its own `_calculate_rewards` would call it.
        super().__init__(reward_funcs=lambda: None, rollout_func=lambda *_: self._played, **arguments)
        self.reward_func_names = ["total"]
        self.mask_truncated_completions = False  # TRL takes a turn that ends in a stop string for truncated
        self.reward_loggers = {"log_metric": self._log_metric, "log_extra": self._log_completion_extra}
        self._unsplit_batch: Batch | None = None

    def _prepare_inputs(self, placeholders: Any) -> Any:
        inputs = super()._prepare_inputs(placeholders)  # it makes a new batch when the last is used up
        batch, self._unsplit_batch = self._unsplit_batch, None
        parts = None if batch is None else self.micro_batches(batch)
        if parts is None:
            return inputs
        self._buffered_inputs = parts
        return parts[self._step % len(parts)]

    def _generate_and_score_completions(self, placeholders: Any) -> Batch:
        prompts, self._played = self.rollouts()
        self._last_loaded_step = self.state.global_step  # `rollouts` sends vLLM the weights
        batch = super()._generate_and_score_completions([{"prompt": prompt} for prompt in prompts])
        self._logs["advantages"].extend(self._advantages)  # it holds one batch, so TRL's own drop out
        by_process = batch["advantages"].new_tensor(self._advantages).view(-1, len(prompts))
        self._unsplit_batch = batch | {"advantages": by_process[self.accelerator.process_index]}
        return dict(self._unsplit_batch)

    def _calculate_rewards(self, *_: Any) -> Tensor:
        rewards, self._advantages = self.rewards_and_advantages()
        column = [[math.nan if reward is None else reward] for reward in rewards]
        return torch.tensor(column, dtype=torch.float32, device=self.accelerator.device)

    def _get_per_token_logps_and_entropies(self, *args: Any, **options: Any) -> Any:
        return self.log_probs(*args, **options)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Take the moments from the checkpoint, and the rates from the config, which a fork may change."""
        if checkpoint is None:
            return
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        wanted = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            groups = self.optimizer.param_groups
            scheduler.base_lrs = [settings["initial_lr"] for settings in wanted]
            for group, settings, rate in zip(groups, wanted, scheduler.lr_lambdas, strict=True):
                group.update(settings, lr=settings["initial_lr"] * rate(scheduler.last_epoch))
            scheduler._last_lr = [group["lr"] for group in groups]


def redirect_checkpoints(trainer: Any, staging: Path, load: Callable[[Any, Path], None]) -> None:
    """Make `trainer` save its checkpoints below `staging`, and resume with `load(model, checkpoint)`."""
    trainer._get_output_dir = lambda trial: str(staging)
    trainer.create_model_card = lambda **_: None  # TRL would write one at every save
    if not trainer.is_fsdp_enabled:
        trainer._load_from_checkpoint = lambda checkpoint: load(trainer.model, Path(checkpoint))


def keep_generation_config(model: Any) -> None:
    """Let the model's `generation_config.json` be saved as it was given.

    transformers saves one with idle settings, such as a temperature without `do_sample`, only if it is as it
    was loaded, and the trainer has put the tokenizer's pad token into it.
    """
    settings = model.generation_config
    settings._original_object_hash = hash(settings)


def labelled_positions_only() -> AbstractContextManager[Any]:
    """Return a context in which a CPU skips the output layer at positions without a loss.

    TRL does so only on GPUs, for the sake of devices that compile for each shape. The same test picks its
    kernel, but through another module's name for it, which stays as it is.
    """
    original = trl.trainer.utils._use_triton
    return patch.object(trl.trainer.utils, "_use_triton", lambda d: d.type == "cpu" or original(d))


@contextmanager
def one_pass_head() -> Iterator[None]:
    """Let TRL's fused head use `head_log_probs` meanwhile, where it can. Entropies lose their gradient."""
    theirs = trl.trainer.utils._ChunkedLogProbFunction

    def apply(*arguments: Any) -> Any:
        hidden, weight, bias, labels, temperature, _, cap, scale, outputs, *chosen_ids = arguments
        in_fp32 = hidden.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_plain = cap is None and set(outputs) <= {"log_probs", "entropy"} and chosen_ids == [None, None]
        is_sharded = hasattr(weight, "ds_id")  # ZeRO-3 has taken it apart again by the backward pass
        if not (hidden.is_cpu and in_fp32 and is_plain) or is_sharded:
            return theirs.apply(*arguments)
        log_probs, entropies = head_log_probs(hidden, weight, bias, labels, scale / temperature)
        return log_probs, entropies if "entropy" in outputs else None, None, None, None, None

    with patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", SimpleNamespace(apply=apply)):
        yield


def reference_loaded_by(load: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Return a context in which a new `GRPOTrainer` gets its reference model from `load(**options)`.

    TRL would take the class that the config names, which may have another head, and check no tensor.
    """
    return patch.object(trl.trainer.grpo_trainer, "create_model_from_path", lambda _, **kw: load(**kw))
