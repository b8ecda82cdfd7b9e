"""Writes that either happen whole or not at all, and reads that survive what is half written."""

import gzip
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from ablate.spec.errors import UserError
from ablate.spec.reader.text import MAX_ROW_CHARACTERS
from ablate.spec.schema import ModelT

SCRATCH_SUFFIX = ".tmp"


def scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{SCRATCH_SUFFIX}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_empty(folder: Path, top: Path) -> None:
    """Remove `folder` and its parents below `top`, as far as they are empty."""
    while folder != top and folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


def discard(path: Path) -> None:
    """Remove a folder so that an interruption leaves no part of it under its name."""
    scratch = scratch_beside(path)
    path.rename(scratch)
    remove(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes the place of `path` if no error is raised."""
    scratch = scratch_beside(path)
    try:
        yield scratch
        if scratch.is_dir() and not scratch.is_symlink():
            remove(path)
        scratch.replace(path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    return text.encode(errors="backslashreplace") + b"\n"


def try_json(path: Path) -> Any:
    """Return the content of one of ablate's JSON files, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def validated(schema: type[ModelT], content: Any, path: Path) -> ModelT:
    """Return a file's `content` as `schema`, or name the key that someone has edited wrongly."""
    try:
        return schema.model_validate(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise UserError(f"{path}: {'.'.join(map(str, error['loc'])) or 'content'}: {error['msg']}") from None


def try_model(schema: type[ModelT], path: Path) -> ModelT | None:
    """Return a JSON file as `schema`, or None if it is missing or half written."""
    content = try_json(path)
    return validated(schema, content, path) if content else None


def intact_model(schema: type[ModelT], path: Path) -> ModelT | None:
    """Return a JSON file as `schema`, or None if it is missing or damaged in any way."""
    try:
        return schema.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def whole_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines, without a last one that is still being written. It may be missing."""
    try:
        with path.open("rb") as lines:
            yield from (line for line in lines if line.endswith(b"\n"))
    except FileNotFoundError:
        return


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of one of ablate's JSONL files, which may be gzipped. Damage is a `ValueError`."""
    with gzip.open(path, "rb") if path.suffix == ".gz" else path.open("rb") as lines:
        # A longer line is cut, and so fails to parse, before it has filled the memory.
        for line in iter(lambda: lines.readline(MAX_ROW_CHARACTERS), b""):
            try:
                yield json.loads(line)
            except RecursionError:
                raise ValueError(f"{path} is nested too deeply") from None


def require_within(path: Path, folder: Path) -> None:
    """Refuse a link that leads out of `folder`: a stranger's study could point at the user's files."""
    if not path.resolve().is_relative_to(folder):
        raise UserError(f"{path} leads out of {folder} through a link; put the real file or folder there")


def link(path: Path, target: Path) -> None:
    """Make `path` a relative symbolic link, so that the root can be moved as a whole."""
    relative = Path(os.path.relpath(target, path.parent))
    if path.is_symlink() and path.readlink() == relative:
        return
    if not path.is_symlink():
        remove(path)
    with replacing(path) as scratch:
        scratch.symlink_to(relative)


def share(source: Path | str, target: Path | str) -> None:
    """Copy a file that is never changed again, without using space where hard links exist."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()
