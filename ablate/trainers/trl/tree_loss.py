"""Computes `GRPOTrainer`'s log-probabilities through a prefix tree, where the model allows it and it pays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import split_tensor_dict

from ablate.rollout.fast_paths import agrees, probe_rows, reach
from ablate.trainers.token_tree import Tree
from ablate.trainers.trl.compat import Batch

_PROBE_COMPLETION = 5


class TreeLoss:
    """The fast path `shared_prompt`. `plain` is TRL's own function for log-probabilities."""

    def __init__(self, trainer: Any, plain: Callable[..., Any]) -> None:
        self._trainer, self._plain = trainer, plain
        self._in_loss: Tensor | None = None  # the tokens of the present micro-batch that count

    def micro_batches(self, batch: Batch) -> list[Batch] | None:
        """Split `batch` with its groups kept together, or return None if a tree would not pay.

        TRL scatters a group over the micro-batches of a step, which leaves a tree little to share.
        """
        trainer, count = self._trainer, self._trainer.args.steps_per_generation
        # These are computed within a micro-batch, so the gradient would depend on what it holds.
        has_bonus = trainer.args.entropy_coef or trainer.use_adaptive_entropy
        entropy = has_bonus or trainer.top_entropy_quantile < 1
        if count == 1 or entropy or trainer.aux_loss_enabled or trainer.loss_type == "bnpo":
            return None
        parts: list[Batch] = split_tensor_dict(batch, count)
        for part in parts:
            ids = torch.cat([part["prompt_ids"], part["completion_ids"]], dim=1)
            mask = torch.cat([part["prompt_mask"], part["completion_mask"]], dim=1)
            if not self._tree(ids, mask, part["completion_ids"].shape[1]):
                return None
        return parts

    @contextmanager
    def for_loss(self, inputs: Batch) -> Iterator[Batch]:
        """Yield the inputs of the loss. Meanwhile `log_probs` gives 0 for the tokens that do not count."""
        self._in_loss = inputs["completion_mask"] * inputs["tool_mask"]
        # Beside the real figures of the environment's tokens, that 0 could overflow a ratio.
        earlier = inputs.keys() & {"old_per_token_logps", "ref_per_token_logps"}
        try:
            yield inputs | {name: inputs[name] * self._in_loss for name in earlier}
        finally:
            self._in_loss = None

    def log_probs(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, batch_size: int | None = None, **options: Any
    ) -> Any:
        """Return what `plain` would, with a tree for each `batch_size` rows where that is cheaper."""
        if options.get("compute_aux_loss") or options.get("sampling_mask") is not None:
            return self._plain(model, ids, mask, width, batch_size, **options)
        wanted = mask[:, -width:] if self._in_loss is None else self._in_loss
        size, found = batch_size or len(ids), []
        for rows, real, marks in zip(ids.split(size), mask.split(size), wanted.split(size), strict=True):
            tree = self._tree(rows, real, width)
            if tree:
                with self._trainer.accelerator.autocast():
                    found.append(tree.log_probs(model, marks))
            else:
                log_probs, entropies, _ = self._plain(model, rows, real, width, **options)
                found.append((log_probs * marks, entropies))
        log_probs, entropies = zip(*found, strict=True)
        return torch.cat(log_probs), torch.cat(entropies) if options.get("compute_entropy") else None, None

    def is_exact(self) -> bool:
        """Return whether a tree gives this model's plain log-probabilities. It is tried once."""
        model, accelerator = self._trainer.model, self._trainer.accelerator
        ids = probe_rows(model)[[0, 1, 0]].to(accelerator.device)
        mask, width = torch.ones_like(ids), _PROBE_COMPLETION
        mask[-1, 0] = 0  # a model that counts padding as positions must not differ between the paths

        def by_tree() -> Tensor:
            tree = Tree.of(ids, mask, width, None)
            assert tree
            return tree.log_probs(model, mask[:, -width:])[0]

        with accelerator.autocast():
            return agrees(model, "shared_prompt", by_tree, lambda: self._plain(model, ids, mask, width)[0])

    def _tree(self, ids: Tensor, mask: Tensor, width: int) -> Tree | None:
        model = self._trainer.model
        if not self.is_exact() or ids.shape[1] > reach(model):
            return None
        return Tree.of(ids, mask, width, model.config.get_text_config().hidden_size)
