"""What generates for an evaluation: the checkpoint loaded in this process, or a server that holds it."""

from pathlib import Path
from typing import Any

from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.codec import Codec
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import DTYPES, Machine
from ablate.spec.config import EvalConfig
from ablate.spec.version import library_versions
from ablate.tasks.base import Task


class Backends:
    """The backends of one checkpoint, which is loaded at most once."""

    def __init__(self, names: list[str]) -> None:
        """`names` are what a server may call it besides its folder, such as its name on the hub."""
        self._names = names
        self._model: Any = None

    def open(
        self, task: Task, policy: Policy, codec: Codec, settings: EvalConfig, machine: Machine
    ) -> tuple[Backend | Ranker, dict[str, Any]]:
        """The backend, and the record of it that is kept with each score."""
        if settings.server.url:
            from ablate.rollout.backends.openai import ModelServer, ServedBackend

            server = ModelServer(settings.server, [str(policy.adapter or policy.base), *self._names])
            served = ServedBackend(server, codec, settings)
            # A server's hardware and precision cannot be seen from here.
            return served, {"backend": f"server ({served.dialect})", "versions": library_versions()}
        if self._model is None:
            self._model = policy.load_model(machine.dtype).to(machine.device)
            machine.prepare(self._model)
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k"})
        backend = local_backend(task, "test", self._model, codec, sampling, settings.batch_size, machine.fast)
        return backend, machine.describe()


def whole_model(policy: Policy, scratch: Path) -> Path:
    """A folder that any server can load. An adapter is merged into its base, in `scratch`."""
    if policy.adapter is None:
        return policy.base
    from ablate.rollout.adapters import merged

    model = merged(policy.load_model(DTYPES["fp32"]))
    model.save_pretrained(scratch)
    policy.load_codec().tokenizer.save_pretrained(scratch)
    return scratch
