"""Computes `GRPOTrainer`'s log-probabilities through a prefix tree, where the model allows it and it pays."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import split_tensor_dict

from ablate.rollout.fast_paths import agrees, probe_rows
from ablate.trainers.lean_layers import has_lean_layers
from ablate.trainers.passes import Pass
from ablate.trainers.token_tree import Tree, tree_kernels
from ablate.trainers.trl.compat import Batch

_PROBE_COMPLETION, _PROBE_BLOCK = 5, 4


def rows_of(batch: Batch) -> tuple[Tensor, Tensor, int]:
    """Return the batch's whole rows, the mask of their real tokens, and the width of the completions."""
    ids, mask = (torch.cat([batch[f"prompt_{n}"], batch[f"completion_{n}"]], dim=1) for n in ("ids", "mask"))
    return ids, mask, batch["completion_ids"].shape[1]


class TreeLoss:
    """The fast path `shared_prompt`. `plain` is TRL's own function for log-probabilities.

    With `lean`, a model that has lean layers takes them.
    """

    def __init__(self, trainer: Any, plain: Callable[..., Any], lean: bool) -> None:
        self._trainer, self._plain = trainer, plain
        # Those that shard or compile a model rely on the calls of its modules.
        wrapped = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.torch_compile
        in_fp32 = trainer.accelerator.mixed_precision == "no"
        self._lean = lean and in_fp32 and not wrapped and has_lean_layers(trainer.model)
        self.attention = ExitStack()  # holds `tree_kernels` from a forward pass to the end of its backward

    def micro_batches(self, batch: Batch, passes: Callable[[Tensor, int], list[Pass]]) -> list[Batch] | None:
        """Split `batch` with its groups kept together, or return None if no tree would pay in the `passes`.

        TRL scatters a group over the micro-batches of a step, which leaves a tree little to share.
        """
        trainer, count = self._trainer, self._trainer.args.steps_per_generation
        # These are computed within a micro-batch, so the gradient would depend on what it holds.
        if count == 1 or trainer.reads_entropy or trainer.aux_loss_enabled or trainer.loss_type == "bnpo":
            return None
        parts: list[Batch] = split_tensor_dict(_flat_groups_last(batch, trainer.num_generations), count)
        for ids, mask, width in map(rows_of, parts):
            if not any(
                self._tree(p.whole_rows(ids), p.whole_rows(mask), p.width) for p in passes(mask, width)
            ):
                return None
        return parts

    def log_probs(self, model: Any, ids: Tensor, mask: Tensor, wanted: Tensor, **options: Any) -> Any:
        """Return what `plain` would for the completion tokens that `wanted` marks, by a tree if that pays."""
        self.attention.close()  # the pass before this one is over
        width = wanted.shape[1]
        if options.get("compute_aux_loss") or options.get("sampling_mask") is not None:
            return self._plain(model, ids, mask, width, **options)
        tree = self._tree(ids, mask, width)
        if not tree:
            log_probs, entropies, _ = self._plain(model, ids, mask, width, **options)
            return log_probs * wanted, entropies, None
        self.attention.enter_context(tree_kernels(model, self._lean))
        with self._trainer.accelerator.autocast():
            log_probs, entropies = tree.log_probs(model, wanted)
        return log_probs, entropies if options.get("compute_entropy") else None, None

    def is_exact(self) -> bool:
        """Return whether a tree gives this model's plain log-probabilities. It is tried once."""
        model, accelerator = self._trainer.model, self._trainer.accelerator
        ids = probe_rows(model)[[0, 1, 0]].to(accelerator.device)
        mask, width = torch.ones_like(ids), _PROBE_COMPLETION
        mask[-1, 0] = 0  # a model that counts padding as positions must not differ between the paths

        def by_tree(lean: bool) -> Tensor:
            with tree_kernels(model, lean):
                return Tree.of(model, ids, mask, width, _PROBE_BLOCK).log_probs(model, mask[:, -width:])[0]

        def plain() -> Any:
            return self._plain(model, ids, mask, width)[0]

        with accelerator.autocast():
            if self._lean and agrees(model, "lean_forward in the loss", partial(by_tree, True), plain):
                return True
            self._lean = False
            return agrees(model, "shared_prompt", partial(by_tree, False), plain)

    def _tree(self, ids: Tensor, mask: Tensor, width: int) -> Tree | None:
        return Tree.if_it_pays(self._trainer.model, ids, mask, width, self._lean) if self.is_exact() else None


def _flat_groups_last(batch: Batch, size: int) -> Batch:
    """Return the batch with the groups that have an advantage first, so that they fill few micro-batches."""
    groups = torch.arange(len(batch["advantages"]), device="cpu").view(-1, size)
    is_flat = (batch["advantages"].cpu()[groups] == 0).all(1)
    order = torch.cat([groups[~is_flat], groups[is_flat]]).flatten()
    return {name: rows[order] if rows is not None and rows.ndim else rows for name, rows in batch.items()}
