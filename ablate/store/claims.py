"""Who is executing a job.

Cluster file systems may lack locks, but they let only one process create a name. So a job's claims are
numbered, the highest number holds, and taking over from a dead holder means creating the next number: of
several takers only one succeeds. A claim that cannot be read is an error, and never counts as free.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel, Field, ValidationError

from ablate.store.files import NO_ANSWER, content_file, create_once, patiently, write_json

HEARTBEAT_SECONDS = 10
# A holder on another machine cannot be seen, so it counts as dead once it is silent for this long.
SILENCE_SECONDS = 180


class Process(BaseModel):
    """A process of this machine. Its start time tells it from a later one with the same id."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid=pid, started=_age_at_boot(psutil.Process(pid)))

    def alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            same = abs(_age_at_boot(process) - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def _age_at_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unmoved when the clock is set


def _pid_namespace() -> int | None:
    namespace = Path("/proc/self/ns/pid")
    return namespace.stat().st_ino if namespace.exists() else None


class Holder(BaseModel):
    host: str
    processes: list[Process]
    slurm_job: str | None = None
    user: int = Field(default_factory=os.getuid)
    namespace: int | None = Field(default_factory=_pid_namespace)

    @property
    def is_in_sight(self) -> bool:
        """Whether its process ids mean the same here. In another container on this host they do not."""
        return (self.host, self.namespace) == (socket.gethostname(), _pid_namespace())


@dataclass
class Claim:
    path: Path
    holder: Holder

    def include(self, pid: int) -> None:
        """Keep the claim alive for as long as this child process lives too."""
        self.holder.processes[1:] = [Process.of(pid)]
        patiently(self.path, lambda: write_json(content_file(self.path), self.holder.model_dump()))

    def renew(self) -> bool:
        """Renew the claim. Return False if it was freed or taken over, in which case work must stop."""
        patiently(self.path, lambda: os.utime(self.path))
        successor = self.path.with_name(str(int(self.path.name) + 1))
        try:
            patiently(successor, successor.stat)
        except FileNotFoundError:
            return patiently(self.path, lambda: content_file(self.path).stat().st_size) > 0
        return False

    def release(self) -> None:
        # This works on a full disk, and keeps the number taken.
        patiently(self.path, lambda: os.truncate(content_file(self.path), 0))


class Claims:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def live(self) -> Claim | None:
        number, holder = self._latest()
        return Claim(self.folder / str(number), holder) if holder else None

    def holder(self) -> Holder | None:
        return self._latest()[1]

    def take(self, slurm_job: str | None = None) -> Claim | None:
        """Claim the job, or return None if someone else has it."""
        number, current = self._latest()
        # SLURM never runs a job twice at once, so a requeued one may take over from itself.
        if current and (slurm_job is None or current.slurm_job != slurm_job):
            return None
        holder = Holder(host=socket.gethostname(), processes=[Process.of(os.getpid())], slurm_job=slurm_job)
        path = self.folder / str(number + 1)
        return Claim(path, holder) if create_once(path, holder.model_dump_json()) else None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for the claim, and hold it for a short piece of work."""
        while (claim := self.take()) is None:
            time.sleep(0.05)
        try:
            yield
        finally:
            claim.release()

    def _latest(self) -> tuple[int, Holder | None]:
        """Return the highest number, and its holder if that one lives."""

        def look() -> tuple[int, Holder | None]:
            number = self._highest()
            return number, self._live_holder(self.folder / str(number)) if number else None

        # A listed claim can be missing for a moment: while its holder replaces it, or `gc` removes the job.
        return patiently(self.folder, look, (*NO_ANSWER, errno.ENOENT))

    def _highest(self) -> int:
        try:
            return max((int(path.name) for path in self.folder.iterdir() if path.name.isdigit()), default=0)
        except FileNotFoundError:
            return 0

    def _live_holder(self, path: Path) -> Holder | None:
        try:
            holder = Holder.model_validate_json(content_file(path).read_bytes())
        except ValidationError:  # it was released, or its machine lost power before it was on disk
            return None
        if holder.is_in_sight:
            return holder if any(process.alive() for process in holder.processes) else None
        return holder if time.time() - path.stat().st_mtime < SILENCE_SECONDS else None
