"""Finds and frees what lies in the store that nothing needs."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ablate.dependencies.records import Records
from ablate.launch.backends.base import active_submissions, live_launches
from ablate.report.health import training_flags
from ablate.retrieval.factory import index_of
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.claims import Claims
from ablate.store.files import SCRATCH_SUFFIX, discard, remove_empty, require_within
from ablate.store.jobs import JobFolder
from ablate.store.launches import Launch
from ablate.store.models import Hub
from ablate.store.root import IndexFolder, Store, index_id
from ablate.store.study import META, Study, policy_of, study_paths

# A command that has just begun has not yet said that it is alive.
YOUNG_LAUNCH_SECONDS = 600


@dataclass
class Garbage:
    path: Path
    reason: str
    job: JobFolder | None = None  # whose claim protects it
    index: IndexFolder | None = None  # whose builders and servers do
    dry_run: Study | None = None  # only the files that it wrote are deleted

    @cached_property
    def size(self) -> int:
        """What deleting it frees: a file that is also linked from elsewhere counts for nothing."""
        paths = _files_of(self.dry_run) if self.dry_run else (self.path, *self.path.rglob("*"))
        files = [file.lstat() for file in paths if file.is_file()]
        links = Counter(stat.st_ino for stat in files)
        own = {stat.st_ino: stat.st_size for stat in files if stat.st_nlink <= links[stat.st_ino]}
        return sum(own.values())


def find_garbage(store: Store, checkpoints: bool, set_aside: bool, indexes: bool = False) -> list[Garbage]:
    """Return what can be deleted. A study that cannot be read, or a queue that is silent, is an error."""
    real = store.path.resolve()
    if real.parent != store.root and (study_paths(real.parent) or not (real / "format.json").exists()):
        raise UserError(
            f"{store.path} is a link to {real}, which does not belong to this root; nothing is freed"
        )
    launches = Launch.all(store)  # first, so that one that begins meanwhile is not among them
    live = live_launches(store, active_submissions(store))
    studies = list(map(Study.open, study_paths(store.root)))
    studies = [study for study in studies if not (study.plan.standalone or study.is_copy)]
    dry_runs = [study for study in studies if _is_disposable(study, store)]
    studies = [study for study in studies if study not in dry_runs]
    in_use = [*studies, *(launch.study for launch in live)]
    wanted = [(study, run) for study in in_use for run in study.plan.runs]
    if not set_aside:
        wanted += [(study, run) for study in studies for run in _kept_aside(study)]
    needs = _Needs(wanted)

    garbage = [*_unused_runs(store, needs), *_unused_evaluations(store, needs)]
    garbage += _unused_offers(store, needs, in_use)
    checks = [store.check(path.name) for path in _folders(store.checks)]
    garbage += [Garbage(folder.path, "the samples of a check", folder) for folder in checks]
    if not any(folder.claims.holder() for folder in checks):  # a check searches without having a study
        garbage += _unused_indexes(store, needs, indexes)
    if checkpoints:
        garbage += _spare_checkpoints(store, needs)
    for launch in launches:
        is_young = time.time() - launch.path.stat().st_mtime <= YOUNG_LAUNCH_SECONDS
        if not is_young and all(launch.path != other.path for other in live):
            garbage.append(Garbage(launch.path, "the files of a launch that is over"))
    if dry_runs and not any(folder.claims.holder() for folder in checks):
        garbage += _left_by_dry_runs(store, dry_runs, needs)
    for item in garbage:
        for path in (item.path, *([item.job.claims.folder] if item.job else [])):
            require_within(path, real)
    garbage += [Garbage(study.path, "the configs of a dry run", dry_run=study) for study in dry_runs]
    return [item for item in garbage if not (item.job and item.job.claims.holder())]


def _is_disposable(study: Study, store: Store) -> bool:
    """Return whether it is a dry run in this root, and not one that a link brings here."""
    return study.plan.dry_run and study.store.root == store.root


def _files_of(dry_run: Study) -> list[Path]:
    """Return the files that a dry run wrote, its plan last. What lies behind a link is not among them."""
    configs = (dry_run.path / run.path / "config.json" for run in dry_run.plan.runs)
    paths = [*configs, *dry_run.path.glob("sbatch/*.sh"), dry_run.path / META]
    return [path for path in paths if path.is_file() and path.resolve() == path]


def _left_by_dry_runs(store: Store, dry_runs: list[Study], needs: "_Needs") -> Iterator[Garbage]:
    """Yield what planning has put into the store for these dry runs alone."""
    own = _Needs([(study, run) for study in dry_runs for run in study.plan.runs])
    for path in sorted(own.hub_data - needs.hub_data):
        if path.exists():
            yield Garbage(path, "a hub data set that only a dry run used")
    # The records of real results refer to the copies of code, and planning's answers do so too.
    records = Records(store)
    if not (needs.policies or any(records.path.glob("*.json"))):
        for path in (store.path / "memo" / "facts", store.path / "memo" / "contents", records.sources):
            if path.exists():
                yield Garbage(path, "what planning kept for a dry run")


def _free_dry_run(study: Study) -> bool:
    with Claims(study.store.path / "saving" / study.path.name).held():  # a launch may be taking its place
        if not ((study.path / META).exists() and Study.open(study.path).plan.dry_run):
            return False
        for path in _files_of(study):
            path.unlink()
            remove_empty(path.parent, study.path.parent)
    return True


def _kept_aside(study: Study) -> list[Run]:
    """Return what a study has set aside, but for the runs whose successors are finished."""
    finished = {run.path: run.id for run in study.plan.runs if study.run_folder(run).done}
    return [run for run in study.set_aside() if finished.get(run.path, run.id) == run.id]


def free(item: Garbage) -> bool:
    """Delete it, unless its job has been taken up since it was listed."""
    if item.dry_run:
        return _free_dry_run(item.dry_run)
    claim = item.job.claims.take() if item.job else None
    if (item.job and not claim) or (item.index and item.index.in_use()):
        return False
    discard(item.path)
    if claim and claim.path.exists():
        claim.release()
    return True


class _Needs:
    """All that some runs still have a use for."""

    def __init__(self, runs: list[tuple[Study, Run]]) -> None:
        self.policies: set[str] = set()
        self.cells: set[Path] = set()
        self.checkpoints: set[tuple[str, int]] = set()
        self.models: list[Path] = []  # results that another study takes as its model
        self.fingerprints: set[str] = set()  # of all inputs; of a hub model, its commit
        self.hub_data: set[Path] = set()
        for study, run in runs:
            self.policies |= {run.id, policy_of(run, 0)}
            self.checkpoints.add((run.id, run.steps or 0))
            if run.fork:
                self.policies.add(run.fork.run)
                self.checkpoints |= {(run.fork.run, run.fork.step), (run.id, run.fork.step)}
            for cell in (*run.start_cells, *run.cells):
                folder = study.cell_folder(run, cell)
                self.cells.add(folder.path)
                if not folder.summary():
                    self.checkpoints.add((run.id, cell.step))
            inputs = study.plan.setup_of(run).inputs | study.plan.setup_of(run).eval_inputs
            self.fingerprints |= {fingerprint.rpartition("@")[2] for fingerprint in inputs.values()}
            self.models += [Path(key[6:]).resolve() for key in inputs if key.startswith("model:/")]
            names = (key[5:] for key in inputs if key.startswith("data:") and not key.startswith("data:/"))
            self.hub_data.update(map(Hub(study.store).dataset_path, names))

    def holds_a_model(self, path: Path) -> bool:
        real = path.resolve()  # the store may be a link
        return any(model.is_relative_to(real) for model in self.models)


def _unused_runs(store: Store, needs: _Needs) -> Iterator[Garbage]:
    kinds = [(store.runs, "run", store.run), (store.starts, "warm start", store.start)]
    for parent, kind, folder_of in kinds:
        for folder in (folder_of(path.name) for path in _folders(parent)):
            if folder.path.name not in needs.policies and not needs.holds_a_model(folder.path):
                yield Garbage(folder.path, f"a {kind} that no study uses", folder)
                continue
            for path in (*folder.path.glob(f"**/.*{SCRATCH_SUFFIX}"), folder.staging):
                if path.is_dir():
                    yield Garbage(path, "an interrupted save", folder)


def _unused_offers(store: Store, needs: _Needs, studies: list[Study]) -> Iterator[Garbage]:
    """Yield the beginnings that were handed to runs which are done, or which no study has come to need."""
    offered = [folder for folder in map(store.run, sorted(needs.policies)) if folder.offers.exists()]
    needed = {run.id for study in studies for run in needed_runs(study)} if offered else set()
    for folder in offered:
        if folder.done or folder.path.name not in needed:
            yield Garbage(folder.offers, "a shared checkpoint that no run will continue from", folder)


def _unused_evaluations(store: Store, needs: _Needs) -> Iterator[Garbage]:
    for path in sorted(store.evals.glob("*/step_*/[!.]*")):
        if path.is_dir() and path not in needs.cells and path.parent.name.removeprefix("step_").isdecimal():
            job = store.evaluation(path.parents[1].name, int(path.parent.name.removeprefix("step_")))
            yield Garbage(path, "an evaluation that no study uses", job)


def _unused_indexes(store: Store, needs: _Needs, requested_too: bool) -> Iterator[Garbage]:
    """Yield the indexes of no study. That of the built-in corpus is small, and stays as long as any study."""
    wanted = set(map(index_id, needs.fingerprints))
    for index in (store.index(path.name) for path in _folders(store.indexes)):
        if index.in_use() or (index.requested and not requested_too):
            continue
        if index.path.name in wanted or (needs.policies and index.path == index_of(None, store).path):
            for part in index.dense_parts_of_none(needs.fingerprints):
                yield Garbage(part, "the index of an encoder that no study uses", index=index)
        else:
            yield Garbage(index.path, "the indexes of a corpus that no study uses", index=index)


def _folders(parent: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, parent.glob("[!.]*")))


def _spare_checkpoints(store: Store, needs: _Needs) -> Iterator[Garbage]:
    """Yield the intermediate checkpoints of finished runs. A flagged run keeps them, for a fork."""
    for folder in (store.run(run_id) for run_id in sorted(needs.policies)):
        if folder.done and not training_flags(folder.read_metrics()):
            for checkpoint in folder.checkpoints():
                needed = (folder.path.name, checkpoint.step) in needs.checkpoints
                if not needed and not needs.holds_a_model(checkpoint.path):
                    yield Garbage(checkpoint.path, "an intermediate checkpoint", folder)
