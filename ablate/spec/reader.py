"""The one reader of users' files: text, JSON, YAML and tables of rows."""

import codecs
import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ablate.spec.errors import UserError

Row = dict[str, Any]

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = ",;\t"
_MOST_TITLE_LINES = 20


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, or UTF-16 with a byte order mark. Faults while reading become a `UserError`."""
    try:
        with path.open("rb") as raw:
            wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", newline="") as text:
            yield text
    except FileNotFoundError:
        raise UserError(f"{path}: no such file; check the path") from None
    except UnicodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path, first_line=1)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping, parsed as Hydra would: `1e-5` is a number and a repeated key is an error."""
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        content = OmegaConf.to_container(OmegaConf.create(read_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise UserError(f"{path}: invalid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected `key: value` lines at the top level")
    return {str(key): value for key, value in content.items()}


def read_rows(path: Path, header_has: Collection[str] = ()) -> Iterator[tuple[str, Row]]:
    """Each row of a JSONL, JSON, CSV or parquet file, after its place (`file:line`) for messages.

    CSV cells stay text, so that `007` and `NA` are what they say. With `header_has`, the header is the
    first line that has one of these lower-case names, and titles above it are passed over.
    """
    suffix = path.suffix.lower()
    if suffix not in ROW_SUFFIXES:
        raise UserError(f"{path}: cannot tell the format; name it {', '.join(ROW_SUFFIXES)}")
    reader = {".json": _json_rows, ".parquet": _parquet_rows}.get(suffix, _jsonl_rows)
    for place, row in _csv_rows(path, header_has) if suffix in (".csv", ".tsv") else reader(path):
        if not isinstance(row, dict):
            raise UserError(f"{place}: a row must be an object, not {json.dumps(row)[:40]}")
        yield place, row


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{first_line + error.lineno - 1}: invalid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path}:{first_line}: the JSON is nested too deeply") from None


def _jsonl_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield f"{path}:{number}", _parse_json(line.strip(), path, number)


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if text.lstrip().startswith("{") and text.lstrip().partition("\n")[0].rstrip().endswith("}"):
        yield from _jsonl_rows(path)  # Hugging Face's `to_json` writes JSON lines under this suffix
        return
    rows = _parse_json(text, path, first_line=1)
    if not isinstance(rows, list):
        raise UserError(f"{path}: expected a list of rows, or one row a line")
    for number, row in enumerate(rows, 1):
        yield f"{path}: row {number}", row


def _header_line(text: TextIO, header_has: Collection[str]) -> tuple[int, str]:
    """The header, after the number of lines above it."""
    lines = list(islice(((i, line) for i, line in enumerate(text) if line.strip()), _MOST_TITLE_LINES))
    text.seek(0)
    for above, line in lines:
        names = [name.strip().strip('"').strip().lower() for name in re.split(f"[{_DELIMITERS}]", line)]
        if any(name in header_has for name in names):
            return above, line
    return lines[0] if lines else (0, "")


def _csv_rows(path: Path, header_has: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as text:
        above, first_line = _header_line(text, header_has)
        blanked = ("\n" if index < above else line for index, line in enumerate(text))  # keeps line numbers
        delimiter = max(_DELIMITERS, key=first_line.count)
        spaced = f"{delimiter} " in first_line  # typed by hand; elsewhere a leading space may be meant
        lines = csv.reader(blanked, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            filled = (cells for cells in lines if any(cell.strip() for cell in cells))
            header = [name.strip() for name in next(filled, [])]
            if repeated := next((name for name in header if name and header.count(name) > 1), None):
                raise UserError(f"{path}:{lines.line_num}: the column {repeated} appears twice")
            for cells in filled:
                place = f"{path}:{lines.line_num}"
                if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{place}: {len(cells)} cells under {len(header)} columns; "
                        "check the header line, and quote cells that hold the delimiter"
                    )
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
        except csv.Error as error:
            raise UserError(f"{path}:{lines.line_num}: invalid CSV: {error}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}: row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable parquet file: {error}") from None
