"""Decides the state of every job. Local slots, SLURM, `status` and the report all ask here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ablate.scheduling.graph import (
    Artifact,
    Graph,
    Job,
    evaluation_key,
    graph_of,
    keys_of,
    subgraph,
    training_key,
    warm_start_key,
)
from ablate.scheduling.needs import Needs
from ablate.spec.plan import Run, State
from ablate.store.launches import Launch
from ablate.store.study import Study

JobState = Literal[
    "ready",  # it can start now
    "waiting",  # for an artifact that is still to come
    "blocked",  # by an artifact that will not come
    "skipped",  # this launch leaves it alone
    "spare",  # the study's results have not asked for it
    "running",
    "done",
    "failed",
    "diverged",
    "cancelled",
]
States = dict[Job, JobState]
OUTSTANDING: tuple[JobState, ...] = ("ready", "waiting", "running")
UNSUCCESSFUL: tuple[JobState, ...] = ("failed", "diverged", "cancelled")


@dataclass
class Snapshot:
    """What the store holds of a graph at one moment."""

    artifacts: Collection[Artifact] = ()  # those that exist
    activity: Mapping[str, State] = field(default_factory=dict)  # by job; one that is left out is pending
    spare: Collection[str] = ()  # the jobs of seeds that no open comparison needs, or of values not chosen


def states(graph: Graph, snapshot: Snapshot) -> States:
    """Return the state of each job, in the graph's order. This reads nothing but its arguments.

    Example:
        ready = [job for job, state in states(graph, take_snapshot(graph)).items() if state == "ready"]
    """
    found: States = {}

    def is_coming(artifact: Artifact) -> bool:
        return artifact not in snapshot.artifacts and found[graph[artifact.maker]] in OUTSTANDING

    for job in graph.values():
        activity = snapshot.activity.get(job.key, "pending")
        if all(artifact in snapshot.artifacts for artifact in job.makes):
            found[job] = "done"
        elif job.key in snapshot.spare:
            found[job] = "spare"
        elif activity != "pending":
            found[job] = activity
        elif not job.wanted:
            found[job] = "skipped"
        elif not all(artifact in snapshot.artifacts or is_coming(artifact) for artifact in job.needs):
            found[job] = "blocked"
        elif any(is_coming(artifact) for artifact in (*job.needs, *job.waits_for, *job.shares)):
            found[job] = "waiting"
        else:
            found[job] = "ready"
    return found


def take_snapshot(graph: Graph, known: Collection[Artifact] = frozenset()) -> Snapshot:
    """Read from the store what `states` needs. The artifacts in `known` are taken to exist."""
    unfinished = [job for job in graph.values() if not all(artifact in known for artifact in job.makes)]
    # In this order, a job that ends meanwhile is seen as running or as done, and blocks no other.
    activity = {job.key: job.folder.unfinished_state() for job in unfinished if job.folder.path.exists()}
    results = [artifact for job in unfinished for artifact in job.makes]
    inputs = [artifact for job in unfinished for artifact in (*job.needs, *job.waits_for, *job.shares)]
    found = [artifact for artifact in dict.fromkeys(results + inputs) if artifact.exists()]
    return Snapshot({*known, *found}, activity)


class Scheduler:
    """Follows one graph over time. It does not look at a finished job twice.

    Example:
        scheduler = Scheduler.of(launch)
        while outstanding(scheduler.look()): ...
    """

    def __init__(self, graph: Graph, needs: Needs | None = None) -> None:
        """Without `needs`, every job of the graph is needed."""
        self.graph = graph
        self._needs = needs
        self._needed: Graph = {} if needs else graph
        self._results: set[Artifact] = set()

    @classmethod
    def of(cls, launch: Launch) -> "Scheduler":
        return cls.of_study(launch.study, launch.order.train)

    @classmethod
    def of_study(cls, study: Study, train: Collection[str] | None = None) -> "Scheduler":
        return cls(graph_of(study, train), needs_of(study) if study.plan.is_adaptive else None)

    def look(self) -> States:
        """Return the state of each job, as the store shows it now."""
        snapshot = take_snapshot(self._needed, self._results)
        # After the snapshot, so that the last run of a look is never done before the next seeds are needed.
        while self._needs_have_changed():
            snapshot = take_snapshot(self._needed, self._results)
        snapshot.spare = self.graph.keys() - self._needed.keys()
        now = states(self.graph, snapshot)
        self._results = {artifact for job, state in now.items() if state == "done" for artifact in job.makes}
        return now

    def _needs_have_changed(self) -> bool:
        if not self._needs:
            return False
        keys = (key for run in self._needs.standing().runs for key in keys_of(run))
        before, self._needed = self._needed, subgraph(self.graph, keys)
        return before.keys() != self._needed.keys()


def needs_of(study: Study) -> Needs:
    return Needs(study, lambda run: run_state(study, run)[0])


def needed_runs(study: Study) -> list[Run]:
    """Return the runs that a study has come to need. That is all, unless it has a margin or tunes."""
    return needs_of(study).standing().runs


def outstanding(now: States) -> list[Job]:
    """Return the jobs that are yet to be done, and can be."""
    return [job for job, state in now.items() if state in OUTSTANDING]


def next_jobs(now: States, slots: int = 1, training_first: bool = False) -> list[Job]:
    """Return the jobs that can start, best first.

    Towards the end all training goes first, so that evaluations are left to fill the idle slots.
    """
    ready = [job for job, state in now.items() if state == "ready"]
    training_left = sum(job.stage != "evaluate" for job in outstanding(now))
    if training_first or (slots > 1 and training_left <= 3 * slots):
        ready.sort(key=lambda job: job.stage == "evaluate")
    return ready


def shown_state(state: JobState) -> State:
    """Return the word that users see. It does not tell why a job has not begun."""
    if state == "ready" or state == "waiting" or state == "blocked" or state == "skipped" or state == "spare":
        return "pending"
    return state


def is_finished(study: Study, run: Run) -> bool:
    """Return whether a run's last checkpoint is evaluated."""
    last = max(cell.step for cell in run.cells)
    return all(study.is_evaluated(run, cell) for cell in run.cells if cell.step == last)


def run_state(study: Study, run: Run) -> tuple[State, str | None]:
    """Return a run's state, and the cause if it went wrong. It is that of its first unfinished job."""
    if study.plan.standalone:  # imported or exported, and so without jobs
        record = study.run_folder(run).record()
        return record.state, record.error
    if is_finished(study, run):
        return "done", None
    graph = graph_of(study, runs=[run])
    now = Scheduler(graph).look()
    job, stage = graph.get(training_key(run.id)), ""
    if job is None or now[job] == "done":
        job, stage = graph[evaluation_key(run, max(cell.step for cell in run.cells))], "evaluation: "
    state = shown_state(now[job])
    warm_start = graph.get(warm_start_key(run))
    if state == "pending" and warm_start and now[warm_start] in ("failed", "diverged"):
        return "failed", f"warm start: {warm_start.folder.record().error or now[warm_start]}"
    error = job.folder.record().error if state in UNSUCCESSFUL else None
    return state, stage + error if error else None
