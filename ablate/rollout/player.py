"""Generates with a finished policy, for evaluations and checks: by vLLM where it can, or in this process."""

import time
from pathlib import Path
from typing import Any

import torch

from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.codec import Codec
from ablate.rollout.engine_memory import engine_context
from ablate.rollout.generators import VllmUnusable, announce, insists_on_vllm, why_not_in_job
from ablate.rollout.overlap import Overlap
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.rollout.vllm.hosted import ROWS, Host, HostedBackend, stop_host
from ablate.rollout.vllm.settings import EngineSettings
from ablate.spec.plan import Stage
from ablate.store.files import try_json
from ablate.tasks.base import Task


class Player:
    """The backends of one checkpoint, which is loaded in this process at most once.

    Args:
        folder: Where the engine's log goes.
        began_with: The generator of the work that is resumed.

    Example:
        with closing(Player(folder)) as player:
            backend = player.backend(task, "test", policy, codec, {"temperature": 0}, batch_size=16)
    """

    def __init__(self, folder: Path, began_with: str | None = None) -> None:
        self._folder, self._began_with = folder, began_with
        self._model: Any = None
        self._loaded: Any = None  # the variant of the policy that it is
        self._host: Host | None = None
        self._failure: str | None = None
        self.environment: dict[str, Any] = {}  # of the latest backend; it is kept with each score
        self.overlap: Overlap | None = None  # for that backend

    def backend(
        self,
        task: Task,
        split: str,
        policy: Policy,
        codec: Codec,
        sampling: dict[str, Any],
        batch_size: int,
        longest_prompt: int | None = None,
    ) -> Backend | Ranker:
        """Return a backend, in place of the one before. The arguments are those of `local_backend`."""
        hosted = self.hosted(task, split, policy, codec, sampling, longest_prompt)
        if hosted:
            return hosted
        machine = Machine.choose(policy.config.train)
        if self._loaded != policy.variant(machine):
            self._model = None  # so that two are never held at once
            self._model, self._loaded = policy.load_for_generation(machine), policy.variant(machine)
        self.overlap = Overlap() if "overlap" in machine.fast else None
        return local_backend(task, split, self._model, codec, sampling, batch_size, machine.fast)

    def hosted(
        self,
        task: Task,
        split: str,
        policy: Policy,
        codec: Codec,
        sampling: dict[str, Any],
        longest_prompt: int | None,
    ) -> HostedBackend | None:
        """Return vLLM's backend, in place of the one before, or None where vLLM is not used."""
        self.close()
        config, machine = policy.config, Machine.choose(policy.config.train)
        stage: Stage = "train" if split == "train" else "evaluate"
        on_gpu, has_choices = machine.device == "cuda", task.choices is not None
        context = engine_context(longest_prompt, config.task.max_completion_length, codec.context)
        reason = why_not_in_job(config, stage, on_gpu, has_choices, self._began_with) or self._failure
        reason = reason or self._connect(policy, machine, context)
        environment = machine.describe(vllm=reason is None)
        if environment != self.environment:
            announce(reason, on_gpu or insists_on_vllm(config))
        self.environment = environment
        if self._host is None:
            stop_host()  # one of an earlier job would hold the memory
            return None
        # vLLM samples from logits that are not numbers too. Only a token's chance would show it.
        may_overflow = policy.generation_dtype(machine) == torch.float16
        return HostedBackend(self._host, sampling | ({"logprobs": 0} if may_overflow else {}))

    def close(self) -> None:
        if self._host:
            self._host.close()
            self._host = None

    def _connect(self, policy: Policy, machine: Machine, context: int) -> str | None:
        """Have the host take the policy. Return why it cannot, or None."""
        config, began = policy.config, time.monotonic()
        settings = EngineSettings(
            machine,
            policy.generation_dtype(machine),
            context,
            ROWS,
            config.launcher.runs_per_gpu,
            config.model.trust_remote_code,
            _lora_rank(policy),
        )
        try:
            self._host = Host(policy, settings, self._folder)
        except VllmUnusable as error:
            self._failure = str(error)
            return self._failure
        if self._host.is_new:
            print(f"vLLM's engine took {time.monotonic() - began:.0f} s to start.", flush=True)
        return None


def _lora_rank(policy: Policy) -> int:
    """Return the rank of the policy's adapter, or else of those that will be trained on it."""
    adapter = try_json(policy.adapter / "adapter_config.json") if policy.adapter else None
    lora = policy.config.model.lora
    return int((adapter or {}).get("r") or (lora.rank if lora else 0))
