"""Walks a source, and hands each file to the importer that claims it."""

import importlib
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ablate.report import importers
from ablate.report.importers import File, Found, NotScores, Place
from ablate.report.importers.core.names import TABLES, TRAINER_STATE, Pattern, run_place
from ablate.scores.vocabulary import is_benchmark, split_of, words
from ablate.spec.errors import UserError
from ablate.spec.reader import ROW_SUFFIXES

_MERE_FOLDERS = {"csv"}
_MERE_FILES = {"results", "scores", "metrics", "history", "eval", "log"}


def scan(found: Found, source: Path, pattern: Pattern | None) -> None:
    """Read a file or a folder into `found`. The source is never changed."""
    known = _importers()
    root = source if source.is_dir() else source.parent
    paths = list(_files(found, source)) if source.is_dir() else [source]
    tables = [path for path in paths if path.suffix.lower() in TABLES]
    cut = seems_cut(tables)
    # Beside a folder `code`, the folder `math` is an arm.
    nested = [path.relative_to(root).with_suffix("").parts for path in tables if path.parent != root]
    by_benchmark = bool(nested) and all(any(map(is_benchmark, parts)) for parts in nested)
    together: dict[ModuleType, list[File]] = {}
    for path in paths:
        relative = path.relative_to(root)
        given = pattern.place(relative.as_posix()) if pattern else Place()
        if given is None:
            found.skipped.append(f"{path}: does not match the pattern")
            continue
        place = given.over(_file_place(relative, root, by_benchmark))
        in_pattern = bool(pattern and pattern.reaches_into(relative.as_posix()))
        file = File(path, root, place, given, bool(pattern) or path == source, in_pattern, path in cut)
        try:
            importer = next((importer for importer in known if importer.claims(file)), None)
            if importer is None:
                hint = "; --pattern can name it" if path.suffix.lower() in ROW_SUFFIXES else ""
                raise NotScores(f"{path}: not a known kind of result{hint}")
            if hasattr(importer, "read_together"):
                together.setdefault(importer, []).append(file)
            else:
                importer.read(found, file)
        except NotScores as error:
            found.skipped.append(str(error))
        except UserError as error:
            found.add_damage(place, str(error))
    for importer, files in together.items():
        importer.read_together(found, files)


def seems_cut(paths: Iterable[Path]) -> set[Path]:
    """Return the files that lack a final newline where others have one. A cut `0.39` still reads as `0`."""
    endings = {}
    for path in paths:
        with suppress(OSError), path.open("rb") as content:  # its reader will name the fault
            content.seek(max(0, path.stat().st_size - 2))
            endings[path] = content.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 pads with zeros
    return {path for path, whole in endings.items() if not whole} if any(endings.values()) else set()


def _importers() -> list[ModuleType]:
    """Return the modules of `ablate.report.importers` by name, with the fallbacks last."""
    names = sorted(module.name for module in pkgutil.iter_modules(importers.__path__) if not module.ispkg)
    modules = [importlib.import_module(f"{importers.__name__}.{name}") for name in names]
    return sorted(modules, key=lambda module: getattr(module, "FALLBACK", False))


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


def _file_place(relative: Path, root: Path, by_benchmark: bool) -> Place:
    """Return what a path says. With `by_benchmark`, a well-known benchmark's name is that benchmark."""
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
    """Return the split that a file or folder is named for, as `test_results` is."""
    rest = [word for word in words(name) if word not in _MERE_FILES]
    return rest[0] if len(rest) == 1 and split_of(rest[0]) else None


def _natural(name: str) -> list[str]:
    """Return a key that sorts `checkpoint-50` before `checkpoint-100`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
