"""Plans, runs and loads a study from Python. The command line takes the same steps."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ablate import load
from ablate.arguments import parse_request
from ablate.launch import session
from ablate.launch.backends.base import OnPoll, backend_for
from ablate.launch.prospects import stall
from ablate.planning.hydra.overrides import quoted
from ablate.planning.planner import Planned, notices, plan_study, save, shown_results
from ablate.planning.sweep import Request
from ablate.report.build import Report
from ablate.scheduling.graph import Job
from ablate.scheduling.scheduler import OUTSTANDING, UNSUCCESSFUL, Scheduler, States, is_finished, needed_runs
from ablate.spec.errors import UserError as UserError
from ablate.spec.secrets import hidden
from ablate.store.launches import Launch

if TYPE_CHECKING:
    from ablate.report.frames import Results

log = logging.getLogger("ablate")


@dataclass(frozen=True)
class PlannedRun:
    """One arm at one seed.

    Attributes:
        block: The part of the study that it is compared in. It is empty unless `by=` splits the study.
        arm: The arm's name.
        seed: The seed.
        id: The id of its result.
        done: Whether it was trained and evaluated already when the plan was made.
        needed: False if only results still to come may ask for it, as with `decide.margin` or `tune`.
        config: Its resolved settings, as in its `config.json`.
    """

    block: str
    arm: str
    seed: int
    id: str
    done: bool
    needed: bool
    config: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Plan:
    """What `ablate.plan` returns, and `--dry_run` shows.

    Attributes:
        name: The study's name.
        path: The folder that the study will have.
        runs: Each arm at each seed.
        warnings: Flaws in the design, and why finished runs would be made again.

    Example:
        missing = [run for run in ablate.plan(["seed=1,2,3"]).runs if run.needed and not run.done]
    """

    name: str
    path: Path
    runs: list[PlannedRun]
    warnings: list[str]
    _request: Request = field(repr=False, compare=False)
    _results: frozenset[str] = field(repr=False)  # the ids of all that it makes


class RunsFailed(Exception):
    """`ablate.run` has written the table, but some jobs failed, diverged or were cancelled.

    Attributes:
        results: What the other runs gave, as `ablate.load` returns it.
        causes: What went wrong, by the name of the job.

    Example:
        try:
            results = ablate.run(["seed=1,2,3"])
        except ablate.RunsFailed as error:
            results = error.results
    """

    def __init__(self, results: "Results", causes: dict[str, str]) -> None:
        super().__init__(results, causes)  # so that it can be pickled, as a process pool does
        self.results, self.causes = results, causes

    def __str__(self) -> str:
        lines = [f"{label}: {cause}" for label, cause in self.causes.items()]
        return "\n".join(
            [
                "some jobs did not finish; repeat the call to retry them (diverged runs are not retried)",
                *lines,
            ]
        )


@contextmanager
def _hiding_keys() -> Iterator[None]:
    """Keep keys out of an error's message, as the command does. A notebook saves what it shows."""
    try:
        yield
    except UserError as error:
        raise UserError(hidden(str(error))) from None


@_hiding_keys()
def plan(overrides: Sequence[str]) -> Plan:
    """Compose and check a study, and return what running it would do. This starts no job.

    Args:
        overrides: The words of the command line, such as `"seed=1,2"` or `"--quick_test"`. They need no `-m`.
            Paths are relative to the working directory.

    Raises:
        UserError: A setting or a file is wrong.

    Example:
        plan = ablate.plan(["reward=baseline,uniform", "seed=42,43,44"])
        print(plan.name, len(plan.runs), plan.warnings)
    """
    request = parse_request(overrides)
    planned = plan_study(request)
    study = planned.study
    needed = {run.path for run in needed_runs(study)}
    runs = [
        PlannedRun(
            run.block,
            run.arm,
            run.seed,
            run.id,
            is_finished(study, run),
            run.path in needed,
            study.plan.settings_of(run),
        )
        for run in study.plan.runs
    ]
    warnings = [message for severity, message in notices(planned) if severity != "info"]
    return Plan(study.plan.name, study.path, runs, warnings, request, frozenset(shown_results(study.plan)))


@_hiding_keys()
def run(plan_or_overrides: Plan | Sequence[str]) -> "Results":
    """Do the work that a study lacks, write its table, and return its results as `ablate.load` does.

    Jobs run in processes of their own, here or on SLURM, and this waits for them. Warnings and progress go
    to the logger `ablate`. After a `KeyboardInterrupt`, the same call goes on from the checkpoints.

    Args:
        plan_or_overrides: A plan, or what `ablate.plan` takes.

    Raises:
        UserError: A setting or a file is wrong, or has changed since the plan was made.
        RunsFailed: Some jobs did not finish.

    Example:
        results = ablate.run(["reward=baseline,uniform", "seed=42,43,44"])
        print(results.scores.groupby(["arm", "step", "metric"])["value"].mean())
    """
    if isinstance(plan_or_overrides, Plan):
        planned = _plan_again(plan_or_overrides)
    else:
        planned = plan_study(parse_request(plan_or_overrides))
    for severity, message in notices(planned):
        log.log(logging.INFO if severity == "info" else logging.WARNING, "%s", message)
    launch = start(planned)
    if launch:
        follow(launch, _ProgressLog(launch))
    ending = finish(planned, launch)
    for note in ending.notes:
        log.warning("%s", note)
    results = load(planned.study.path)
    if ending.failures:
        raise RunsFailed(results, ending.failures)
    return results


@_hiding_keys()
def reward_fn(
    study: str | os.PathLike[str],
    arm: str,
    root: str | os.PathLike[str] = "artifacts",
    signature: Literal["trl", "verl"] = "trl",
    step: int | Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Return an arm's total reward, with its weights, gates and curriculum, for stock TRL or for verl.

    Args:
        study: Its folder, or its name under `root`.
        arm: The arm's name, as `BLOCK/ARM` where the study has blocks.
        signature: `trl` gives one of TRL's `reward_funcs`, and `verl` gives a `compute_score`.
        step: The finished updates, or a function that returns them. By default TRL's own count. verl passes
            none, so there an arm with a curriculum needs it.

    Raises:
        UserError: There is no such arm, or no single function can give its reward.

    Example:
        reward = ablate.reward_fn("prompts", arm="reward.weights.brevity=1")
    """
    from ablate.planning.portable import PortableReward

    if signature not in ("trl", "verl"):
        raise UserError(f"signature={signature!r}: choose from trl, verl")
    reward = PortableReward(os.fspath(study), arm, Path(root), step)
    return reward.for_trl() if signature == "trl" else reward.for_verl()


# The steps of `run`, which the command line takes too, with its own display between them.


@dataclass
class Ending:
    report: Report
    notes: list[str]
    failures: dict[str, str]  # the cause, by the job's label


def start(planned: Planned) -> Launch | None:
    """Save the study, and return a launch of its missing jobs, or None if there are none."""
    backend_for(planned.launcher).check_machine(planned.study, planned.launcher)
    return session.begin(save(planned), planned.launcher, planned.train, planned.matcher.sources())


def new_notes(launch: Launch, told: set[str]) -> list[str]:
    """Return what the launch has to say of its queue, beyond `told`, and add it to that."""
    notes = [text for topic, text in launch.notes().items() if topic != "stalled" and text not in told]
    told.update(notes)
    return notes


def follow(launch: Launch, on_poll: OnPoll) -> None:
    """Return once the launch is over."""
    try:
        backend_for(launch.order.launcher).follow(launch, on_poll)
    finally:
        launch.clear_driver()  # a notebook's process lives on


def finish(planned: Planned, launch: Launch | None) -> Ending:
    """Write the table, and find out what went wrong."""
    study = planned.study
    report, tracked = session.wrap_up(study)
    notes = [tracked] if tracked else []
    changes = planned.matcher.changed_since(shown_results(study.plan)) if launch else []
    if changes:
        notes.append(
            f"Since this command began, {'; '.join(changes[:4])}. The table shows results for the old "
            "inputs; run the command again to bring it up to date"
        )
    if (
        launch
        and backend_for(planned.launcher).has_queue
        and (stalled := stall(study, planned.train, launch))
    ):
        notes.append(stalled)
    return Ending(report, notes, _causes(Scheduler.of_study(study, planned.train).look()))


def _causes(now: States) -> dict[str, str]:
    """Return why each unfinished job ended. Jobs that share a label, as two warm starts do, get numbers."""
    causes = {}
    seen: Counter[str] = Counter()
    for job, state in now.items():
        # A checkpoint that was never saved cannot be evaluated. The report lists it; it is nobody's failure.
        if job.wanted and state in (*UNSUCCESSFUL, *OUTSTANDING):
            seen[job.label] += 1
            number = f" ({seen[job.label]})" if seen[job.label] > 1 else ""
            causes[job.label + number] = job.folder.record().error or state
    return causes


def _plan_again(earlier: Plan) -> Planned:
    """Plan against today's store and files, and refuse if that gives other runs than were shown."""
    request = earlier._request
    planned = plan_study(request)
    if planned.study.plan.name != earlier.name:  # it holds `${now:...}`
        name = earlier.name.removesuffix("-quick") if request.quick_test else earlier.name
        planned = plan_study(replace(request, overrides=[*request.overrides, f"name={quoted(name)}"]))
    if shown_results(planned.study.plan).keys() != earlier._results:
        raise UserError(
            f"the plan of {earlier.name} is outdated, since a file, a variable or the study has changed; "
            "call ablate.plan again"
        )
    return planned


class _ProgressLog:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._told: set[str] = set()
        self._last: dict[Job, str] = {}

    def __call__(self, now: States) -> None:
        for note in new_notes(self._launch, self._told):
            log.warning("%s", note)
        for job, state in now.items():
            if self._last.get(job, state) != state and state in ("running", "done", *UNSUCCESSFUL):
                log.info("%s %s", job.label, state)
            self._last[job] = state
