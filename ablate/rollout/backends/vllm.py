"""Training rollouts by the vLLM engine that TRL keeps beside the model, on the same GPU."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ablate.rollout.backends.base import TurnRequest
from ablate.tasks.episode import Episode


class ColocatedBackend:
    """Generates one batch of episodes. TRL's own `generate` has one seed and one budget for all rows."""

    def __init__(self, generation: Any, sampling: dict[str, Any], seed: int) -> None:
        """`generation` is TRL's `VLLMGeneration`, and `sampling` holds fields of vLLM's `SamplingParams`."""
        self._generation, self._seeds = generation, random.Random(seed)
        self._sampling = {name: value for name, value in sampling.items() if value is not None}
        self._logprobs: dict[tuple[int, ...], list[float]] = {}  # of a turn, by all the ids up to its end

    @contextmanager
    def with_current_weights(self) -> Iterator[None]:
        """Send the engine the policy's weights, and keep it awake meanwhile."""
        self._generation.sync_weights()
        sleeps, engine = self._generation.enable_sleep_mode, self._generation.llm
        if sleeps:
            engine.wake_up(tags=["kv_cache"])
        yield
        if sleeps:
            engine.sleep(level=2)

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        from vllm import SamplingParams

        shared = self._sampling | {"stop": list(stop), "stop_token_ids": sorted(end_ids), "logprobs": 0}
        # The engine's own seed is the same in every run, so each request brings one.
        settings = [
            SamplingParams(**shared, max_tokens=request.max_tokens, seed=self._seeds.getrandbits(31))
            for request in requests
        ]
        prompts = [{"prompt_token_ids": request.ids} for request in requests]
        answers = self._generation.llm.generate(prompts, sampling_params=settings, use_tqdm=False)
        turns = []
        for request, answer in zip(requests, answers, strict=True):
            ids, chances = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
            self._logprobs[*request.ids, *ids] = [at[i].logprob for i, at in zip(ids, chances, strict=True)]
            turns.append(ids)
        return turns

    def logprobs(self, episode: Episode) -> list[float]:
        """Return the sampler's log-probability of each completion token, and 0 for the environment's."""
        values, mask = [0.0] * len(episode.model_mask), [*episode.model_mask, 0]
        for end in range(1, len(mask)):
            if mask[end - 1] and not mask[end]:
                turn = self._logprobs[*episode.prompt_ids, *episode.completion_ids[:end]]
                values[end - len(turn) : end] = turn
        return values
