"""Takes TRL's loss over a micro-batch in several passes, which hold only the rows that have a gradient.

After each forward pass, TRL's loss is taken over the whole micro-batch, with constants in all other rows. It
is a sum over rows, so its gradient is this pass's share, however a loss type divides it. At the last pass all
rows that count are known, so the value is that of the unsplit loss. The logged figures are those of the rows
that were computed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from ablate.trainers.passes import Pass, split
from ablate.trainers.trl.compat import Batch
from ablate.trainers.trl.tree_loss import TreeLoss, rows_of

Found = tuple[Tensor, Tensor | None, Tensor | None]  # log-probabilities, entropies, and a router's loss
Loss = Callable[[Any, Batch], Tensor]
ROWS_IN_LOSS = "frac_rows_in_loss"


@dataclass
class _Progress:
    """How far the loss of a micro-batch has come."""

    wanted: Tensor  # the tokens that count
    rows: Tensor  # the numbers of the rows that are computed
    present: Pass | None = None  # of those rows; None for an idle pass
    earlier: list[Found] = field(default_factory=list)


class SplitLoss:
    """`plain` is TRL's own function for log-probabilities, and `tokens` the most that a pass holds.

    With `skips`, rows without a gradient are left out, unless a term of the loss reads all rows.
    """

    def __init__(
        self,
        trainer: Any,
        plain: Callable[..., Found],
        tree: TreeLoss | None,
        tokens: int | None,
        skips: bool,
    ) -> None:
        self._trainer, self._plain, self._tree, self._tokens = trainer, plain, tree, tokens
        steps_in_backward = trainer.args.optim in ("lomo", "adalomo")
        self._skips = skips and not (trainer.reads_entropy or trainer.aux_loss_enabled or steps_in_backward)
        self._progress: _Progress | None = None
        self._known: Found | None = None  # what `log_probs` returns in place of computing it
        self._needed_in_batch = torch.empty(0, dtype=torch.bool, device="cpu")

    def own_passes(self, mask: Tensor, width: int, at_least: int = 1) -> list[Pass]:
        """Return the passes of a micro-batch, without regard to other processes."""
        return split(mask, width, self._tokens, at_least, self._trainer.args.pad_to_multiple_of or 1)

    def needed(self, advantages: Tensor, has_loss: Tensor) -> Tensor:
        """Return which rows must be computed. `has_loss` marks those with a token that counts."""
        if not self._skips:
            return torch.ones_like(has_loss)
        return has_loss if self._trainer.beta else has_loss & (advantages != 0)

    def begin_batch(self, advantages: Tensor, has_loss: Tensor) -> None:
        """Note which rows the old policy and the reference have to score."""
        self._needed_in_batch = self.needed(advantages, has_loss)

    def loss(self, model: Any, inputs: Batch, trl_loss: Loss) -> Tensor:
        """Return a micro-batch's loss. The backward passes of all passes but the last are done by then."""
        wanted = inputs["completion_mask"] * inputs["tool_mask"]
        needed = self.needed(inputs["advantages"], wanted.bool().any(1))
        # What is not computed is 0. Beside the real figures of other policies, that could overflow a ratio.
        computed = needed[:, None] & wanted.bool() if self._tree else needed[:, None]
        names = inputs.keys() & {"old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"}
        inputs = inputs | {name: inputs[name].masked_fill(~computed, 0) for name in names}
        progress, share = _Progress(wanted, needed.nonzero()[:, 0]), 1.0
        if self._skips:
            share = float(self._trainer.accelerator.gather(needed.float()).mean())
            self._trainer.add_to_log({ROWS_IN_LOSS: share})
        if share == 1:
            return self._in_passes(model, inputs, trl_loss, progress)
        with self._trainer.unlogged() as logged:
            loss = self._in_passes(model, inputs, trl_loss, progress)
        if share:
            self._log_rows(model, inputs, trl_loss, needed, progress)
        else:
            self._trainer.add_to_log(dict.fromkeys(logged, torch.nan))
        return loss

    def log_probs(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, batch_size: int | None = None, **options: Any
    ) -> Found:
        """Return what `plain` would in the rows that are needed. Within `loss`, one pass is computed."""
        if self._known:
            return self._known
        progress = self._progress
        if progress:
            rows, wanted = progress.rows, progress.wanted
            found = self._forward(model, ids, mask, wanted, rows, progress.present, options)
            so_far = _joined([*progress.earlier, found], rows, wanted)
            log_probs, entropies, _ = found
            assert entropies is not None, "the loss always asks for them"
            progress.earlier.append((log_probs.detach(), entropies.detach(), None))
            return so_far
        size, wanted = batch_size or len(ids), mask[:, -width:]
        rows, parts = self._needed_in_batch.nonzero()[:, 0].to(ids.device), []
        for first in range(0, len(ids), size):  # as often in every process
            some = rows[first : first + size]
            for part in self._agreed_passes(mask[some], width):
                parts.append(self._forward(model, ids, mask, wanted, some, part, options))
        return _joined(parts, rows, wanted)

    def _in_passes(self, model: Any, inputs: Batch, trl_loss: Loss, progress: _Progress) -> Tensor:
        _, mask, width = rows_of(inputs)
        passes = self._agreed_passes(mask[progress.rows], width)
        if not passes and not self._step_lacks_gradient():
            with self._knowing(_joined([], progress.rows, progress.wanted)):
                return trl_loss(model, inputs).requires_grad_()
        *earlier, last = passes or [None]
        self._progress = progress
        options = {"scale_wrt_gas": False} if self._trainer.is_deepspeed_enabled else {}  # as the trainer's
        try:
            for progress.present in earlier:
                with self._accumulating(model), self._trainer.unlogged():
                    self._trainer.accelerator.backward(trl_loss(model, inputs), **options)
            progress.present = last
            return trl_loss(model, inputs)
        finally:
            self._progress = None

    def _step_lacks_gradient(self) -> bool:
        """Return whether the optimizer comes next and would skip every weight, momentum and decay too."""
        weights = self._trainer.model.parameters()
        return self._trainer.accelerator.sync_gradients and all(weight.grad is None for weight in weights)

    def _log_rows(
        self, model: Any, inputs: Batch, trl_loss: Loss, needed: Tensor, progress: _Progress
    ) -> None:
        """Let TRL log its figures of the computed rows. Each process takes all: some may have none."""
        accelerator = self._trainer.accelerator
        kept = accelerator.gather(needed.long()).bool()

        def of_all(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.ndim:
                return value
            padded = accelerator.pad_across_processes(value, dim=1) if value.ndim > 1 else value
            return accelerator.gather(padded.contiguous())[kept]

        log_probs, entropies, _ = _joined(progress.earlier, progress.rows, progress.wanted)
        with torch.no_grad(), self._knowing((of_all(log_probs), of_all(entropies), None)):
            trl_loss(model, {name: of_all(inputs[name]) for name in sorted(inputs)})

    def _agreed_passes(self, mask: Tensor, width: int) -> list[Pass | None]:
        """Return as many passes as any process needs, since they exchange weights and figures in each.

        A process with too few rows takes idle passes.
        """
        accelerator = self._trainer.accelerator
        own = self.own_passes(mask, width) if len(mask) else []
        if accelerator.num_processes == 1 and not self._trainer.is_deepspeed_enabled:
            return [*own]
        count = max(1, int(accelerator.gather(torch.tensor([len(own)], device=mask.device)).max()))
        own = self.own_passes(mask, width, at_least=min(count, len(mask))) if own else []
        return [*own, *[None] * (count - len(own))]

    def _forward(
        self,
        model: Any,
        ids: Tensor,
        mask: Tensor,
        wanted: Tensor,
        rows: Tensor,
        part: Pass | None,
        options: dict[str, Any],
    ) -> Found:
        """Return the figures of one pass over some of `rows`, in all the columns of `wanted`.

        An idle pass reads one token and returns no row, so its backward pass gives each weight a zero.
        """
        kept = None
        if part is None:
            middle = ids.shape[1] - wanted.shape[1]
            part, rows, kept = Pass(slice(1), slice(middle - 1, middle + 1), 1), rows.new_zeros(1), 0
        inputs = model, part.whole_rows(ids[rows]), part.whole_rows(mask[rows])
        if options.get("sampling_mask") is not None:
            options = options | {"sampling_mask": part.completions(options["sampling_mask"][rows])}
        if self._tree:
            found = self._tree.log_probs(*inputs, part.completions(wanted[rows]), **options)
        else:
            found = self._plain(*inputs, part.width, **options)
        (log_probs, entropies, router_loss), trimmed = found, (0, wanted.shape[1] - part.width)
        entropies = None if entropies is None else pad(entropies[:kept], trimmed)
        return pad(log_probs[:kept], trimmed), entropies, router_loss

    @contextmanager
    def _knowing(self, found: Found) -> Iterator[None]:
        self._known = found
        try:
            yield
        finally:
            self._known = None

    @contextmanager
    def _accumulating(self, model: Any) -> Iterator[None]:
        """Let a backward pass only add to the gradient: DDP would average it, and DeepSpeed take a step."""
        accelerator = self._trainer.accelerator
        with (
            patch.object(accelerator.gradient_state, "sync_gradients", False),
            nullcontext() if self._trainer.is_deepspeed_enabled else accelerator.no_sync(model),
        ):
            yield


def _joined(parts: list[Found], rows: Tensor, wanted: Tensor) -> Found:
    """Return the passes' figures in the first of `rows`, and zeros in all other rows of `wanted`."""
    zeros = torch.zeros_like(wanted, dtype=torch.float32)
    if not parts:
        return zeros, zeros, None

    def join(tensors: Any) -> Tensor:
        known = torch.cat(tensors)
        return zeros.to(known.dtype).index_copy(0, rows[: len(known)], known)

    log_probs, entropies, router_losses = zip(*parts, strict=True)
    return join(log_probs), None if entropies[0] is None else join(entropies), router_losses[-1]
