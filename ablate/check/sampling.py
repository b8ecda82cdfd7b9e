"""Samples groups from the start policy as the trainer would, and plays the shortcuts on the same rows."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from ablate.check.needs import sampling_of
from ablate.check.rollouts import Chosen, Rollouts
from ablate.check.shortcuts import play_shortcut
from ablate.rewards.order import data_order
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.config import Config
from ablate.spec.errors import one_line
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.store.jobs import JobFolder, ProgressClock
from ablate.tasks.base import Task
from ablate.tasks.components.arguments import column_names, trl_completion
from ablate.tasks.episode import Episode
from ablate.trainers.batches import DEFAULT_MICRO_BATCH, ROLLOUT_ROWS_PER_MICRO_BATCH

EPISODES_OF_TINY_MODELS = 256  # at once


def some_rows(rows: Sequence[Row], count: int) -> list[Row]:
    """The same for every seed and curriculum."""
    return [rows[number] for number in data_order(len(rows), count, seed=0)]


def sample(config: Config, task: Task, policy: Policy, groups: int, folder: JobFolder) -> Rollouts:
    machine, size = Machine.choose(config.train), config.train.num_generations
    model, codec = policy.load_model(machine.dtype).to(machine.device), policy.load_codec()
    machine.prepare(model)
    all_rows = task.rows(config.task.data, "train")
    rows = some_rows(all_rows, groups)
    at_once = ROLLOUT_ROWS_PER_MICRO_BATCH * (config.train.micro_batch or DEFAULT_MICRO_BATCH)
    at_once = EPISODES_OF_TINY_MODELS if config.model.scratch else at_once
    backend = local_backend(task, "train", model, codec, sampling_of(config), at_once, machine.fast)

    def chosen(episode: Episode) -> Chosen:
        completion = trl_completion(episode, codec.tokenizer)  # scoring has no tokenizer
        episode.messages = None if isinstance(completion, str) else completion
        return episode, codec.chosen_ids(episode)

    found = Rollouts([], column_names(all_rows), len(all_rows))
    clock, stride = ProgressClock(folder, 0, groups), max(1, at_once // size)
    for first in range(0, groups, stride):
        _seed(derive_seed("check", first))
        episodes = list(map(chosen, play(task, rows[first : first + stride], size, backend, codec)))
        found.groups += [episodes[start : start + size] for start in range(0, len(episodes), size)]
        clock.reach(len(found.groups))
    for name, shortcut in task.shortcuts(all_rows).items():
        try:
            played = play_shortcut(task, shortcut, rows, codec)
        except Exception as error:
            found.crashes[name] = one_line(error)
            continue
        for episode, group in zip(played, found.groups, strict=True):
            if episode:
                beams = group[0][0].ranking
                episode.sample, episode.ranking = size - 1, beams and [*beams[:-1], episode.text]
        if any(played):
            found.shortcuts[name] = [chosen(episode) if episode else None for episode in played]
    return found


def _seed(seed: int) -> None:
    """As transformers' `set_seed`, whose module imports PEFT."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
