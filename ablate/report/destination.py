"""The folder that `import` and `export` write a study into."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.plan import Plan, Run
from ablate.store.files import remove, remove_empty, scratch_beside, try_json, write_json
from ablate.store.study import META, Study, read_plan

WRITTEN = ".written.json"  # the list of the files that the last import or export wrote
RUNNABLE = "runnable"  # the folder of an export from which its study can be run again


def check_destination(out: Path, source: Path) -> None:
    """Refuse an `--out` that is a file, or that overlaps the source."""
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise UserError(f"--out {out} overlaps {source}, which is never changed; choose a folder beside it")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; name a folder")


@contextmanager
def new_study(out: Path, plan: Plan) -> Iterator[Study]:
    """Yield a study in a scratch folder, whose files move into `out` once it is whole.

    They replace those of an earlier copy from the same command. Any other file stays, at any depth.
    """
    out = out.resolve()
    try:
        earlier = _earlier_files(out, plan)
        scratch = scratch_beside(out)
        try:
            study = Study(scratch, plan)
            yield study
            study.save()
            written = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
            write_json(scratch / WRITTEN, sorted(name.as_posix() for name in written))
            written.append(Path(WRITTEN))
            for name in written:
                _require_free(out, name, earlier)
            for path in earlier - {out / META}:
                path.unlink()
                remove_empty(path.parent, out)
            for name in sorted(written, key=lambda name: name == Path(META)):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).replace(out / name)
        finally:
            remove(scratch)
    except OSError as error:
        raise UserError(f"--out {out}: {error.strerror}; choose a folder you can write to") from None


def _earlier_files(out: Path, plan: Plan) -> set[Path]:
    """Return the files of `out` that an earlier copy wrote."""
    if not out.exists() or not any(out.iterdir()):
        return set()
    earlier = read_plan(out / META) if (out / META).is_file() else None
    if not earlier or not earlier.standalone or earlier.name != plan.name or not _covers(plan, earlier):
        raise UserError(f"--out {out} holds something else; choose a new folder")
    study = Study(out, earlier)
    files = {path for run in earlier.runs for path in _files_of(study, run)}
    names = try_json(out / WRITTEN)
    if isinstance(names, list):  # it only narrows, since it may be a stranger's
        files = {*files, *(out / RUNNABLE).rglob("*")} & {out / str(name) for name in names}
    files.add(out / WRITTEN)
    # What lies behind a link is not in this folder.
    return {out / META, *(path for path in files if path.is_file() and path.resolve() == path)}


def _covers(plan: Plan, earlier: Plan) -> bool:
    """Whether `plan` comes from the same command, or from an import of the same sources and more."""
    are_imports = plan.command[:2] == earlier.command[:2] == ["ablate", "import"]
    return plan.command == earlier.command or (are_imports and set(earlier.command) <= set(plan.command))


def _files_of(study: Study, run: Run) -> Iterator[Path]:
    """Yield every path that `import` or `export` may have written for this run."""
    folder = study.run_folder(run)
    yield from (folder.path / "state.json", folder.metrics)
    if study.plan.arm_of(run).setup:  # an export
        yield from (folder.config, folder.path / "provenance.json", folder.path / "spent.json")
        yield from map(folder.trajectories.file, folder.trajectories.steps())
    for cell in run.start_cells + run.cells:
        evaluation = study.cell_folder(run, cell)
        summary = evaluation.summary()
        yield evaluation.summary_file
        if evaluation.summary_file.exists():
            yield from (evaluation.path / "config.yaml", evaluation.path / "metric_score.txt")
        if evaluation.summary_file.exists() and (summary is None or summary.n):
            yield from (evaluation.scores_file, evaluation.path / "traces.jsonl.gz")


def _require_free(out: Path, name: Path, earlier: set[Path]) -> None:
    """Refuse before anything is changed, if a file of the user's is where `name` or its folders must go."""
    for part in reversed([name, *name.parents[:-1]]):
        path = out / part
        is_taken = path.is_symlink() or (path.exists() and (part == name or not path.is_dir()))
        if is_taken and path not in earlier:
            raise UserError(
                f"--out {out}: ablate did not write {part}, and will not overwrite it; move it away"
            )
