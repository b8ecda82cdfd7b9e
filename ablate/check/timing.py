"""Times a few training steps and an evaluation batch, without TRL, whose import alone would take longer."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

from ablate.check.needs import sampling_of
from ablate.check.records import Pace
from ablate.check.sampling import some_rows
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.fast_paths import obstacle, reach
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.config import Config
from ablate.store.files import json_line, sync
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode
from ablate.trainers.batches import ROLLOUT_ROWS_PER_MICRO_BATCH, default_micro_batch
from ablate.trainers.token_tree import Tree

STEPS = 5
ENOUGH_SECONDS = 3.0  # no further step is begun after this long
MOST_BYTES_WRITTEN = 32 << 20

T = TypeVar("T")


def measure_pace(config: Config, task: Task, policy: Policy, imports: float, folder: Path) -> Pace:
    """Return how long each part of a run takes here. `imports` is the seconds that torch took to import."""
    train, machine = config.train, Machine.choose(config.train)
    (model, codec), loading = _timed(lambda: (_trainable(config, policy, machine), policy.load_codec()))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # the policy stays as it is
    micro_batch = train.micro_batch or default_micro_batch(config, train.completions_per_step)
    size = ROLLOUT_ROWS_PER_MICRO_BATCH * micro_batch
    backend = local_backend(task, "train", model, codec, sampling_of(config), size, machine.fast)
    questions = max(1, config.eval.batch_size // config.eval.samples)
    rows = some_rows(task.rows(config.task.data, "train"), max(questions, STEPS * train.prompts_per_step))

    def step(first: int) -> tuple[float, float]:
        batch = rows[first : first + train.prompts_per_step]
        with torch.autocast(machine.device, machine.dtype, enabled=machine.precision != "fp32"):
            episodes, playing = _timed(lambda: play(task, batch, train.num_generations, backend, codec))
            parts = [episodes[start : start + micro_batch] for start in range(0, len(episodes), micro_batch)]
            tree = "shared_prompt" in machine.fast
            return playing, _timed(lambda: _update(config, model, optimizer, parts, tree))[1]

    steps: list[tuple[float, float]] = []
    while len(steps) < STEPS and sum(map(sum, steps)) < ENOUGH_SECONDS:
        steps.append(step(len(steps) * train.prompts_per_step))
    steps = steps[1:] or steps  # the first one warms up

    decoding = config.eval.model_dump(include={"temperature", "top_p", "top_k"})
    decoder = local_backend(
        task, "test", model.to(machine.dtype), codec, decoding, config.eval.batch_size, machine.fast
    )
    answers, answering = _timed(lambda: play(task, rows[:questions], config.eval.samples, decoder, codec))
    traces = ([e.prompt, list(map(asdict, e.turns)), task.trace(e)] for e in answers)
    weight_bytes = 4 * sum(parameter.numel() for parameter in trained)
    return Pace(
        on_gpu=machine.device == "cuda",
        imports=imports,
        loading=loading,
        rollouts=fmean(playing for playing, _ in steps),
        update=fmean(updating for _, updating in steps),
        question=answering / questions,
        seconds_per_byte=_writing(folder, min(3 * weight_bytes, MOST_BYTES_WRITTEN)),
        weight_bytes=weight_bytes,
        tokenizer_bytes=sum(file.stat().st_size for file in policy.base.glob("tokenizer*")),
        trace_bytes=sum(map(len, map(json_line, traces))) // len(answers),
    )


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def _trainable(config: Config, policy: Policy, machine: Machine) -> Any:
    lora, trl = config.model.lora, config.train.trl
    model = policy.load_model(machine.dtype if lora or policy.adapter else torch.float32, trainable=True)
    if trl.get("activation_checkpointing", trl.get("gradient_checkpointing", not config.model.scratch)):
        model.activation_checkpointing_enable()
    if lora:
        from peft import LoraConfig, get_peft_model

        targets = lora.targets or "all-linear"
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=lora.rank, target_modules=targets))
    machine.prepare(model)
    return model.to(machine.device).train()


def _update(config: Config, model: Any, optimizer: Any, parts: list[list[Episode]], tree: bool) -> None:
    for part in parts:
        inputs = _shaped_like(part, model, tree)
        if config.train.trl.get("beta"):
            with torch.no_grad():  # the reference model's pass
                model(**inputs).logits.logsumexp(-1)
        model(**inputs).logits.logsumexp(-1).mean().backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _shaped_like(episodes: Sequence[Episode], model: Any, tree: bool) -> dict[str, Any]:
    """Return inputs that cost what the loss's pass over these episodes does. Only their shape matters."""
    prompts = pad_sequence([torch.tensor(e.prompt_ids) for e in episodes], True, -1, padding_side="left")
    completions = pad_sequence([torch.tensor(e.completion_ids) for e in episodes], True, -1)
    ids, text_config = torch.cat([prompts, completions], dim=1), model.config.get_text_config()
    rows, width = ids.shape
    mask = ids >= 0
    shares = tree and width <= reach(model) and not obstacle(text_config)
    shared = Tree.of(ids, mask, completions.shape[1], text_config.hidden_size) if shares else None
    if shared:
        rows, width = len(shared.lanes), shared.width
        mask = torch.ones(rows, 1, width, width, dtype=torch.bool).tril()
    scored = {(*e.prompt_ids, *e.completion_ids): sum(e.model_mask) for e in episodes}
    return {
        "input_ids": ids.clamp(min=0).flatten()[: rows * width].view(rows, width).to(model.device),
        "attention_mask": mask.to(model.device),
        "position_ids": torch.arange(width, device=model.device).expand(rows, -1) % ids.shape[1],
        "logits_to_keep": math.ceil(sum(scored.values()) / rows),
        "use_cache": False,
    }


def _writing(folder: Path, size: int) -> float:
    """Return the seconds that writing one byte takes on the store's own disk."""
    content = os.urandom(size)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        began = time.perf_counter()
        Path(file.name).write_bytes(content)
        sync(Path(file.name))
        return (time.perf_counter() - began) / size
