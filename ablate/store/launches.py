"""One command's work order: the plan as it was frozen, and who is carrying it out."""

import socket
import time
import uuid
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, RootModel

from ablate.spec.launcher import LauncherConfig
from ablate.store.claims import Holder, Process
from ablate.store.files import try_json, try_model, validated, write_json
from ablate.store.logs import private_mode
from ablate.store.root import Store, roots_above
from ablate.store.study import Study, read_plan


class Order(BaseModel):
    study: str  # its folder, below the root
    launcher: LauncherConfig
    train: list[str] | None = None  # the ids of the only runs to train; None for all


class Submission(BaseModel):
    """One job in a queue, or one element of an array."""

    slurm_job: str
    stage: str
    jobs: list[str]


_Batch = RootModel[list[Submission]]


class Launch:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "launch.log"
        self.stop_request = path / ".stop"
        self.snapshot = path / "code"  # the user's Python files as they were
        self.variables = path / "variables.json"  # hashes of the command's environment
        self._driver = path / "driver.json"
        self._submissions = path / "submissions"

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

    def array(self, name: str) -> Path:
        """Return the file that lists the jobs of each allocation in an array."""
        return self.path / "arrays" / f"{name}.json"

    def clear_driver(self) -> None:
        self._driver.unlink(missing_ok=True)

    def set_driver(self, pid: int) -> None:
        write_json(self._driver, Holder(host=socket.gethostname(), processes=[Process.of(pid)]).model_dump())

    def driver_alive(self) -> bool:
        """Return whether the process that follows the launch still does, on this machine."""
        driver = try_model(Holder, self._driver)
        return bool(driver and driver.host == socket.gethostname() and driver.processes[0].alive())

    def add_submissions(self, submissions: list[Submission]) -> None:
        name = f"{submissions[0].slurm_job}.json"
        write_json(self._submissions / name, [submission.model_dump() for submission in submissions])

    def submissions(self) -> list[Submission]:
        batches = (try_model(_Batch, path) for path in sorted(self._submissions.glob("*.json")))
        return [submission for batch in batches if batch for submission in batch.root]
