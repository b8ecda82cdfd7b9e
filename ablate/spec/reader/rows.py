"""Rows, from a file of any format that holds them."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.csv_files import csv_rows
from ablate.spec.reader.json_files import parse_json, read_json, tidied
from ablate.spec.reader.text import first_character, read_lines

Row = dict[str, Any]

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def is_table(path: Path) -> bool:
    """Whether its name is that of a file of rows."""
    return _suffix(path) in ROW_SUFFIXES


def read_rows(
    path: Path, header_has: Collection[str] = (), skipped: list[str] | None = None
) -> Iterator[tuple[str, Row]]:
    """Each row of a JSONL, JSON, CSV or parquet file, after its place (`file:line`) for messages.

    CSV cells stay text, so that `007` and `NA` are what they say. `header_has` are columns to expect, which
    tell a CSV's header from what stands above it. A row of totals is refused, or noted in `skipped`.
    """
    suffix = _suffix(path)
    if suffix in (".csv", ".tsv"):
        rows: Iterator[tuple[str, Any]] = csv_rows(path, header_has, skipped)
    elif suffix in ROW_SUFFIXES:
        rows = _parquet_rows(path) if suffix == ".parquet" else _json_rows(path)
    else:
        raise UserError(f"{path}: cannot tell the format; save it as {', '.join(ROW_SUFFIXES)}")
    for place, row in rows:
        row = tidied(row, place)
        if not isinstance(row, dict):
            raise UserError(f"{place}: a row must be an object, not {json.dumps(row)[:40]}")
        yield place, row


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """One list, or a row a line: tools write either under either suffix."""
    if first_character(path) == "[":
        for number, row in enumerate(read_json(path), 1):
            yield f"{path}: row {number}", row
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() == "{":
            raise UserError(f"{path}:{number}: expected a list of rows, or one row a line")
        if line.strip():
            yield f"{path}:{number}", parse_json(line.strip(), path, number)


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}: row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path}: not a readable parquet file: {error}") from None
