"""Times ablate's beam search against transformers' `generate` with `prefix_allowed_tokens_fn`.

    python benchmarks/beam_speed.py MODEL [task.folder=DIR task.category=NAME ...] [--users 2000]

MODEL is a folder with a whole model that has the SID tokens, such as a run's `final/`. Both sides get the
same model, prompts, batch size and threads, and take turns batch by batch so that both meet the same load.
"""

import argparse
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch
from transformers import GenerationConfig

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.tasks.loading import build_task

TIED = 1e-4  # log-probabilities this close differ by rounding alone


class Stock:
    """The usual way, with each prefix's followers looked up in a dictionary."""

    def __init__(self, model, sequences, beams):
        self._model, self._end, self._beams = model, sequences[0][-1], beams
        followers = defaultdict(set)
        for ids in sequences:
            for depth, token in enumerate(ids):
                followers[tuple(ids[:depth])].add(token)
        self._followers = {prefix: sorted(tokens) for prefix, tokens in followers.items()}
        self._config = GenerationConfig(
            num_beams=beams,
            num_return_sequences=beams,
            length_penalty=0.0,
            max_new_tokens=max(map(len, sequences)),
            eos_token_id=self._end,
            pad_token_id=self._end,
        )

    def rank(self, prompts):
        longest, device = max(map(len, prompts)), self._model.device
        found = self._model.generate(
            torch.tensor([[self._end] * (longest - len(p)) + p for p in prompts], device=device),
            attention_mask=torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts]).to(
                device
            ),
            generation_config=self._config,
            prefix_allowed_tokens_fn=lambda _, ids: self._followers.get(
                tuple(ids[longest:].tolist()), [self._end]
            ),
        )
        return found[:, longest:].view(len(prompts), self._beams, -1).tolist()


def agreement(beams, stock):
    if [beam.ids for beam in beams] == stock:
        return "the same ranking"
    scores = {tuple(beam.ids): beam.log_probability for beam in beams}
    theirs = [scores.get(tuple(ids), float("inf")) for ids in stock]
    tied = all(abs(beam.log_probability - score) < TIED for beam, score in zip(beams, theirs, strict=True))
    return f"the same but for ties within {TIED}" if tied else "another ranking"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--users", type=int, default=2000)
    arguments = parser.parse_args()
    composer = Composer(Path.cwd())
    config = composer.config(single_changes(["task=recommend", *arguments.overrides], composer.groups))
    torch.set_num_threads(config.train.cpu_threads)
    task, machine = build_task(config.task), Machine.choose(config.train)
    policy, size = Policy(arguments.model, None, config), config.eval.batch_size
    model, codec = policy.load_model(machine.dtype).to(machine.device), policy.load_codec()
    rows = task.rows(config.task.eval_data, "test")[: arguments.users]
    prompts, end = (
        [codec.prompt_ids(task.prompt(row)) for row in rows],
        codec.closing_id(task.prompt(rows[0])),
    )

    ours = local_backend(task, "test", model, codec, {}, size, fast=())
    stock = Stock(model, [[*codec.encode(text), end] for text in task.choices.texts], task.choices.eval_beams)
    sides = {"ablate": lambda batch: ours.rank(batch, 1, end), "generate": stock.rank}
    wall, cpu, verdicts = Counter(), Counter(), Counter()
    for first in range(0, len(prompts), size):
        results = []
        for name, rank in sides.items():
            began = time.perf_counter(), time.process_time()
            results.append(rank(prompts[first : first + size]))
            wall[name] += time.perf_counter() - began[0]
            cpu[name] += time.process_time() - began[1]
        verdicts.update(map(agreement, *results))

    print(f"{len(rows)} users, {len(task.choices.texts)} SIDs, {task.choices.eval_beams} beams, batch {size}")
    print(
        f"{machine.describe()['hardware']}, {torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}"
    )
    for name in sides:
        print(f"{name:<9}{wall[name]:7.1f} s wall {cpu[name]:7.1f} s CPU")
    print(f"{wall['generate'] / wall['ablate']:.1f} times as fast")
    for verdict, users in verdicts.most_common():
        print(f"{users} users: {verdict}")
    return int("another ranking" in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
