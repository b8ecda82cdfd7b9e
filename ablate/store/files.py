"""Writes that either happen whole or not at all, and reads that survive what is half written."""

import errno
import gzip
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import ValidationError

from ablate.spec.errors import UserError
from ablate.spec.reader.text import MAX_ROW_CHARACTERS
from ablate.spec.schema import ModelT

SCRATCH_SUFFIX = ".tmp"
# What a network file system says when it cannot answer, as just after another node has replaced a file.
NO_ANSWER = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EAGAIN)
PAUSES_SECONDS = (0.01, 0.1, 0.5, 1.5, 3.0)
# What file systems say to a kind of link that they do not have.
_NO_SUCH_LINK = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EXDEV, errno.EMLINK)
_CONTENT = "content"

T = TypeVar("T")


def patiently(path: Path, operation: Callable[[], T], passing: Collection[int] = NO_ANSWER) -> T:
    """Return `operation()`, which is tried again after an error in `passing`. The last one names a file."""
    pauses = iter(PAUSES_SECONDS)
    while True:
        try:
            return operation()
        except OSError as error:
            error.filename = error.filename or str(path)
            pause = next(pauses, None) if error.errno in passing else None
            if pause is None:
                raise
        time.sleep(pause)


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


def create_once(path: Path, text: str) -> bool:
    """Create `path` with all of `text` at once, or return False if it exists. Of several callers, one wins.

    It is a hard link. Where there are none, it is a folder with one file, since no rename replaces a folder
    that holds something. `content_file` finds the text in both.
    """
    scratch = scratch_beside(path)
    try:
        scratch.write_text(text)
        try:
            os.link(scratch, path)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_SUCH_LINK:
                raise
            return _create_folder_once(path, text)
        return True
    finally:
        remove(scratch)


def _create_folder_once(path: Path, text: str) -> bool:
    scratch = scratch_beside(path)
    try:
        scratch.mkdir()
        (scratch / _CONTENT).write_text(text)
        scratch.rename(path)
    except OSError as error:
        # SMB says "permission denied" when the name is taken.
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EACCES) and path.exists():
            return False
        raise
    finally:
        remove(scratch)
    return True


def content_file(path: Path) -> Path:
    """Return the file that holds the text which `create_once` wrote to `path`."""
    return path / _CONTENT if path.is_dir() else path


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    return text.encode(errors="backslashreplace") + b"\n"


def _try_bytes(path: Path) -> bytes:
    """Return a file's content, or nothing if it cannot be opened. No answer is an error: it may be there."""
    try:
        return patiently(path, path.read_bytes)
    except OSError as error:
        if error.errno in NO_ANSWER:
            raise
        return b""


def try_json(path: Path) -> Any:
    """Return the content of one of ablate's JSON files, or None if it is missing or damaged."""
    try:
        content = _try_bytes(path)
        return json.loads(content) if content else None
    except (ValueError, RecursionError):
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
        return schema.model_validate_json(_try_bytes(path))
    except ValidationError:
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
        try:
            scratch.symlink_to(relative)
        except OSError as error:
            if error.errno not in _NO_SUCH_LINK:
                raise
            raise UserError(
                f"the file system of {path.parent} has no symbolic links ({error.strerror}), and a study's "
                "folder needs them; give a root= on another one, whose .store may be a link to this one"
            ) from None


def share(source: Path | str, target: Path | str) -> None:
    """Copy a file that is never changed again, without using space where hard links exist."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        with suppress(OSError):  # a file system without links often has no modes either
            shutil.copystat(source, target)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()
