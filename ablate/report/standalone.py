"""The folder that `import` and `export` write a study into."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.plan import Plan
from ablate.store.files import remove, scratch_beside
from ablate.store.study import META, START, Study, read_plan


def check_destination(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise UserError(f"--out {out} overlaps {source}, which is never changed; choose a folder beside it")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; name a folder")


@contextmanager
def writing(out: Path, plan: Plan) -> Iterator[Study]:
    """Yield a study in a scratch folder, which moves into `out` once it is whole.

    It replaces an earlier copy from the same command, and leaves other files there alone.
    """
    out = out.resolve()
    try:
        earlier = _earlier_copy(out, plan)
        scratch = scratch_beside(out)
        try:
            study = Study(scratch, plan)
            yield study
            study.save()
            out.mkdir(exist_ok=True)
            for name in earlier:
                remove(out / name)
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == META):
                remove(out / entry.name)
                entry.replace(out / entry.name)
        finally:
            remove(scratch)
    except OSError as error:
        raise UserError(f"--out {out}: {error.strerror}; choose a folder you can write to") from None


def _earlier_copy(out: Path, plan: Plan) -> set[str]:
    """The entries of `out` that hold the results of an earlier copy."""
    if not out.exists() or not any(out.iterdir()):
        return set()
    earlier = read_plan(out / META) if (out / META).is_file() else None
    if not earlier or not earlier.standalone or (earlier.name, earlier.command) != (plan.name, plan.command):
        raise UserError(f"--out {out} holds something else; choose a new folder")
    return {START, *(part for run in earlier.runs for part in Path(run.path).parts[:1])}
