"""Generation by an engine in a process of its own, the *host*, which outlives the job that started it.

So the checkpoints that a slot evaluates in a row share one engine, each job still is a new process, and the
engine decodes while the job's tools and rewards work. `host.py` is the other side.

Nothing here imports torch, since a supervisor ends the host. Both sides know the key that `multiprocessing`
hands down to the supervisor's children. It names their socket, and lets no one else in.
"""

import hashlib
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from ablate.dependencies.watcher import SETTINGS_VARIABLE
from ablate.rollout.backends.base import TurnRequest
from ablate.rollout.generators import EngineLost, VllmUnusable
from ablate.store.logs import open_private

if TYPE_CHECKING:
    from ablate.rollout.policy import Policy
    from ablate.rollout.vllm.settings import EngineSettings

ROWS = 256  # that the engine decodes at once
LOG = "vllm.log"


class Order(NamedTuple):
    """The first message of a connection. The answer says whether this host can serve it."""

    policy: "Policy"
    settings: "EngineSettings"
    log: Path


class Exchange(NamedTuple):
    """Each later message. The answer holds the turns that have ended since the last, and at least one."""

    requests: Sequence[TurnRequest]
    end_ids: Collection[int]
    stop: Sequence[str]
    sampling: dict[str, Any]


class Host:
    """A connection to the host, which holds `policy`. One that has another architecture is replaced.

    Example:
        with closing(Host(policy, settings, folder)) as host:
            episodes = play(task, rows, 1, HostedBackend(host, {"temperature": 0}), codec)
    """

    def __init__(self, policy: "Policy", settings: "EngineSettings", folder: Path) -> None:
        """Raise `VllmUnusable` if no engine can serve the policy. The engine's output goes into `folder`."""
        self._log = folder / LOG
        order = Order(policy, settings, self._log)
        try:
            self._connection = self._connect()
            self.is_new = self.ask(order)
            if self.is_new is None:
                stop_host()
                self._connection = self._connect()
                self.is_new = self.ask(order)
        except (EngineLost, VllmUnusable) as error:
            stop_host()
            raise VllmUnusable(str(error)) from None

    def ask(self, message: Order | Exchange) -> Any:
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise EngineLost(f"the engine's process has ended; see {self._log}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """Let go of the host, which then waits for the next job."""
        self._connection.close()

    def _connect(self) -> Connection:
        try:
            with suppress(ConnectionError, EOFError):  # a host that was just killed may still listen
                return Client(address(), authkey=_key())
            _start_host(self._log)
            return Client(address(), authkey=_key())
        except (EOFError, OSError):
            raise EngineLost(f"the engine's process did not start; see {self._log}") from None


class HostedBackend:
    """Both a `Stream` and a `Backend`. `sampling` holds fields of vLLM's `SamplingParams`."""

    capacity = 2 * ROWS  # so that a row which waits for its tool is replaced at once

    def __init__(self, host: Host, sampling: dict[str, Any]) -> None:
        self._host, self._sampling = host, sampling

    def exchange(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> dict[int, list[int]]:
        turns: dict[int, list[int]] = self._host.ask(Exchange(requests, end_ids, stop, self._sampling))
        return turns

    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        turns = self.exchange(requests, end_ids, stop)
        while len(turns) < len(requests):
            turns |= self.exchange([], end_ids, stop)
        return [turns[request.episode] for request in requests]


def stop_host() -> None:
    """End this process family's host, if it has one, and wait until its memory is free."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError, psutil.Error):
        probe.connect(address())
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        host = psutil.Process(struct.unpack("3i", credentials)[0])
        for process in (*host.children(recursive=True), host):
            process.kill()
        probe.settimeout(60)
        while probe.recv(1024):  # the kernel closes the socket with all else that the host held
            pass


def address() -> str:
    return f"\0ablate-vllm-{hashlib.sha256(b'address' + _key()).hexdigest()[:24]}"


def _key() -> bytes:
    return bytes(multiprocessing.current_process().authkey)


def _start_host(log: Path) -> None:
    """Start a host, and return once it listens. It ends with this process's supervisor, or else with it."""
    owner = multiprocessing.parent_process() or multiprocessing.current_process()
    unwatched = {name: value for name, value in os.environ.items() if name != SETTINGS_VARIABLE}
    command = [sys.executable, "-P", "-u", "-m", "ablate.rollout.vllm.host", str(owner.pid)]
    with os.fdopen(open_private(log), "wb") as output:
        subprocess.run(
            command, input=_key(), env=unwatched, stdout=output, stderr=output, start_new_session=True
        )
