"""A study as a graph: jobs, and the artifacts that each needs and makes.

The graph follows from the plan alone, and is never stored. Building it reads no result.
"""

from bisect import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ablate.scheduling.sharing import leaders
from ablate.spec.config import LOOKS
from ablate.spec.plan import Cell, Plan, Run, Stage
from ablate.store.cells import CellFolder
from ablate.store.jobs import JobFolder
from ablate.store.runs import RunFolder
from ablate.store.study import Study, policy_of

STAGES: tuple[Stage, ...] = ("warm_start", "train", "evaluate")
_WHOLE = 1 << 50  # more progress than any unfinished job reaches


@dataclass(frozen=True)
class Artifact:
    """A start policy, a checkpoint, a run's final weights, or the scores of one cell."""

    maker: str  # the key of the job that writes it
    path: Path
    is_scores: bool = False

    def exists(self) -> bool:
        """Return whether it is whole. Weights appear by a rename, and scores must also be readable."""
        return CellFolder(self.path).summary() is not None if self.is_scores else self.path.is_dir()


@dataclass(frozen=True, kw_only=True)
class Beginning(Artifact):
    """The first steps of the run at `path`, which its maker trains too, and hands over."""

    step: int
    leader: RunFolder = field(compare=False)
    follower: RunFolder = field(compare=False)

    def exists(self) -> bool:
        """Return whether the wait is over: the follower has steps, or the leader will not hand these over."""
        leader, follower = self.leader, self.follower
        if leader.path.exists() and (
            leader.is_alone or max([leader.last_saved_step(), *leader.offered_steps()]) > self.step
        ):
            return True
        if not follower.path.exists():
            return False
        is_offered = any(step >= self.step for step in follower.offered_steps())
        return is_offered or follower.is_alone or bool(follower.last_saved_step())


@dataclass(eq=False)
class Job:
    """A warm start, a training run, or the evaluation of one checkpoint on all of its benchmarks."""

    study: Study
    stage: Stage
    key: str
    folder: JobFolder
    run: Run  # the first that needs it
    makes: list[Artifact] = field(default_factory=list)  # it is done once all of these exist
    needs: list[Artifact] = field(default_factory=list)  # it cannot start without these
    waits_for: list[Artifact] = field(default_factory=list)  # it lets these come first, if they still can
    wanted: bool = True  # False for training that this launch leaves alone
    step: int = 0  # of the checkpoint that it evaluates
    cells: list[tuple[Run, Cell]] = field(default_factory=list)
    # It waits for these too, longest first. It can train them itself, so it makes no spare job needed.
    shares: list[Beginning] = field(default_factory=list)

    @property
    def label(self) -> str:
        if self.stage == "warm_start":
            return f"{self.run.block} warm start".strip()
        if self.stage == "train":
            return self.run.label
        if self.run.start and not self.step:
            return f"{self.run.block} start policy evaluation".strip()
        return f"{self.run.label} evaluation" + (f" at step {self.step}" if self.is_intermediate else "")

    @property
    def is_intermediate(self) -> bool:
        """Whether it only adds a point to a learning curve."""
        return 0 < self.step != self.run.steps

    @property
    def unit(self) -> str:
        """What its progress counts."""
        return "question" if self.stage == "evaluate" else "step"

    @property
    def run_folder(self) -> RunFolder:
        assert isinstance(self.folder, RunFolder)
        return self.folder

    def done(self) -> bool:
        return all(artifact.exists() for artifact in self.makes)

    def missing_cells(self) -> list[tuple[Run, Cell]]:
        return [(run, cell) for run, cell in self.cells if not self.study.cell_folder(run, cell).summary()]

    def reached(self) -> int:
        """Return how much of the job is safely on disk, in its own units. It never falls."""
        if self.stage != "evaluate":
            return _WHOLE if self.done() else self.run_folder.last_saved_step()
        folders = (self.study.cell_folder(run, cell) for run, cell in self.cells)
        return sum(_WHOLE if folder.summary_file.exists() else folder.appended_bytes() for folder in folders)


Graph = dict[str, Job]


def graph_of(study: Study, train: Collection[str] | None = None, runs: Iterable[Run] | None = None) -> Graph:
    """Return a study's jobs by key. Each comes after the jobs that it depends on.

    The order is also the one in which to take them: whole results come early, and learning curves last.

    Args:
        train: The ids of the only runs to train. The default is all.
        runs: The runs to include. The default is all of the plan's.
    """
    graph: Graph = {}
    runs = in_order(study.plan) if runs is None else list(runs)
    for run in runs:
        wanted = train is None or run.id in train
        start = _add_warm_start(graph, study, run, wanted)
        if run.steps:
            # The config of a reused run differs from the one that its id stands for.
            _add_training(graph, study, run, start, wanted and not run.reused)
        for cell in (*run.start_cells, *run.cells):
            weights = [_checkpoint(study, run, cell.step)] if cell.step else start
            _add_cell(graph, study, run, cell, weights)
    _add_shares(graph, study.plan, runs)
    jobs = sorted(graph.values(), key=lambda job: (job.stage != "warm_start", job.is_intermediate))
    return {job.key: job for job in jobs}


def subgraph(graph: Graph, keys: Iterable[str]) -> Graph:
    """Return these jobs, and those that they cannot do without."""
    kept = set(keys)
    for job in reversed(graph.values()):
        if job.key in kept:
            kept.update(artifact.maker for artifact in (*job.needs, *job.waits_for))
    return {key: job for key, job in graph.items() if key in kept}


def warm_start_key(run: Run) -> str:
    return f"warm_start-{policy_of(run, 0)}"


def training_key(run_id: str) -> str:
    return f"train-{run_id}"


def evaluation_key(run: Run, step: int) -> str:
    return f"evaluate-{policy_of(run, step)}-{step}"


def keys_of(run: Run) -> list[str]:
    """Return the keys of the jobs that a run may have."""
    evaluations = (evaluation_key(run, cell.step) for cell in (*run.start_cells, *run.cells))
    return [warm_start_key(run), training_key(run.id), *evaluations]


def in_order(plan: Plan) -> list[Run]:
    """Return the runs look by look, after any tuning, so that all comparisons go on side by side."""
    if not plan.is_adaptive:
        return plan.runs
    looks = {seed: bisect(LOOKS, place) if plan.margin else 0 for place, seed in enumerate(plan.seeds)}
    baselines = {(block.label, plan.baseline_row(block)) for block in plan.blocks}
    first = {(arm.block, arm.name) for arm in plan.arms if (arm.block, arm.row_name) in baselines}
    # A fork comes after its parent.
    return sorted(
        plan.runs, key=lambda r: (1,) if r.fork else (0, looks.get(r.seed, -1), (r.block, r.arm) not in first)
    )


def _add_warm_start(graph: Graph, study: Study, run: Run, wanted: bool) -> list[Artifact]:
    """Add the run's warm start, if it has one, and return what that makes."""
    if not study.plan.setup_of(run).config["warm_start"]["steps"]:
        return []
    key, folder = warm_start_key(run), study.store.start(policy_of(run, 0))
    if key not in graph:
        graph[key] = Job(study, "warm_start", key, folder, run, [Artifact(key, folder.final)], wanted=False)
    graph[key].wanted |= wanted
    return graph[key].makes


def _add_training(graph: Graph, study: Study, run: Run, start: list[Artifact], wanted: bool) -> None:
    key, folder = training_key(run.id), study.run_folder(run)
    if key in graph:
        return
    job = Job(study, "train", key, folder, run, [Artifact(key, folder.final)], start, wanted=wanted)
    # A fork that has begun does without its parent's checkpoint, and any other names it when it fails.
    if run.fork and training_key(run.fork.run) in graph:
        job.waits_for = [_checkpoint(study, graph[training_key(run.fork.run)].run, run.fork.step)]
    graph[key] = job


def _add_shares(graph: Graph, plan: Plan, runs: list[Run]) -> None:
    for run_id, shares in leaders(plan, runs).items():
        job = graph[training_key(run_id)]
        for run, step in shares:
            leader = graph[training_key(run.id)]
            ours, theirs = job.run_folder, leader.run_folder
            job.shares.append(Beginning(leader.key, ours.path, step=step, leader=theirs, follower=ours))


def _add_cell(graph: Graph, study: Study, run: Run, cell: Cell, weights: list[Artifact]) -> None:
    key = evaluation_key(run, cell.step)
    if key not in graph:
        folder = study.store.evaluation(policy_of(run, cell.step), cell.step)
        graph[key] = Job(study, "evaluate", key, folder, run, needs=weights, step=cell.step)
    job = graph[key]
    if all(cell.id != known.id for _, known in job.cells):
        job.cells.append((run, cell))
        job.makes.append(Artifact(key, study.cell_folder(run, cell).path, is_scores=True))


def _checkpoint(study: Study, run: Run, step: int) -> Artifact:
    folder = study.run_folder(run)
    return Artifact(training_key(run.id), folder.final if step == run.steps else folder.checkpoint(step).path)
