"""A study's folder: its plan, the results that the plan names, and finding them by name."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.spec.arm_names import short_names
from ablate.spec.config import LOOKS
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Cell, Plan, Run, escape
from ablate.spec.reader import read_json
from ablate.spec.version import require_known_format
from ablate.store.cells import CellFolder
from ablate.store.files import validated, write_json
from ablate.store.root import Store, roots_above
from ablate.store.runs import RunFolder

META = "experiments_meta.json"
_SET_ASIDE = ".set_aside.json"
START = "start_policy"  # the folder of the start policy's evaluations, beside the arms


class Study:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path.resolve()
        self.plan = plan
        # A study may have been moved into a folder below its root.
        self.store = Store(next(roots_above(self.path), self.path.parent))

    def __reduce__(self) -> tuple[type["Study"], tuple[Path, Plan]]:
        return Study, (self.path, self.plan)  # the store's caches cannot be pickled

    @classmethod
    def open(cls, path: Path) -> "Study":
        study = cls(path, read_plan(path / META))
        if not (study._holds_results or study.store.path.is_dir()):  # as after `cp -r` to another place
            raise UserError(
                f"{study.path} has only links to results in {study.store.path}, which is not there; "
                "copy the whole root, or copy the study with `cp -rL` or `ablate export`"
            )
        return study

    @classmethod
    def find(cls, reference: str, root: Path) -> "Study":
        """The study in the folder `reference`, or of that name under `root`."""
        for path in (Path(reference), root / reference, root / escape(reference)):
            if (path / META).is_file():
                return cls.open(path)
        names = [path.name for path in study_paths(root)]
        hint = suggest(reference, names) if names else "give its folder, or its root with --root"
        raise UserError(f"no study {reference} here or under {root}; {hint}")

    def save(self) -> None:
        write_json(self.path / META, self.plan.model_dump(mode="json"))

    def set_aside(self) -> list[Run]:
        """Runs and cells of earlier commands that the present plan leaves out. Each has its own setup."""
        path = self.path / _SET_ASIDE
        runs = [validated(Run, run, path) for run in _read_own(path)] if path.exists() else []
        _require_plain_paths(runs, path)
        return runs

    def write_set_aside(self, runs: list[Run]) -> None:
        if runs:
            write_json(self.path / _SET_ASIDE, [run.model_dump(mode="json") for run in runs])
        else:
            (self.path / _SET_ASIDE).unlink(missing_ok=True)

    @cached_property
    def is_copy(self) -> bool:
        """Whether it was copied with its links followed, as by `cp -rL`, and so holds its results itself."""
        if self.plan.standalone or not self.path.is_dir():
            return False
        for run in self.plan.runs:
            for cell in (*run.start_cells, *run.cells):
                view = self.cell_view(run, cell)
                if view.is_symlink() or (view / "summary.json").exists():
                    return not view.is_symlink()
        return False

    @cached_property
    def _holds_results(self) -> bool:
        return self.plan.standalone or self.is_copy

    @property
    def results(self) -> Path:
        """The folder that all of its results lie below."""
        return self.path if self._holds_results else self.store.path.resolve()

    def run_folder(self, run: Run) -> RunFolder:
        return RunFolder(self.path / run.path) if self._holds_results else self.store.run(run.id)

    def cell_folder(self, run: Run, cell: Cell) -> CellFolder:
        """Where one of `run.cells` or `run.start_cells` really lies."""
        if self._holds_results:
            return CellFolder(self.cell_view(run, cell))
        return self.store.cell(policy_of(run, cell.step), cell.step, cell.id)

    def cell_view(self, run: Run, cell: Cell) -> Path:
        """Where a cell shows in the study's own folder."""
        if cell in run.start_cells:
            return self.path / START / cell.id
        view = self.path / run.path / f"step_{cell.step}" / escape(cell.dataset)
        return view if cell.repeat is None else view / f"repeat_{cell.repeat}"

    def is_evaluated(self, run: Run, cell: Cell) -> bool:
        return self.cell_folder(run, cell).summary_file.exists()


def policy_of(run: Run, step: int) -> str:
    """The id under which a step's evaluations are stored."""
    return run.start if step == 0 and run.start else run.id


def study_paths(root: Path) -> list[Path]:
    """The studies of a root, also those that were moved into its folders."""
    found = []
    for parent, folders, files in os.walk(root):
        is_below = Path(parent) != root
        if is_below and (META in files or ".store" in folders):  # a study, or another root
            found += [Path(parent)] if META in files else []
            folders.clear()
        folders[:] = [name for name in folders if not name.startswith(".")]
    return sorted({*found, *(path.parent for path in root.glob(f"*/{META}"))})


def read_plan(path: Path) -> Plan:
    content = _read_own(path)
    require_known_format(path, content)
    plan = validated(Plan, content, path)
    _require_plain_paths(plan.runs, path)
    if fault := _contradiction(plan, whole=path.name == META):
        raise UserError(f"{path}: {fault}; the file is damaged, so run the command that made it again")
    return plan


def _read_own(path: Path) -> Any:
    try:
        return read_json(path)
    except UserError as error:
        if not path.is_file():
            raise
        cause = str(error).partition("; ")[0]
        fix = "delete it and run the command that made it again, which finds the finished runs"
        raise UserError(f"{cause}; the file is damaged, so {fix}") from None


def _require_plain_paths(runs: list[Run], path: Path) -> None:
    """The study may be a stranger's, and these become paths that are read, written and deleted."""
    for run in runs:
        ids = [run.id, run.start, run.fork and run.fork.run, *(c.id for c in run.cells + run.start_cells)]
        for name in (run.path, *(name for name in ids if isinstance(name, str))):
            if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise UserError(f"{path}: {name!r} points outside the study")


def _contradiction(plan: Plan, whole: bool) -> str | None:
    """A study's plan is `whole`. A launch's may ask for warm starts alone."""
    arms = {(arm.block, arm.name): arm for arm in plan.arms}
    labels = {block.label for block in plan.blocks}
    for run in plan.runs:
        if (run.block, run.arm) not in arms or run.block not in labels:
            return f"the run {run.label!r} belongs to no arm"
        if whole and not (plan.standalone or run.cells):
            return f"the run {run.label!r} has no evaluation"
    if unknown := [block.baseline for block in plan.blocks if (block.label, block.baseline) not in arms]:
        return f"the baseline {unknown[0]!r} is not an arm"
    if plan.margin is not None and not (plan.margin > 0 and len(plan.seeds) in LOOKS):
        return "its margin or its number of seeds is not valid for a study that adds seeds in stages"
    return None if plan.runs else "it has no runs"


def find_runs(reference: str, root: Path) -> tuple[Study, list[Run]]:
    """`reference` is a run's id, or STUDY, STUDY/ARM or STUDY/ARM/seedN, as names or as a path."""
    parts = Path(reference).parts
    for cut in range(len(parts), 0, -1):
        for folder in (Path(*parts[:cut]), root.joinpath(*parts[:cut])):
            if (folder / META).is_file():
                study = Study.open(folder)
                return study, _below(study, "/".join(parts[cut:]))
    if re.fullmatch(r"[0-9a-f]{6,12}", reference):
        # Studies share runs. The one that was launched last is the likeliest to be meant.
        studies = list(map(Study.open, study_paths(root)))
        studies.sort(key=lambda study: (not study.plan.dry_run, study.plan.created))
        for study in reversed(studies):
            if run := next((run for run in study.plan.runs if run.id.startswith(reference)), None):
                return study, [run]
        raise UserError(f"no study under {root} has a run {reference}; `ablate status` lists the ids")
    try:
        study = Study.find(parts[0] if parts and not Path(reference).is_absolute() else reference, root)
    except UserError as error:
        owner = next((path.name for path in study_paths(root) if parts and (path / parts[0]).is_dir()), None)
        if owner is None:
            raise
        raise UserError(f"{reference} is no study; did you mean {owner}/{reference}?") from error
    return study, _below(study, "/".join(parts[1:]))


def _below(study: Study, rest: str) -> list[Run]:
    rows = {(arm.block, arm.name): arm.row_name for arm in study.plan.arms}
    short = short_names(name for arm in study.plan.arms for name in (arm.name, arm.row_name))

    def is_meant(run: Run) -> bool:
        row = rows[run.block, run.arm]  # without its tuned values
        labels = (run.model_copy(update={"arm": arm}).label for arm in {row, short[row], short[run.arm]})
        return any(f"{name}/".startswith(f"{rest}/") for name in (run.path, run.label, *labels))

    runs = [run for run in study.plan.runs if not rest or is_meant(run)]
    if not runs:
        labels = [run.label for run in study.plan.runs]
        known = labels if "/seed" in rest else dict.fromkeys(label.rpartition("/")[0] for label in labels)
        raise UserError(f"the study {study.plan.name} has no {rest}; {suggest(rest, known)}")
    return runs
