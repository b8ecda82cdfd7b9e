"""Fingerprints of files that leave out what the reader of a file cannot see, such as its line ends."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator

LARGE_BYTES = 32 << 20  # a larger file is hashed once for each `stamp`
_CLOCK_TICK_SECONDS = 2  # of the coarsest file system: a younger file may change and keep its stamp

_LINE_FORMATS = (".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".toml")
_TABLE_FORMATS = (".csv", ".tsv")
_KEY_WORD = r"(?i:key|token|secret|password|credential)"
_DOCUMENT = re.compile(r"(?i)(readme|licen[sc]e|notice|changelog)\b.*|.*\.(md|rst|png|jpe?g|gif|svg|pdf)")


def stamp(path: str) -> tuple[int, int, int, int] | None:
    """Return a value that changes whenever a regular file does; None for anything else.

    It holds the time of the last change to the inode, which, unlike the time of modification, nobody can set.
    """
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def fingerprint(path: str, as_text: bool, memo: str) -> str | None:
    """Return a file's fingerprint, or None if it cannot be read. The folder `memo` keeps large files'.

    `as_text` says that the file is read with Python's translation of line ends.
    """
    before = stamp(path)
    if before is None:
        return None
    kept = os.path.join(memo, hashlib.sha256(repr((path, as_text, before)).encode()).hexdigest()[:24])
    is_large = before[0] >= LARGE_BYTES
    try:
        if is_large and os.path.exists(kept):
            return read(kept).decode()
        hashed = hashlib.sha256()
        for piece in _pieces(path, as_text):
            hashed.update(piece)
    except OSError:
        return None
    if is_large and time.time() - before[2] / 1e9 > _CLOCK_TICK_SECONDS:
        write_once(kept, hashed.hexdigest()[:16].encode())
    return hashed.hexdigest()[:16]


def _pieces(path: str, as_text: bool) -> Iterator[bytes]:
    name = os.path.basename(path).lower()
    with open(path, "rb") as content:
        if is_dotenv(name):
            yield from (line + b"\n" for line in map(bytes.strip, content) if _is_setting(line))
        elif as_text or name.endswith(_LINE_FORMATS):
            yield from (line.replace(b"\r\n", b"\n") for line in content)
        elif name.endswith(_TABLE_FORMATS):
            quotes = 0
            for line in content:
                quotes += line.count(b'"')
                # A line end within a quoted cell is a part of its text.
                yield line if quotes % 2 else line.rstrip(b"\r\n") + b"\n"
        else:
            yield from iter(lambda: content.read(1 << 20), b"")


def is_dotenv(path: str) -> bool:
    return path.endswith(".env") or os.path.basename(path).startswith(".env.")


def _is_setting(line: bytes) -> bool:
    """Return whether a line of a `.env` file holds anything but a comment or a key."""
    name, _, value = line.decode(errors="replace").removeprefix("export ").partition("=")
    return bool(line) and not line.startswith(b"#") and not _is_key(name.strip(), value.strip(" '\""))


def _is_key(name: str, value: str) -> bool:
    from ablate.spec.secrets import is_key_variable

    return is_key_variable(name, value)


def holds_only_a_key(path: str) -> bool:
    """Return whether a file is named like a key and holds one long word. A new key changes no result."""
    found = stamp(path)
    if not (found and found[0] < 512 and re.search(_KEY_WORD, os.path.basename(path))):
        return False
    text = read(path).decode(errors="replace").strip()
    name = re.sub(r"\W", "_", os.path.basename(path).removesuffix(".txt"))
    return bool(re.fullmatch(r"[\w+=./:-]{16,}", text)) and _is_key(name, text)


def is_document(name: str) -> bool:
    """Return whether a file beside a model is there for people, as a README or a picture is."""
    return bool(_DOCUMENT.fullmatch(name))


def listing(pattern: str) -> list[str]:
    """Return the paths that a glob pattern finds, without Python's own caches."""
    return sorted(path for path in glob.glob(pattern, recursive=True) if "__pycache__" not in path)


def files_below(folder: str) -> list[str]:
    """Return every file below a folder that is not hidden, also behind links to other folders."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link that leads in a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        found += [os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


def source_name(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:24]


def keep_source(folder: str, source: bytes) -> str:
    """Store a copy of a source file under its hash, and return that name."""
    name = source_name(source)
    if not os.path.exists(os.path.join(folder, name)):
        write_once(os.path.join(folder, name), source)
    return name


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write_once(path: str, content: bytes) -> None:
    """Write a file whole or not at all. Only its owner can read it, since code may hold a key."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    scratch = f"{path}.{os.urandom(4).hex()}.tmp"
    with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
    os.replace(scratch, path)
