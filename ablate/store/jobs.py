"""The files that every job has (state, claims, log and progress), and those of `ablate check`."""

import math
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, RootModel

from ablate.spec.plan import State
from ablate.spec.secrets import hidden
from ablate.store.claims import Claims
from ablate.store.files import remove, replacing, try_json, try_model, write_json
from ablate.store.logs import open_private

_RESERVE_BYTES = 1 << 17


class JobRecord(BaseModel):
    state: State = "pending"
    error: str | None = None
    restarts: list[str] = []  # what ended each attempt that was made again unasked
    crashes: int = 0  # since the last command, or since the job last got further
    reached: int = 0  # how far it had got at its latest crash
    attempts: int = 0
    seconds: float = 0.0  # that its last attempt took, once it is done
    ended: float | None = None  # when that was, as a Unix time
    # Sizes that were forced on it by running out of memory.
    micro_batch: int | None = None
    micro_batch_tokens: int | None = None
    rollout_rows: int | None = None
    activation_checkpointing: bool = False
    failed_in_rollouts: bool = False  # of the attempt that has just ended, until its supervisor has read it
    without_vllm: str | None = None  # why an attempt could not use it


class Spent(BaseModel):
    """What one attempt has taken. It is kept up to date, since its supervisor may be killed."""

    gpus: float
    seconds: float = 0.0
    lost: float = 0.0  # of those: after its last save, and to start again


class Progress(BaseModel):
    done: int
    total: int
    reward: float | None = None
    seconds_left: float | None = None


class JobFolder:
    def __init__(self, path: Path, log_name: str) -> None:
        self.path = path
        self.log = path / log_name
        self.claims = Claims(path / ".claims")
        self.cancel_request = path / ".cancel"
        self.stop_request = path / ".stop"  # asks for a checkpoint and a clean exit
        self.outcome = path / ".outcome.json"  # how an attempt ended, from the process that made it
        self._deadline = path / ".deadline.json"
        self._spent = path / "spent.json"
        self._reserve = path / ".reserve"
        self._record = path / "state.json"
        self._progress = path / ".progress.json"

    def record(self) -> JobRecord:
        return try_model(JobRecord, self._record) or JobRecord()

    def update(self, **changes: Any) -> None:
        changes = {key: hidden(value) if isinstance(value, str) else value for key, value in changes.items()}
        write_json(self._record, self.record().model_dump() | changes)

    @contextmanager
    def noting_failed_rollouts(self) -> Iterator[None]:
        """Record it if the block raises, so that a retry for lack of memory shrinks the right batch."""
        try:
            yield
        except Exception:
            with suppress(OSError):
                self.update(failed_in_rollouts=True)
            raise

    def add_to_log(self, line: str) -> None:
        with suppress(OSError), os.fdopen(open_private(self.log), "w", encoding="utf-8") as log:
            print(hidden(line), file=log)

    def unfinished_state(self) -> State:
        """Return the state of a job whose results are not all there."""
        running = self.claims.holder()  # first, so that a job that ends in between is never seen as pending
        recorded = self.record().state
        if recorded in ("failed", "diverged"):
            return recorded
        if running:
            return "running"
        return "cancelled" if self.cancel_request.exists() else "pending"

    def ended(self) -> bool:
        """Return whether the job failed, diverged or was cancelled, and so waits for a new command."""
        return self.record().state in ("failed", "diverged") or self.cancel_request.exists()

    def cancel(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.cancel_request.touch()

    def hold_reserve(self) -> None:
        """Set space aside, so that a job that fills the disk can still say so."""
        self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def free_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Let a new command try again. A diverged run would only diverge again, so it stays as it is."""
        self.cancel_request.unlink(missing_ok=True)
        record = self.record()
        if record.state == "failed":
            sizes = dict.fromkeys(("micro_batch", "micro_batch_tokens", "rollout_rows"))
            self.update(state="pending", error=None, crashes=0, without_vllm=None, **sizes)
        elif record.crashes and not self.claims.holder():
            self.update(crashes=0)

    def set_deadline(self, when: float | None) -> None:
        """Say by when the attempt must have begun its last save, as a Unix time."""
        if when is None:
            remove(self._deadline)
        else:
            write_json(self._deadline, when)

    def deadline(self) -> float:
        return float(try_json(self._deadline) or math.inf)

    def spent(self) -> list[Spent]:
        """Return what each attempt that had a GPU has taken."""
        attempts = try_model(RootModel[list[Spent]], self._spent)
        return attempts.root if attempts else []

    def write_spent(self, attempts: list[Spent]) -> None:
        with suppress(OSError):
            write_json(self._spent, [attempt.model_dump() for attempt in attempts])

    def progress(self) -> Progress | None:
        return try_model(Progress, self._progress)

    def report_progress(self, progress: Progress) -> None:
        write_json(self._progress, progress.model_dump())

    def note_activity(self) -> None:
        """Show that the job has not stalled, in work that has no steps to count."""
        self._progress.touch()

    def progress_stamp(self) -> float:
        """Return a time that changes whenever the job makes progress."""
        return modified(self._progress)


class ProgressClock:
    """Reports progress with the time left, estimated from this attempt's pace."""

    def __init__(self, folder: JobFolder, done: int, total: int) -> None:
        self._folder, self._first, self._total = folder, done, total
        self._began = time.monotonic()
        folder.report_progress(Progress(done=done, total=total))

    def reach(self, done: int, reward: float | None = None) -> None:
        pace = (time.monotonic() - self._began) / max(1, done - self._first)
        left = pace * (self._total - done)
        self._folder.report_progress(Progress(done=done, total=self._total, reward=reward, seconds_left=left))


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


class CheckFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "check.log")
        self._episodes = path / "episodes.pickle"
        self._receipt = path / "episodes.json"
        self.journal = path / "journal"  # what the user's code used, in sampling and in scoring

    def scored(self, key: str) -> Path:
        return self.path / f"scored-{key}.json"

    def pace(self, key: str) -> Path:
        return self.path / f"pace-{key}.json"

    def episodes(self) -> Any:
        """Return the stored episodes, or None unless this user wrote them here: a pickle can run code."""
        with suppress(Exception), self._episodes.open("rb") as content:
            stat = os.fstat(content.fileno())
            if stat.st_uid == os.getuid() and try_json(self._receipt) == _birthmark(stat):
                return pickle.load(content)
        return None

    def forget(self, episodes: bool) -> None:
        """Delete all scores, and with `episodes` also what they were given to."""
        for outdated in [*self.path.glob(self.scored("*").name), *([self._episodes] if episodes else [])]:
            remove(outdated)

    def keep_episodes(self, episodes: Any) -> None:
        """Pickle the episodes, with the task's own state. If they cannot be pickled, they are not kept."""
        self.forget(episodes=False)
        try:
            content = pickle.dumps(episodes)
        except Exception:
            return
        with replacing(self._episodes) as scratch:
            scratch.write_bytes(content)
        write_json(self._receipt, _birthmark(self._episodes.stat()))


def _birthmark(stat: os.stat_result) -> list[int]:
    """Return a file's inode and time of change, which no archive or copy can set."""
    return [stat.st_ino, stat.st_ctime_ns]
