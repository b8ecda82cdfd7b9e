"""Starts the W&B mirror: beside a training job, and once more for the results. Neither ever raises."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ablate.launch import processes
from ablate.scheduling.graph import Job
from ablate.scheduling.scheduler import needed_runs, run_state
from ablate.spec.config import TrackingConfig
from ablate.spec.ids import digest
from ablate.spec.plan import Run
from ablate.store.logs import MaskedLog
from ablate.store.study import Study

FLUSH_SECONDS = 45  # for each run
# They would make every run the same one.
_OF_ONE_RUN = (
    "WANDB_RUN_ID",
    "WANDB_NAME",
    "WANDB_RESUME",
    "WANDB_RUN_GROUP",
    "WANDB_SWEEP_ID",
    "WANDB_SERVICE",
)


@contextmanager
def following(job: Job) -> Iterator[None]:
    """Send a training job's steps as they are saved. What is missed is sent with the results."""
    mirror = _start(job.study, "follow", [job.run]) if job.stage == "train" else None
    try:
        yield
    finally:
        if mirror:
            _finish(mirror, FLUSH_SECONDS)


def send_results(study: Study, summary: dict[str, Any]) -> str | None:
    """Send what is missing, with the evaluations and the table. Returns any word for the user."""
    tracking = _tracking(study)
    if not _is_on(tracking):
        return None
    runs = [run for run in needed_runs(study) if run_state(study, run)[0] not in ("pending", "running")]
    stamp = digest([str(study.path), tracking.model_dump(), _mode(tracking), summary])
    if not study.store.recall("tracked", stamp):
        mirror = _start(study, "results", runs)
        if not (mirror and _finish(mirror, FLUSH_SECONDS * (1 + len(runs)))):
            log = study.path / "wandb" / "mirror.log"
            return f"W&B did not get all results; the same command sends them again. See {log}"
        study.store.remember("tracked", stamp, True)
    if _mode(tracking) == "offline":
        return f"To upload to W&B: wandb sync '{study.path}'/wandb/offline-run-*"
    return None


def _tracking(study: Study) -> TrackingConfig:
    return study.plan.config_of(study.plan.runs[0]).tracking


def _is_on(tracking: TrackingConfig) -> bool:
    return tracking.backend != "none" and os.environ.get("WANDB_MODE") != "disabled"


def _mode(tracking: TrackingConfig) -> str:
    return tracking.mode or ("offline" if os.environ.get("WANDB_MODE") in ("offline", "dryrun") else "online")


def _start(study: Study, action: str, runs: list[Run]) -> "subprocess.Popen[bytes] | None":
    tracking, folder = _tracking(study), study.path / "wandb"
    if not _is_on(tracking):
        return None
    environment = {name: value for name, value in os.environ.items() if name not in _OF_ONE_RUN}
    environment["WANDB_ERROR_REPORTING"] = "false"
    # An offline table is staged until it is synced, perhaps from another node.
    environment["WANDB_DATA_DIR"] = environment["WANDB_CACHE_DIR"] = str(folder)
    command = [sys.executable, "-P", "-m", "ablate.launch.wandb_mirror", str(study.path)]
    command += [tracking.model_dump_json(), _mode(tracking), action, *(run.path for run in runs)]
    try:
        folder.mkdir(exist_ok=True)
        with MaskedLog.open(folder / "mirror.log") as log:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log.pipe, stderr=log.pipe
            )
    except OSError:
        return None


def _finish(mirror: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        with suppress(subprocess.TimeoutExpired):
            mirror.communicate(timeout=seconds)
    finally:
        if mirror.poll() is None:
            processes.kill_trees([mirror.pid])
    return mirror.wait() == 0
