"""Gets what the arms need: from the store, or else from a warm start and one worker process."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ablate.check.needs import Need
from ablate.check.records import Pace, Sample
from ablate.dependencies import journal
from ablate.dependencies.planned import runs_users_code
from ablate.dependencies.present import Present
from ablate.launch import processes
from ablate.launch.backends.base import OnPoll, backend_for
from ablate.launch.backends.local import slots_for
from ablate.launch.environment import for_jobs
from ablate.planning.preflight.client import JOURNAL, VARIABLES
from ablate.scheduling.graph import graph_of
from ablate.scheduling.scheduler import Scheduler, shown_state
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.spec.nvidia import VISIBLE
from ablate.store.files import intact_model, remove, try_json, write_json
from ablate.store.jobs import CheckFolder
from ablate.store.logs import MaskedLog
from ablate.store.study import Study

POLL_SECONDS = 0.1


class CheckFailed(Exception):
    """The start policy could not be made or sampled, through no mistake that can be named."""


class Display(Protocol):
    """Each method gives what to call now and then while that work goes on."""

    def warm_start(self) -> AbstractContextManager[OnPoll]: ...

    def sampling(self, folders: list[CheckFolder]) -> AbstractContextManager[Callable[[], None]]: ...


@dataclass
class Gathered:
    samples: dict[tuple[str, str], Sample] = field(default_factory=dict)
    paces: dict[tuple[str, str | None], Pace] = field(default_factory=dict)
    untimed: str | None = None  # why a pace is missing

    def sample(self, need: Need) -> Sample | None:
        return self.samples.get((need.samples, need.scores))

    def pace(self, need: Need) -> Pace | None:
        return self.paces.get((need.samples, need.pace))


def gather(study: Study, launcher: LauncherConfig, needs: Sequence[Need], display: Display) -> Gathered:
    needs = list({(need.samples, need.scores, need.pace): need for need in needs}.values())
    present = Present(study.store, Path(study.plan.project or "."), launcher)
    for need in {need.samples: need for need in needs}.values():
        _forget_outdated(study.store.check(need.samples), need, present)
    found = _stored(study, needs)
    if all(found.sample(need) and (found.pace(need) or not need.pace) for need in needs):
        return found
    here = _on_this_machine(launcher)
    backend_for(here).check_gpus(study, here)
    _make_start_policies(study, here, {need.start for need in needs}, display)
    cause, bad_input = _run_worker(study, needs, display, present, slots_for(study, here)[0])
    found = _stored(study, needs)
    if not all(map(found.sample, needs)):
        raise UserError(cause) if bad_input else CheckFailed(cause)
    found.untimed = cause if any(need.pace and not found.pace(need) for need in needs) else None
    return found


def _on_this_machine(launcher: LauncherConfig) -> LauncherConfig:
    """Return the launcher of a check, which samples in one process here, and makes its warm starts here."""
    one_process = {"processes": None, "nodes": 1, "accelerate": None, "kind": "local"}
    gpus = 0 if launcher.gpus_per_run == 0 else None
    services = launcher.services_of("warm_start") | launcher.services_of("train")
    return launcher.model_copy(update=one_process | {"gpus_per_run": gpus, "services": services})


def _forget_outdated(folder: CheckFolder, need: Need, present: Present) -> None:
    """Delete the scores if anything that the user's code used has changed."""
    used = journal.read(str(folder.journal))
    if not present.differs_from(used):
        return
    # A task of the user's own may have played otherwise too, unless only the rewards file is new.
    task = need.setup.config["task"]
    rewards = journal.name_of(task.get("rewards") or "", str(present.project))
    others = [] if task["_target_"].startswith("ablate.") else [e for e in used if e[1] != rewards]
    plays_otherwise = present.differs_from(others)
    folder.forget(episodes=plays_otherwise)
    remove(folder.journal)
    if not plays_otherwise:
        journal.extend(str(folder.journal), others)


def _stored(study: Study, needs: Sequence[Need]) -> Gathered:
    found = Gathered()
    for need in needs:
        folder = study.store.check(need.samples)
        if sample := found.sample(need) or intact_model(Sample, folder.scored(need.scores)):
            found.samples[need.samples, need.scores] = sample
        if need.pace and (pace := intact_model(Pace, folder.pace(need.pace))):
            found.paces[need.samples, need.pace] = pace
    return found


def _make_start_policies(study: Study, here: LauncherConfig, starts: set[str], display: Display) -> None:
    """Run the warm starts as a launch does, under the same ids, so that the sweep finds them done."""
    first = {run.start: run for run in reversed(study.plan.runs) if run.start in starts}
    runs = [run.model_copy(update={"steps": 0, "cells": [], "start_cells": []}) for run in first.values()]
    plain = {"runs": runs, "margin": None, "tuning_seeds": []}  # no result decides which of them are needed
    only_starts = Study(study.path, study.plan.model_copy(update=plain))
    jobs = [job for job in graph_of(only_starts).values() if not job.done()]
    if not jobs:
        return
    from ablate.launch.session import create_launch

    backend = backend_for(here)
    backend.check_machine(only_starts, here)
    for job in jobs:
        job.folder.reopen()
    launch = create_launch(only_starts, here, None, {})
    with display.warm_start() as poll:
        backend.follow(launch, poll)
    for job, state in Scheduler.of(launch).look().items():
        if state != "done":
            cause = job.folder.record().error or shown_state(state)
            raise CheckFailed(f"the {job.label} did not finish: {cause} (see {job.folder.log})")


def _run_worker(
    study: Study, needs: Sequence[Need], display: Display, present: Present, gpus: str
) -> tuple[str, bool]:
    """Sample, score and time. Return what would explain a gap, and whether that is the user's input."""
    folders = [study.store.check(key) for key in dict.fromkeys(need.samples for need in needs)]
    with ExitStack() as stack:
        for claim in filter(None, (folder.claims.take() for folder in folders)):  # keeps `gc` away
            stack.callback(claim.release)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        asked, answered = scratch / "needs.json", scratch / "failure.json"
        write_json(asked, [need.model_dump() for need in needs])
        if any(runs_users_code(need.setup.eval_inputs | need.setup.inputs) for need in needs):
            write_json(scratch / VARIABLES, present.hashes)
            stack.callback(_keep_journal, scratch / JOURNAL, folders)
        log = stack.enter_context(MaskedLog.open(folders[0].log, append=False)).pipe
        poll = stack.enter_context(display.sampling(folders))
        worker = subprocess.Popen(
            [sys.executable, "-m", "ablate.check.worker", str(study.store.root), str(asked), str(answered)],
            cwd=study.plan.project,
            env=for_jobs() | {VISIBLE: gpus},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(worker.wait)
        stack.callback(processes.kill_group, worker.pid)
        while worker.poll() is None:
            poll()
            with suppress(subprocess.TimeoutExpired):
                worker.wait(POLL_SECONDS)
        failure = try_json(answered)
    if failure and failure["bad_input"]:
        return failure["cause"], True
    cause = failure["cause"] if failure else f"the process ended with status {worker.returncode}"
    return f"{cause} (see {folders[0].log})", False


def _keep_journal(written: Path, folders: Sequence[CheckFolder]) -> None:
    used = journal.read(str(written))
    for folder in folders:
        journal.extend(str(folder.journal), used)
