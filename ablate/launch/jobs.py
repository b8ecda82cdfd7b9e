"""A study as jobs: warm starts, training runs, and evaluations of one checkpoint each."""

from dataclasses import dataclass, field
from typing import Literal

from ablate.spec.plan import Cell, Run, State
from ablate.spec.plan import Stage as Stage
from ablate.store.jobs import JobFolder
from ablate.store.runs import RunFolder
from ablate.store.study import Study, policy_of

STAGES: tuple[Stage, ...] = ("warm_start", "train", "evaluate")

Readiness = Literal["ready", "waiting", "impossible"]

_WHOLE = 1 << 50  # more than any unfinished job reaches


@dataclass
class Job:
    study: Study
    stage: Stage
    key: str
    folder: JobFolder
    run: Run  # the first that needs it
    needs: "Job | None" = None
    step: int = 0
    cells: list[tuple[Run, Cell]] = field(default_factory=list)
    wanted: bool = True  # False for training that this launch leaves alone
    _done: bool = False

    @property
    def label(self) -> str:
        if self.stage == "warm_start":
            return " ".join(filter(None, [self.run.block, "warm start"]))
        if self.stage == "train":
            return self.run.label
        owner = (
            self.run.label if self.step or not self.run.start else f"{self.run.block} start policy".strip()
        )
        return f"{owner} evaluation" + (f" at step {self.step}" if 0 < self.step != self.run.steps else "")

    @property
    def unit(self) -> str:
        """What its progress counts."""
        return "question" if self.stage == "evaluate" else "step"

    @property
    def run_folder(self) -> RunFolder:
        assert isinstance(self.folder, RunFolder)
        return self.folder

    def missing_cells(self) -> list[tuple[Run, Cell]]:
        return [(run, cell) for run, cell in self.cells if not self.study.cell_folder(run, cell).summary()]

    def done(self) -> bool:
        if not self._done:
            self._done = not self.missing_cells() if self.stage == "evaluate" else self.run_folder.done
        return self._done

    def state(self) -> State:
        if self.done():
            return "done"
        state = self.folder.unfinished_state()
        return "done" if self.done() else state  # it may have finished, and let go, in between

    def reached(self) -> int:
        """How much of the job is safely on disk, in its own units. It never falls."""
        if self.stage == "evaluate":
            folders = (self.study.cell_folder(run, cell) for run, cell in self.cells)
            return sum(
                _WHOLE if folder.summary_file.exists() else folder.appended_bytes() for folder in folders
            )
        return _WHOLE if self.done() else self.run_folder.last_saved_step()

    def readiness(self) -> Readiness:
        """Whether what it needs exists, may still come, or never will."""
        if self.needs is None or self._has_checkpoint():
            return "ready"
        if self.needs.outstanding():
            return "waiting"
        return "ready" if self._has_checkpoint() or (self.needs.done() and not self.step) else "impossible"

    def outstanding(self) -> bool:
        """Whether it is yet to be done, and can be."""
        state = self.state()
        return state == "running" or (self.wanted and state == "pending" and self.readiness() != "impossible")

    def _has_checkpoint(self) -> bool:
        if not self.step or self.needs is None:
            return False
        trained = self.needs.run_folder
        return trained.done if self.step == self.run.steps else trained.checkpoint(self.step).path.is_dir()


def jobs_of(study: Study, train: list[str] | None = None) -> list[Job]:
    """In the order in which to take them: whole results come early, and learning curves fill the gaps.

    `train` holds the ids of the only runs to train.
    """
    jobs: dict[str, Job] = {}
    store = study.store
    for run in study.plan.runs:
        start = trained = None
        asked = train is None or run.id in train
        if study.plan.setup_of(run).config["warm_start"]["steps"]:
            start_id = policy_of(run, 0)
            start = Job(
                study, "warm_start", f"warm_start-{start_id}", store.start(start_id), run, wanted=False
            )
            start = jobs.setdefault(start.key, start)
            start.wanted |= asked
        if run.steps:
            wanted = asked and not run.reused  # its config is no longer the one that its id stands for
            trained = Job(study, "train", f"train-{run.id}", store.run(run.id), run, start, wanted=wanted)
            trained = jobs.setdefault(trained.key, trained)
        for cell in (*run.start_cells, *run.cells):
            policy, needs = policy_of(run, cell.step), trained if cell.step else start
            folder = store.evaluation(policy, cell.step)
            job = Job(study, "evaluate", f"evaluate-{policy}-{cell.step}", folder, run, needs, cell.step)
            job = jobs.setdefault(job.key, job)
            if all(cell.id != known.id for _, known in job.cells):
                job.cells.append((run, cell))
    for job in jobs.values():
        # A fork that is made again waits for its new parent.
        if job.stage == "train" and job.run.fork and not job.run_folder.checkpoints():
            parent = jobs.get(f"train-{job.run.fork.run}")
            has_start = parent and parent.run_folder.checkpoint(job.run.fork.step).path.is_dir()
            if parent and not has_start and parent.outstanding():
                job.needs = parent
    return sorted(jobs.values(), key=lambda job: (job.stage != "warm_start", 0 < job.step != job.run.steps))
