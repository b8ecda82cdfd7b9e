"""Tells how near the phases of the `reasoning` workload come to what this CPU can do.

    python -m benchmarks.limits [--workload no_flat_group] [--gsm8k FOLDER] [KEY=VALUE ...]

It trains once in this process, and measures the peaks of fp32 matrix products and of reading memory.
Only the work that no implementation could avoid counts: a prompt once for its group, no padding, no
recomputation, and no loss for a flat group.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch

from ablate.planning.planner import plan_study, save
from ablate.planning.sweep import Request
from ablate.trainers.trl.grpo import EpisodeTrainer
from benchmarks.sweep.data import GSM8K, why_no_gsm8k, write_word_problems
from benchmarks.sweep.sides import last_of_each, workloads
from tests.jobs import execute

NUMBER_BYTES = 4


@dataclass(frozen=True)
class Sizes:
    """How many numbers the parts of a model with a LoRA adapter have."""

    layers: int  # the frozen matrices of all layers
    adapter: int
    head: int
    queries: int  # of one token in all layers
    cache: int  # the keys and values of one token in all layers

    @classmethod
    def of(cls, model: Any) -> Self:
        matrices = [(name, p.numel()) for name, p in model.named_parameters() if p.ndim == 2]
        config = model.config
        per_head = config.num_hidden_layers * config.head_dim
        return cls(
            layers=sum(size for name, size in matrices if ".layers." in name and "lora_" not in name),
            adapter=sum(size for name, size in matrices if "lora_" in name),
            head=config.vocab_size * config.hidden_size,
            queries=per_head * config.num_attention_heads,
            cache=2 * per_head * config.num_key_value_heads,
        )


@dataclass(frozen=True)
class Group:
    """The tokens of one prompt and of each of its completions."""

    prompt: int
    completions: Sequence[int]
    is_flat: bool

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.completions)

    @property
    def attended(self) -> int:
        """How many pairs of a query and a key its tokens make."""
        own = sum(length * self.prompt + _triangle(length) for length in self.completions)
        return _triangle(self.prompt) + own


@dataclass
class Work:
    """What a run's steps had to compute, and how long each phase took."""

    sizes: Sizes
    steps: list[list[Group]] = field(default_factory=list)
    rollout_seconds: float = 0
    loss_seconds: float = 0

    @property
    def groups(self) -> list[Group]:
        return [group for step in self.steps for group in step]

    def loss_flops(self) -> int:
        """A frozen matrix takes one product forward and one backward. A trained one takes two backward."""
        sizes = self.sizes
        return sum(
            (4 * sizes.layers + 6 * sizes.adapter) * group.tokens
            + 4 * sizes.head * sum(group.completions)
            + 12 * sizes.queries * group.attended
            for group in self.groups
            if not group.is_flat
        )

    def decoding_flops(self) -> int:
        """With the adapter merged into the weights."""
        sizes = self.sizes
        return sum(
            2 * sizes.layers * group.tokens
            + 2 * sizes.head * sum(group.completions)
            + 4 * sizes.queries * group.attended
            for group in self.groups
        )

    def decoding_bytes(self) -> int:
        """The weights once for each token of a step's longest row, and the cache of the rows that go on."""
        passes = sum(max(max(group.completions) for group in step) for step in self.steps)
        cached = sum(
            max(group.completions) * group.prompt + sum(map(_triangle, group.completions))
            for group in self.groups
        )
        return NUMBER_BYTES * (passes * (self.sizes.layers + self.sizes.head) + cached * self.sizes.cache)


def product_peak(side: int) -> float:
    """Return the FLOPs a second of a square fp32 product, with the faster of torch's BLAS and oneDNN."""
    left, right = torch.randn(side, side), torch.randn(side, side)
    products = [lambda: left @ right]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    return 2 * side**3 / min(map(_least_seconds, products))


def reading_peak(side: int) -> float:
    """Return the bytes a second at which a square matrix is read. It should be far larger than the caches."""
    matrix, vector = torch.ones(side, side), torch.ones(side)
    return matrix.nbytes / min(map(_least_seconds, [matrix.sum, lambda: matrix @ vector]))


def train(words: Sequence[str], project: Path) -> Work:
    """Train one run, and return its work. All of a step but the rollouts counts as the loss."""
    rollouts, advantages = EpisodeTrainer.rollouts, EpisodeTrainer.rewards_and_advantages
    batches, values, seconds, sizes = [], [], [], []

    def timed_rollouts(trainer: EpisodeTrainer) -> Any:
        began = time.perf_counter()
        prompts, batch = rollouts(trainer)
        seconds.append(time.perf_counter() - began)
        batches.append([list(map(len, batch[name])) for name in ("prompt_ids", "completion_ids")])
        return prompts, batch

    def noted_advantages(trainer: EpisodeTrainer) -> Any:
        found = advantages(trainer)
        values.append(found[1])
        sizes.append(Sizes.of(trainer.model))
        return found

    study = save(plan_study(Request(last_of_each(words), project=project)))
    with patch.multiple(EpisodeTrainer, rollouts=timed_rollouts, rewards_and_advantages=noted_advantages):
        (run,) = execute(study)
    whole = sum(step["step_time"] for step in run.read_metrics())
    work = Work(sizes[0], rollout_seconds=sum(seconds), loss_seconds=whole - sum(seconds))
    size = study.plan.config_of(study.plan.runs[0]).train.num_generations
    for (prompts, completions), paid in zip(batches, values, strict=True):
        firsts = range(0, len(prompts), size)
        work.steps.append(
            [Group(prompts[n], completions[n:][:size], not any(paid[n:][:size])) for n in firsts]
        )
    return work


def report(work: Work, flops: float, bandwidth: float) -> str:
    """Return each phase's share of the peaks, which are `flops` and `bandwidth` a second."""
    groups, decoding, loss = work.groups, work.rollout_seconds, work.loss_seconds
    lengths = [length for group in groups for length in group.completions]
    read, computed = work.decoding_bytes() / bandwidth, work.decoding_flops() / flops
    lines = [
        f"Peaks on {torch.get_num_threads()} threads: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s",
        f"Work: {len(groups)} groups, {sum(group.is_flat for group in groups)} of them flat, "
        f"{sum(lengths) / len(lengths):.0f} tokens a completion",
        f"Decoding: {decoding:.1f} s, {read / decoding:.0%} of the bandwidth, "
        f"{computed / decoding:.0%} of the products' peak",
        f"Loss and update: {loss:.1f} s, {work.loss_flops() / loss / flops:.0%} of the products' peak",
        f"At the peaks, the steps would take {max(read, computed) + work.loss_flops() / flops:.1f} s "
        f"of their {decoding + loss:.1f} s",
    ]
    return "\n".join(lines)


def _triangle(count: int) -> int:
    return count * (count + 1) // 2


def _least_seconds(action: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [name for name, workload in workloads(Path()).items() if workload.config == "reasoning"]
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--workload", choices=names, default="reasoning")
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="a folder with train.jsonl and test.jsonl")
    arguments = parser.parse_args()
    missing = why_no_gsm8k(arguments.gsm8k)
    if missing:
        parser.error(missing)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        workload = workloads(Path(folder))[arguments.workload]
        workload.folder.mkdir()
        write_word_problems(arguments.gsm8k, workload.folder)
        work = train([*workload.fixed, "train.device=cpu", *arguments.overrides], Path(folder))
    print(report(work, product_peak(2048), reading_peak(16384)))  # on the threads that the run has set


if __name__ == "__main__":
    main()
