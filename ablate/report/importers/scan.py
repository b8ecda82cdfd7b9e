"""Walks a source, and hands each file to the reader of its format."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from ablate.report.importers import flashrag
from ablate.report.importers.endings import seems_cut
from ablate.report.importers.found import Found
from ablate.report.importers.json_scores import read_scores_json
from ablate.report.importers.logs import read_trainer_state
from ablate.report.importers.names import Pattern, Place, run_place
from ablate.report.importers.tables import NotScores, read_table
from ablate.report.vocabulary import is_benchmark, split_of, words
from ablate.spec.errors import UserError
from ablate.spec.reader import ROW_SUFFIXES, read_text

TRAINER_STATE = "trainer_state.json"
_TABLES = (".csv", ".tsv")
_MERE_FOLDERS = {"csv"}
_MERE_FILES = {"results", "scores", "metrics", "history", "eval", "log"}


def scan(source: Path, pattern: Pattern | None, wanted: Collection[str] = ()) -> Found:
    """`source` is a file or a folder. It is only read. `wanted` are the metrics that the user named."""
    found = Found(wanted)
    root = source if source.is_dir() else source.parent
    paths = list(_files(found, source)) if source.is_dir() else [source]
    cut = seems_cut(path for path in paths if path.suffix.lower() in _TABLES)
    # Beside a folder `code`, the folder `math` is an arm.
    tables = (path.relative_to(root).with_suffix("") for path in paths if path.suffix.lower() in _TABLES)
    named = [any(map(is_benchmark, table.parts)) for table in tables if len(table.parts) > 1]
    by_benchmark = bool(named) and all(named)
    folders: dict[Path, Place] = {}
    for path in paths:
        relative = path.relative_to(root)
        given = pattern.place(relative.as_posix()) if pattern else Place()
        if given is None:
            found.skipped.append(f"{path}: does not match the pattern")
        elif path.name in flashrag.FILES and flashrag.is_result_folder(path.parent):
            guess = flashrag.folder_place(path.parent, root)
            if pattern and pattern.reaches_into(relative.as_posix()):
                guess = replace(guess, dataset=None, repeat=None)  # the folder's name means something else
            folders.setdefault(path.parent, given.over(guess))
        else:
            place = given.over(_file_place(relative, root, by_benchmark))
            try:
                _read_file(found, path, place, named=bool(pattern) or path == source, cut=path in cut)
            except NotScores as error:
                found.skipped.append(str(error))
            except UserError as error:
                found.add_damage(place, str(error))
    flashrag.read_folders(found, folders)
    return found


def _files(found: Found, source: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        found.skipped.append(f"{error.filename}: {error.strerror}")

    seen = set()
    for name, folders, files in os.walk(source, onerror=unreadable, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # a link such as `latest`, or a loop
            found.skipped.append(f"{folder}: the same folder was read already")
            folders.clear()
            continue
        seen.add(folder.resolve())
        hidden = sorted(entry for entry in folders + files if entry.startswith("."))
        found.skipped += [f"{folder / entry}: hidden" for entry in hidden]
        folders[:] = sorted({*folders} - {*hidden}, key=lambda e: ((folder / e).is_symlink(), _natural(e), e))
        for path in (folder / entry for entry in sorted(files, key=_natural) if entry not in hidden):
            if path.is_file():
                yield path
            else:
                found.skipped.append(f"{path}: a broken link, or not a regular file")


def _read_file(found: Found, path: Path, place: Place, named: bool, cut: bool) -> None:
    """Any JSON or parquet may hold numbers, so it is taken for scores only if the user has `named` it."""
    suffix = path.suffix.lower()
    if path.name == TRAINER_STATE or (named and suffix == ".json" and _has_log_history(path)):
        read_trainer_state(found, path, place)
    elif named and suffix == ".json":
        read_scores_json(found, path, place)
    elif suffix in (ROW_SUFFIXES if named else _TABLES):
        read_table(found, path, place, cut)
    else:
        raise NotScores(f"{path}: not a known kind of result")


def _has_log_history(path: Path) -> bool:
    return '"log_history"' in read_text(path)


def _file_place(relative: Path, root: Path, by_benchmark: bool) -> Place:
    """With `by_benchmark`, a file or folder that has a well-known benchmark's name is that benchmark."""
    parts = [part for part in relative.parts[:-1] if part not in _MERE_FOLDERS]
    if relative.name == TRAINER_STATE:
        return run_place(parts, root.resolve().name)
    if not _MERE_FILES.issuperset(words(relative.stem) or [""]):
        parts.append(relative.stem)
    # As arms, `f1/train` and `f1/test` would be compared with each other.
    for index, part in reversed(list(enumerate(parts))):
        dataset = part if by_benchmark and is_benchmark(part) else _split_in(part)
        others = run_place(parts[:index] + parts[index + 1 :], "")
        if dataset and others.arm:
            return Place(dataset=dataset).over(others)
    return run_place(parts, root.resolve().name)


def _split_in(name: str) -> str | None:
    """The split that a file or folder is named for, as `test_results` is."""
    rest = [word for word in words(name) if word not in _MERE_FILES]
    return rest[0] if len(rest) == 1 and split_of(rest[0]) else None


def _natural(name: str) -> list[str]:
    """Orders `checkpoint-50` before `checkpoint-100`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
