"""Routes `GRPOTrainer`'s log-probabilities through a prefix tree, where the model allows it and it pays."""

from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import split_tensor_dict

from ablate.rollout.fast_paths import probe_rows, reach, serves
from ablate.trainers.token_tree import Tree

_PROBE_COMPLETION = 5


class TreeLoss:
    """A mixin that goes before `GRPOTrainer`."""

    use_tree = False
    _in_group_order: dict[str, Any] | None = None  # the batch that `_prepare_inputs` is about to split
    _in_loss: Tensor | None = None  # the tokens of the present micro-batch that count

    def _prepare_inputs(self: Any, placeholders: Any) -> Any:
        """TRL scatters a group over the micro-batches of a step, which leaves a tree little to share."""
        inputs = super()._prepare_inputs(placeholders)  # type: ignore[misc]
        batch, self._in_group_order = self._in_group_order, None
        parts = self.args.steps_per_generation
        # These are computed within a micro-batch, so the gradient would depend on what it holds.
        uses_entropy = self.top_entropy_quantile < 1 or self.args.entropy_coef or self.use_adaptive_entropy
        if batch is None or parts == 1 or uses_entropy or self.aux_loss_enabled or self.loss_type == "bnpo":
            return inputs
        regrouped = split_tensor_dict(batch, parts)
        if not all(self._tree(*_joined(part), part["completion_ids"].shape[1]) for part in regrouped):
            return inputs
        self._buffered_inputs = regrouped
        return regrouped[self._step % parts]

    def _compute_loss(self: Any, model: Any, inputs: dict[str, Any]) -> Any:
        self._in_loss = inputs["completion_mask"] * inputs["tool_mask"]
        # A tree gives 0 for the environment's tokens. Beside their real figures, a ratio could overflow.
        earlier = ("old_per_token_logps", "ref_per_token_logps") if self.use_tree else ()
        inputs = inputs | {name: inputs[name] * self._in_loss for name in earlier if name in inputs}
        try:
            return super()._compute_loss(model, inputs)  # type: ignore[misc]
        finally:
            self._in_loss = None

    def _get_per_token_logps_and_entropies(
        self: Any,
        model: Any,
        ids: Tensor,
        mask: Tensor,
        width: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        plain = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
        if not self.use_tree or options.get("compute_aux_loss") or options.get("sampling_mask") is not None:
            return plain(model, ids, mask, width, batch_size, **options)  # type: ignore[no-any-return]
        wanted = mask[:, -width:] if self._in_loss is None else self._in_loss
        found = []
        for rows, real, marks in zip(
            *(t.split(batch_size or len(ids)) for t in (ids, mask, wanted)), strict=True
        ):
            if tree := self._tree(rows, real, width):
                with self.accelerator.autocast():
                    found.append(tree.log_probs(model, marks))
            else:
                log_probs, entropies, _ = plain(model, rows, real, width, **options)
                found.append((log_probs * marks, entropies))
        log_probs, entropies = zip(*found, strict=True)
        return torch.cat(log_probs), torch.cat(entropies) if options.get("compute_entropy") else None, None

    def _tree(self: Any, ids: Tensor, mask: Tensor, width: int) -> Tree | None:
        if not (self.use_tree and self._tree_is_right()) or ids.shape[1] > reach(self.model):
            return None
        return Tree.of(ids, mask, width, self.model.config.get_text_config().hidden_size)

    def _tree_is_right(self: Any) -> bool:
        ids = probe_rows(self.model)[[0, 1, 0]].to(self.accelerator.device)
        mask, width = torch.ones_like(ids), _PROBE_COMPLETION
        mask[-1, 0] = 0  # a model that counts padding as positions must not differ between the paths
        plain = super()._get_per_token_logps_and_entropies  # type: ignore[misc]

        def by_tree() -> Tensor:
            tree = Tree.of(ids, mask, width, None)
            assert tree
            return tree.log_probs(self.model, mask[:, -width:])[0]

        with self.accelerator.autocast():
            return serves(
                self.model, "shared_prompt", by_tree, lambda: plain(self.model, ids, mask, width)[0]
            )


def _joined(batch: dict[str, Any]) -> list[Tensor]:
    return [torch.cat([batch[f"prompt_{n}"], batch[f"completion_{n}"]], dim=1) for n in ("ids", "mask")]
