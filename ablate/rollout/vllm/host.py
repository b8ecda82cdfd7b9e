"""The process that holds an engine for evaluations and checks. `hosted.py` starts it, and talks to it.

python -m ablate.rollout.vllm.host OWNER_PID < KEY
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ablate.rollout.backends.base import NonFiniteOutput
from ablate.rollout.generators import EngineLost, VllmUnusable
from ablate.rollout.vllm.hosted import Order, address
from ablate.spec.errors import UserError, one_line
from ablate.store.logs import open_private

if TYPE_CHECKING:
    from ablate.rollout.codec import Codec
    from ablate.rollout.vllm.engine import Engine
    from ablate.rollout.vllm.settings import EngineSettings

_SET_BY_SAVING = (
    *("_name_or_path", "transformers_version", "dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


class Server:
    """Serves one job after the other, from one engine."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._architecture: dict[str, Any] = {}
        self._base: Any = None  # what the weights in the engine were loaded from
        self._decoder: Any = None  # the class of its layers
        self._owes_answer = False

    def serve(self, job: Connection) -> None:
        """Answer a job until it lets go. An error is its last answer."""
        try:
            order = job.recv()
            self._owes_answer = True
            is_new = self._take(order)
            self._answer(job, is_new)
            if is_new is not None:
                self._decode(job)
        except (EOFError, ConnectionError):
            pass
        except (UserError, VllmUnusable, NonFiniteOutput) as error:
            traceback.print_exc()
            self._answer(job, error)
        except Exception as error:  # vLLM's own would import it on the other side
            traceback.print_exc()
            cause = f"vLLM failed: {one_line(error)}; set train.fast.vllm=false to run without it"
            self._answer(job, EngineLost(cause))

    def _take(self, order: Order) -> bool | None:
        """Hold the order's policy. Return whether the engine is new, or None if it takes another host."""
        import torch

        from ablate.rollout.vllm.engine import Engine, architecture_of, probe_logprobs, trying_vllm
        from ablate.rollout.vllm.process import decoder_class, is_patched
        from ablate.rollout.vllm.weights import adapted_layers

        _write_to(order.log)
        policy, machine, is_new = order.policy, order.settings.machine, self._engine is None
        if self._engine and not _covers(self._engine.settings, order.settings):
            return None
        with trying_vllm():
            if policy.adapter:
                adapted_layers(policy.adapter)  # before the minute that an engine takes to start
            codec = policy.load_codec()
            expected = probe_logprobs(policy.load_for_generation(machine), codec) if is_new else None
            gc.collect()
            torch.cuda.empty_cache()
            base = replace(policy, adapter=None).variant(machine), policy.config.model.load_in_4bit
            if self._engine:
                self._engine.abandon()
            if base != self._base:
                if self._engine and is_patched(self._decoder):
                    return None
                model = policy.load_base(order.settings.dtype)
                architecture = _described(architecture_of(model), codec)
                if self._engine and architecture != self._architecture:
                    return None
                self._engine = self._engine or Engine(model, policy.base, codec, order.settings)
                self._engine.load(model)
                self._architecture, self._base, self._decoder = architecture, base, decoder_class(model)
            assert self._engine
            self._engine.use_adapter(policy.adapter)
            self._engine.require_same(expected)
        return is_new

    def _decode(self, job: Connection) -> None:
        """Decode without a pause. The two sides write in turn, so neither can wait for the other to read."""
        engine = self._engine
        assert engine
        ended: dict[int, list[int]] = {}
        while True:
            if not self._owes_answer and (job.poll() or not engine.is_busy):
                exchange = job.recv()
                self._owes_answer = True
                engine.submit(*exchange)
            if engine.is_busy:
                ended |= {episode: turn.ids for episode, turn in engine.step().items()}
            if self._owes_answer and (ended or not engine.is_busy):
                self._answer(job, ended)
                ended = {}

    def _answer(self, job: Connection, answer: Any) -> None:
        if not self._owes_answer:
            job.recv()
        job.send(answer)
        self._owes_answer = False


def _covers(held: "EngineSettings", wanted: "EngineSettings") -> bool:
    """Return whether an engine that was built with `held` can do all that one with `wanted` could."""
    is_large_enough = held.context >= wanted.context and held.lora_rank >= wanted.lora_rank
    return is_large_enough and replace(wanted, context=held.context, lora_rank=held.lora_rank) == held


def _described(config: Any, codec: "Codec") -> dict[str, Any]:
    """Return what two checkpoints must have in common to share an engine."""
    return {k: v for k, v in config.to_dict().items() if k not in _SET_BY_SAVING} | {
        "vocabulary": codec.tokenizer.get_vocab()
    }


def _write_to(log: Path) -> None:
    descriptor = open_private(log)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    os.close(descriptor)


def _end_with(owner: psutil.Process) -> None:
    with suppress(psutil.Error):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main(owner_pid: int) -> None:
    owner, key = psutil.Process(owner_pid), sys.stdin.buffer.read()
    multiprocessing.current_process().authkey = key
    # The parent leaves once the child listens. So the host is no descendant of the job, and survives it.
    listens, tell = os.pipe()
    if os.fork():
        os.close(tell)
        os.read(listens, 1)
        os._exit(0)
    listener, server = Listener(address(), backlog=16, authkey=key), Server()
    os.close(tell)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # SLURM's, which the supervisor answers
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    while True:
        with suppress(multiprocessing.AuthenticationError, EOFError, OSError), listener.accept() as job:
            server.serve(job)


if __name__ == "__main__":
    main(int(sys.argv[1]))
