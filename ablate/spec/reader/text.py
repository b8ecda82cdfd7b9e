"""Reads a file as text, whichever system saved it.

`json.detect_encoding` tells UTF-8, UTF-16 and UTF-32 apart by the first four bytes. A statistical detector
would accept more encodings, but it misreads short files without an error.
"""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ablate.spec.errors import UserError

MAX_ROW_CHARACTERS = 64_000_000  # a line of JSONL, a record of CSV, a stored trace
MAX_JSON_CHARACTERS = 1_000_000_000  # a file that must be parsed whole
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV UTF-8",
    b"PAR1\x15": "a parquet file; name it .parquet",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
_GZIP = b"\x1f\x8b"
_TAR_MARKS, _TAR_MARK_AT = (b"ustar\0", b"ustar  \0"), 257
_CHUNK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, with every kind of line end turned into `\\n`."""
    with _opened(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            yield _checked(line, path, number)


def read_text(path: Path, most: int | None = None) -> str:
    most = most or MAX_JSON_CHARACTERS
    with _opened(path) as file:  # asking for `most` at once would reserve as much memory
        text = "".join(islice(iter(lambda: file.read(_CHUNK), ""), most // _CHUNK + 1))
    if len(text) > most:
        raise UserError(f"{path} has over {most:,} characters, the limit for its kind; split it")
    return _checked(text, path, 1)


def first_character(path: Path) -> str:
    """Return the file's first character that is not white space, or "" if there is none."""
    with _opened(path) as text:
        return text.read(1 << 16).lstrip("\ufeff \t\n")[:1]


def too_long(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}:{line}: the row has over {MAX_ROW_CHARACTERS:,} characters, the limit; "
        "check its line ends and quotes"
    )


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw, ExitStack() as unpacking:
            content = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            if content.peek(tarfile.BLOCKSIZE).startswith(_TAR_MARKS, _TAR_MARK_AT):
                content = unpacking.enter_context(_only_member(content, path))
            head = content.peek(64)
            for start, kind in _OTHER_KINDS.items():
                if head.startswith(start):
                    raise UserError(f"{path} is {kind}")
            encoding = json.detect_encoding(head).removesuffix("-sig")  # `_checked` drops the mark
            # Bytes that are not UTF-8 are let through at first, so that their line can be named.
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            text = io.TextIOWrapper(content, encoding, errors)  # it closes the file once it has no name
            yield text
    except FileNotFoundError:
        raise UserError(f"{path}: no such file; check the path") from None
    except UnicodeError:
        raise UserError(f"{path}: damaged {encoding.upper()} text; save it again, as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError):
        raise UserError(f"{path}: the compressed file is damaged or cut short; fetch it again") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


@contextmanager
def _only_member(packed: Any, path: Path) -> Iterator[Any]:
    """Yield the one file in a tar archive, such as Search-R1's `wiki-18.jsonl.gz`. Nothing is unpacked."""
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        # macOS adds a file `._NAME` for each file.
        members = (member for member in archive if member.isfile() and not Path(member.name).match("._*"))
        first = next(members, None)
        content = archive.extractfile(first) if first else None
        if first is None or content is None:
            raise UserError(f"{path} is a tar archive that holds no file; fetch it again")
        yield content
        # Only who has read it all looks further, since that means unpacking it all.
        if content.tell() < first.size:
            return
        if second := next(members, None):
            raise UserError(
                f"{path} is a tar archive of several files ({first.name!r}, {second.name!r}); "
                "unpack it with `tar -xf`, and name one of them"
            )
        while packed.read(_CHUNK):  # gzip compares its checksum at the very end
            pass


def _checked(text: str, path: Path, first_line: int) -> str:
    if not text.isascii():
        text = text.lstrip("\ufeff")  # also within a file, where several were joined
        if bad := _UNDECODED.search(text):
            line = first_line + text.count("\n", 0, bad.start())
            raise UserError(
                f"{path}:{line}: not UTF-8 text (byte {ord(bad[0]) - 56320:#x}), and its encoding cannot be "
                "detected; save it as UTF-8, which Excel calls CSV UTF-8"
            )
    if first_line == 1 and text.startswith("```"):
        raise UserError(f"{path}:1: a Markdown code fence; delete this line and the closing one")
    return text
