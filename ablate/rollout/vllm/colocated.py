"""Training rollouts by an engine that lives beside the model, in the trainer's process and on its GPU."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ablate.rollout.backends.base import Receiver, TurnRequest
from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.rollout.overlap import Overlap
from ablate.rollout.vllm.engine import Engine, probe_logprobs, trying_vllm
from ablate.rollout.vllm.settings import EngineSettings
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode


class ColocatedEngine:
    """Plays each batch with the weights that `model` has at that moment."""

    def __init__(self, model: Any, folder: Path, codec: Codec, settings: EngineSettings) -> None:
        """Start the engine, or raise `VllmUnusable`. This changes the state of all random generators."""
        self._model, self._codec = model, codec
        expected = probe_logprobs(model, codec)
        torch.cuda.empty_cache()
        with trying_vllm():
            self._engine = Engine(model, folder, codec, settings)
            self._engine.rest()  # so that what sleep loses shows too
            self._engine.load(model)
            self._engine.require_same(expected)
            self._engine.rest()

    def play(
        self,
        task: Task,
        rows: Sequence[Row],
        samples: int,
        sampling: dict[str, Any],
        seed: int,
        overlap: Overlap | None = None,
    ) -> tuple[list[Episode], list[list[float]]]:
        """Return the episodes, and the sampler's log-probability of each token (0 for the environment's)."""
        self._engine.load(self._model)
        backend = _Batch(self._engine, sampling, seed)
        episodes = play(task, rows, samples, backend, self._codec, overlap=overlap)
        self._engine.rest()
        logprobs = []
        for number, episode in enumerate(episodes):
            sampled = iter(backend.logprobs[number])
            logprobs.append([next(sampled) if own else 0.0 for own in episode.model_mask])
        return episodes, logprobs


class _Batch:
    """The backend of one batch. Its turns are taken in step, so that no timing decides what is sampled."""

    def __init__(self, engine: Engine, sampling: dict[str, Any], seed: int) -> None:
        self._engine, self._sampling, self._seed = engine, sampling | {"logprobs": 0}, seed
        self.logprobs: dict[int, list[float]] = defaultdict(list)  # of the model's tokens, by episode

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        turns: dict[int, list[int]] = {}
        self.deliver(requests, end_ids, stop, turns.update)
        return [turns[request.episode] for request in requests]

    def deliver(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str], to: Receiver
    ) -> None:
        seeded = [replace(r, seed=derive_seed(self._seed, r.episode, len(r.ids))) for r in requests]
        self._engine.submit(seeded, end_ids, stop, self._sampling)
        while self._engine.is_busy:
            turns = self._engine.step()
            for episode, turn in turns.items():
                self.logprobs[episode] += turn.logprobs
            to({episode: turns[episode].ids for episode in sorted(turns)})
