"""One command's work order: the plan as it was frozen, and who is carrying it out."""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field, RootModel

from ablate.spec.launcher import LauncherConfig
from ablate.spec.secrets import hidden
from ablate.store.claims import Claims, Holder, Process
from ablate.store.files import try_json, try_model, validated, write_json, write_text
from ablate.store.jobs import modified
from ablate.store.logs import private_mode
from ablate.store.root import Store, roots_above
from ablate.store.study import Study, read_plan


class Order(BaseModel):
    study: str  # its folder, below the root
    launcher: LauncherConfig
    train: list[str] | None = None  # the ids of the only runs to train; None for all


class Array(BaseModel):
    """What one script asks of a queue. It is stored before the queue is asked."""

    stage: str
    allocations: list[list[str]]  # the keys of the jobs that each begins with
    after: list[str]  # the ids of the arrays that have to end first
    clusters: list[str | None]  # where it may go
    asked: float = Field(default_factory=time.time)
    user: int = Field(default_factory=os.getuid)


class Submission(BaseModel):
    """One job in a queue, or one element of an array."""

    slurm_job: str
    stage: str
    jobs: list[str]
    array: str = ""
    after: list[str] = []
    cluster: str | None = None
    user: int = Field(default_factory=os.getuid)


_Batch = RootModel[list[Submission]]


class Launch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "launch.log"
        self.stop_request = path / ".stop"
        self.cancelled = path / ".cancelled"  # its study wants none of its jobs, though another may
        self.snapshot = path / "code"  # the user's Python files as they were
        self.variables = path / "variables.json"  # hashes of the command's environment
        self._driver = path / "driver.json"
        self._arrays, self._submissions = path / "arrays", path / "submissions"
        self._ended, self._notes, self._turns = path / "ended", path / "notes", Claims(path / ".turns")
        self._read: dict[str, list[Submission]] = {}

    @classmethod
    def create(cls, study: Study, launcher: LauncherConfig, train: list[str] | None) -> "Launch":
        launch = cls(study.store.launches / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        write_json(launch.path / "plan.json", study.plan.model_dump(mode="json"))
        order = Order(study=str(study.path.relative_to(study.store.root)), launcher=launcher, train=train)
        write_json(launch.path / "order.json", order.model_dump(mode="json"))
        return launch

    @classmethod
    def find(cls, study: Path, name: str) -> "Launch":
        """Return the launch `name` of the root that the folder `study` lies in."""
        root = next(roots_above(study))
        return cls(Store(root).launches / name)

    @classmethod
    def all(cls, store: Store) -> list["Launch"]:
        return [cls(path.parent) for path in sorted(store.launches.glob("*/order.json"))]

    @cached_property
    def order(self) -> Order:
        path = self.path / "order.json"
        return validated(Order, try_json(path), path)

    @cached_property
    def study(self) -> Study:
        """The study as this command planned it, whatever has been planned under its name since."""
        return Study(self.path.parents[2] / self.order.study, read_plan(self.path / "plan.json"))

    def log_folder(self) -> Path:
        """Return the folder for the output of slots and allocations, which is closed to other users."""
        folder = self.path / "logs"
        folder.mkdir(private_mode(self.path), exist_ok=True)
        return folder

    def clear_driver(self) -> None:
        self._driver.unlink(missing_ok=True)

    def set_driver(self, pid: int) -> None:
        write_json(self._driver, Holder(host=socket.gethostname(), processes=[Process.of(pid)]).model_dump())

    def driver_alive(self) -> bool:
        """Return whether the process that follows the launch still does, on this machine."""
        driver = try_model(Holder, self._driver)
        return bool(driver and driver.is_in_sight and driver.processes[0].alive())

    # What it has asked of a queue

    def add_array(self, name: str, array: Array) -> None:
        write_json(self._arrays / f"{name}.json", array.model_dump())

    def array(self, name: str) -> Array | None:
        return try_model(Array, self._arrays / f"{name}.json")

    def forget_array(self, name: str) -> None:
        with suppress(OSError):
            (self._arrays / f"{name}.json").unlink()

    def unanswered(self) -> list[str]:
        """Return this user's arrays of which it is not known whether the queue has taken them."""
        names = _names(self._arrays, "*.json") - _names(self._submissions, "*.json")
        return sorted(name for name in names if (array := self.array(name)) and array.user == os.getuid())

    def add_submissions(self, name: str, job: str, cluster: str | None) -> list[Submission]:
        """Record that the queue has taken an array as `job`, and return its elements."""
        array = self.array(name)
        assert array
        shared = array.model_dump(include={"stage", "after", "user"}) | {"array": name, "cluster": cluster}
        is_single = len(array.allocations) == 1
        entries = [
            Submission(slurm_job=job if is_single else f"{job}_{number}", jobs=keys, **shared)
            for number, keys in enumerate(array.allocations)
        ]
        write_json(self._submissions / f"{name}.json", [entry.model_dump() for entry in entries])
        return entries

    def submissions(self) -> list[Submission]:
        """Return all that the queue has taken, oldest first."""
        for name in _names(self._submissions, "*.json") - self._read.keys():
            if batch := try_model(_Batch, self._submissions / f"{name}.json"):
                self._read[name] = batch.root
        entries = (entry for batch in self._read.values() for entry in batch)
        return sorted(entries, key=lambda entry: [int(n) for n in re.findall(r"\d+", entry.slurm_job)])

    def open_submissions(self) -> list[Submission]:
        """Return this user's submissions that are not known to have ended. SLURM may hide another's."""
        ended = _names(self._ended, "*")
        return [e for e in self.submissions() if e.slurm_job not in ended and e.user == os.getuid()]

    def may_be_queued(self) -> bool:
        """Return whether a submission, of any user, is not known to have ended."""
        return bool({entry.slurm_job for entry in self.submissions()} - _names(self._ended, "*"))

    def mark_ended(self, jobs: Iterable[str]) -> None:
        with suppress(OSError):  # it only saves asking again
            for job in jobs:
                self._ended.mkdir(exist_ok=True)
                (self._ended / job).touch()

    def reopen(self, job: str) -> None:
        (self._ended / job).unlink(missing_ok=True)

    @contextmanager
    def turn(self, wait: bool) -> Iterator[bool]:
        """Be the only one who submits for this launch. Without `wait`, yield False if another is at it."""
        while (claim := self._turns.take()) is None and wait:
            time.sleep(0.2)
        try:
            yield claim is not None
        finally:
            if claim:
                claim.release()

    def last_round(self) -> float:
        """Return when somebody last had the `turn`, as a Unix time."""
        return modified(self._turns.folder)

    # What its user should know

    def note(self, topic: str, text: str | None) -> None:
        """Keep a sentence for whoever watches or asks for the status. None takes it back."""
        with suppress(OSError):
            if text:
                write_text(self._notes / topic, hidden(text))
            else:
                (self._notes / topic).unlink()

    def notes(self) -> dict[str, str]:
        found = {}
        for topic in sorted(_names(self._notes, "*")):
            with suppress(OSError):
                found[topic] = (self._notes / topic).read_text(encoding="utf-8")
        return found


def _names(folder: Path, pattern: str) -> set[str]:
    return {path.stem for path in folder.glob(pattern) if not path.name.startswith(".")}
