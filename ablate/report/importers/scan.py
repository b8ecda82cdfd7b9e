"""Walks a source, and hands each file to the reader of its format."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ablate.report.importers import flashrag
from ablate.report.importers.found import Conflict, Found
from ablate.report.importers.logs import read_trainer_state
from ablate.report.importers.names import Pattern, Place, run_place
from ablate.report.importers.tables import read_metrics_json, read_table
from ablate.spec.errors import UserError
from ablate.spec.reader import open_text

TRAINER_STATE = "trainer_state.json"
_TABLES = (".csv", ".tsv", ".parquet")
_LINES = (".jsonl", ".ndjson")
_MERE_FOLDERS = {"csv"}
_MERE_FILES = {"results", "scores", "metrics", "history", "eval", "log"}


def scan(source: Path, pattern: Pattern | None) -> Found:
    """`source` is a file or a folder. It is only read."""
    found = Found()
    root = source if source.is_dir() else source.parent
    folders: dict[Path, Place] = {}
    for path in _files(found, source) if source.is_dir() else [source]:
        relative = path.relative_to(root)
        given = pattern.place(relative.as_posix()) if pattern else Place()
        if given is None:
            found.skipped.append(f"{path}: does not match the pattern")
        elif path.name in flashrag.FILES and (
            path.parent in folders or flashrag.is_result_folder(path.parent)
        ):
            guess = flashrag.folder_place(path.parent, root)
            if pattern and pattern.reaches_into(relative.as_posix()):
                guess = replace(guess, dataset=None, repeat=None)  # the folder's name means something else
            folders.setdefault(path.parent, given.over(guess))
        else:
            try:
                _read_file(
                    found,
                    path,
                    given.over(_file_place(relative, root)),
                    named=pattern is not None or path == source,
                )
            except Conflict:
                raise
            except UserError as error:
                if path == source and not found.runs:
                    raise
                found.skipped.append(str(error))
    flashrag.read_folders(found, folders)
    return found


def _files(found: Found, source: Path) -> Iterator[Path]:
    seen = set()

    def unreadable(error: OSError) -> None:
        found.skipped.append(f"{error.filename}: {error.strerror}")

    for name, folders, files in os.walk(source, onerror=unreadable, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # a link such as `latest`, or a loop
            found.skipped.append(f"{folder}: the same folder was read already")
            folders.clear()
            continue
        seen.add(folder.resolve())
        found.skipped += [
            f"{folder / entry}: hidden" for entry in sorted(folders + files) if entry.startswith(".")
        ]
        visible = (entry for entry in folders if not entry.startswith("."))
        folders[:] = sorted(visible, key=lambda entry: ((folder / entry).is_symlink(), _natural(entry)))
        yield from (folder / entry for entry in sorted(files, key=_natural) if not entry.startswith("."))


def _read_file(found: Found, path: Path, place: Place, named: bool) -> None:
    """Any JSON may hold numbers, so it is taken for scores only where the user has `named` it."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path}: not a regular file")
    if suffix == ".json" and (path.name == TRAINER_STATE or (named and _has_log_history(path))):
        read_trainer_state(found, path, place)
    elif suffix in _TABLES or (named and suffix in _LINES):
        read_table(found, path, place)
    elif named and suffix == ".json":
        read_metrics_json(found, path, place)
    else:
        raise UserError(f"{path}: not a known kind of result")


def _has_log_history(path: Path) -> bool:
    with open_text(path) as text:
        return '"log_history"' in text.read(1 << 16)


def _file_place(relative: Path, root: Path) -> Place:
    parts = [part for part in relative.parts[:-1] if part not in _MERE_FOLDERS]
    if relative.name != TRAINER_STATE and relative.stem.lower() not in _MERE_FILES:
        parts.append(relative.stem)
    return run_place(parts, root.name)


def _natural(name: str) -> list[tuple[int, str]]:
    """Orders `checkpoint-50` before `checkpoint-100`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d{1,18})|(\D+)", name)]
