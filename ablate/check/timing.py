"""Times a few training steps and an evaluation batch, with the trainer's passes but without its loop."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
from peft import get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import add_fused_lm_head

from ablate.check.needs import sampling_of
from ablate.check.records import Pace
from ablate.check.sampling import some_rows
from ablate.rollout.backends.base import Backend, Ranker, unwrapped
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.codec import Codec
from ablate.rollout.fast_paths import obstacle
from ablate.rollout.loop import play
from ablate.rollout.player import Player
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.rollout.vllm.hosted import ROWS, stop_host
from ablate.spec.config import Config
from ablate.store.files import json_line, sync
from ablate.store.jobs import JobRecord
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode
from ablate.trainers import batches, recomputation
from ablate.trainers.lean_layers import has_lean_layers
from ablate.trainers.model_setup import load_trainable, needed_and_available, new_adapter
from ablate.trainers.passes import split
from ablate.trainers.token_tree import IGNORED, Tree, tree_kernels
from ablate.trainers.trl.compat import labelled_positions_only, one_pass_head

STEPS = 5
ENOUGH_SECONDS = 1.5  # of rollouts, and of updates; no further one is begun after this long
MOST_BYTES_WRITTEN = 32 << 20

T = TypeVar("T")


class _Generated(NamedTuple):
    steps: list[tuple[list[Episode], float]]  # each batch of rollouts, and its seconds
    answers: list[Episode]
    question: float  # seconds
    engine_start: float = 0.0


def measure_pace(
    config: Config,
    task: Task,
    policy: Policy,
    imports: float,
    folder: Path,
    longest_prompt: int | None = None,
    loss_bytes: Mapping[str, int] | None = None,
) -> Pace:
    """Return how long each part of a run takes here. `imports` is the seconds that torch took to import."""
    machine, (codec, reading) = Machine.choose(config.train), _timed(policy.load_codec)
    generated = _by_vllm(task, policy, codec, folder, longest_prompt)
    model, loading = _timed(lambda: _as_in_training(config, policy, machine, loss_bytes or {}))

    def backend(split: str, sampling: dict[str, Any]) -> Backend | Ranker:
        size = batches.rollout_rows(config) if split == "train" else config.eval.batch_size
        return local_backend(task, split, model, codec, sampling, size, machine.fast)

    with _autocast(machine):
        generated = generated or _generate(config, task, codec, backend, config.eval.batch_size)
    update = _Update(config, policy, model, machine)
    updates = _for_a_while(partial(update, episodes) for episodes, _ in generated.steps)
    traces = ([e.prompt, list(map(asdict, e.turns)), task.trace(e)] for e in generated.answers)
    weight_bytes = 4 * sum(parameter.numel() for parameter in update.trained)
    return Pace(
        on_gpu=machine.device == "cuda",
        imports=imports,
        loading=reading + loading,
        engine_start=generated.engine_start,
        rollouts=_warm_mean(generated.steps),
        update=_warm_mean(updates),
        question=generated.question,
        seconds_per_byte=_writing(folder, min(3 * weight_bytes, MOST_BYTES_WRITTEN)),
        weight_bytes=weight_bytes,
        tokenizer_bytes=sum(file.stat().st_size for file in policy.base.glob("tokenizer*")),
        trace_bytes=sum(map(len, map(json_line, traces))) // len(generated.answers),
    )


def _by_vllm(
    task: Task, policy: Policy, codec: Codec, folder: Path, longest_prompt: int | None
) -> _Generated | None:
    """Time generation by a new engine, if the run would use one. It ends before the loss needs the memory."""
    stop_host()
    with closing(Player(folder)) as player:

        def backend(split: str, sampling: dict[str, Any]) -> Any:
            return player.hosted(task, split, policy, codec, sampling, longest_prompt)

        is_used, starting = _timed(lambda: backend("train", {}) and backend("test", {}))
        generated = _generate(policy.config, task, codec, backend, ROWS) if is_used else None
    stop_host()
    return generated and generated._replace(engine_start=starting)


def _generate(
    config: Config, task: Task, codec: Codec, backend: Callable[..., Backend | Ranker], episodes_at_once: int
) -> _Generated:
    """Time a few batches of rollouts, and one of an evaluation."""
    size, samples = config.train.prompts_per_step, config.eval.samples
    questions = max(1, episodes_at_once // samples)
    rows = some_rows(task.rows(config.task.data, "train"), max(questions, STEPS * size))
    sampler, group = backend("train", sampling_of(config)), config.train.num_generations
    steps = _for_a_while(
        partial(play, task, rows[first : first + size], group, sampler, codec)
        for first in range(0, STEPS * size, size)
    )
    decoder = backend("test", config.eval.model_dump(include={"temperature", "top_p", "top_k"}))
    answers, answering = _timed(lambda: play(task, rows[:questions], samples, decoder, codec))
    return _Generated(steps, answers, answering / questions)


def _for_a_while(works: Iterable[Callable[[], T]]) -> list[tuple[T, float]]:
    """Return the result and the seconds of one work after the other, until there are enough to go by."""
    timed = []
    for work in works:
        timed.append(_timed(work))
        if sum(seconds for _, seconds in timed) >= ENOUGH_SECONDS:
            break
    return timed


def _warm_mean(timed: Sequence[tuple[Any, float]]) -> float:
    return fmean(seconds for _, seconds in timed[1:] or timed)  # the first one warms up


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def _as_in_training(config: Config, policy: Policy, machine: Machine, loss_bytes: Mapping[str, int]) -> Any:
    """Return the start policy with what TRL's trainer would add to it."""
    model = load_trainable(config, policy, machine)
    memory = needed_and_available(config, loss_bytes, machine, torch.get_num_threads())
    if recomputation.recomputes(config, JobRecord(), {}, *memory):
        model.activation_checkpointing_enable()
    bare = unwrapped(model)
    add_fused_lm_head(bare, outputs=("log_probs", "entropy"))
    if config.model.lora:
        model = get_peft_model(model, new_adapter(config))
    machine.prepare(model)
    return model.to(machine.device).train()


class _Update:
    """Takes the passes that the loss would take over a step's episodes, and a step of the optimizer."""

    def __init__(self, config: Config, policy: Policy, model: Any, machine: Machine) -> None:
        self._config, self._model, self._machine = config, model, machine
        self._tokens = batches.tokens_per_pass(config, batches.has_router_loss(policy.base))
        self._shares_prompts = "shared_prompt" in machine.fast and not obstacle(model)
        self._lean = "lean_forward" in machine.fast and machine.precision == "fp32" and has_lean_layers(model)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)  # the policy stays as it is

    def __call__(self, episodes: Sequence[Episode]) -> None:
        size = batches.planned_micro_batch(self._config)
        is_fast = "labelled_head" in self._machine.fast
        with (
            labelled_positions_only() if is_fast else nullcontext(),
            one_pass_head() if is_fast else nullcontext(),
        ):
            for first in range(0, len(episodes), size):
                ids, mask, wanted = _padded(episodes[first : first + size], self._model.device)
                for part in split(mask, wanted.shape[1], self._tokens):
                    self._pass(part.whole_rows(ids), part.whole_rows(mask), part.completions(wanted))
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _pass(self, ids: Tensor, mask: Tensor, wanted: Tensor) -> None:
        model, width, tree = self._model, wanted.shape[1], None
        if self._shares_prompts:
            tree = Tree.if_it_pays(model, ids, mask, width, self._lean)
        labels = ids.masked_fill(mask == 0, IGNORED)
        labels[:, :-width] = IGNORED

        def log_probs() -> Any:
            with _autocast(self._machine):
                if tree:
                    return tree.log_probs(model, wanted)[0]
                return model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True).log_probs

        with tree_kernels(model, self._lean) if tree else nullcontext():
            if self._config.train.trl.get("beta"):
                with torch.no_grad():  # the reference model's pass
                    log_probs()
            log_probs().mean().backward()


def _autocast(machine: Machine) -> torch.autocast:
    return torch.autocast(machine.device, machine.dtype, enabled=machine.precision != "fp32")


def _padded(episodes: Sequence[Episode], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the episodes' tokens as TRL pads them, which are real, and which of a completion have a loss."""

    def padded(rows: Iterable[list[int]], side: str) -> Tensor:
        return pad_sequence([torch.tensor(row, device=device) for row in rows], True, -1, padding_side=side)

    prompts = padded((episode.prompt_ids for episode in episodes), "left")
    ids = torch.cat([prompts, padded((episode.completion_ids for episode in episodes), "right")], dim=1)
    wanted = padded((episode.model_mask for episode in episodes), "right")
    return ids.clamp(min=0), (ids >= 0).long(), wanted.clamp(min=0)


def _writing(folder: Path, size: int) -> float:
    """Return the seconds that writing one byte takes on the store's own disk."""
    content = os.urandom(size)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        began = time.perf_counter()
        Path(file.name).write_bytes(content)
        sync(Path(file.name))
        return (time.perf_counter() - began) / size
