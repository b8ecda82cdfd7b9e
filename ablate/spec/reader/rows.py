"""Reads rows from a file of any supported format."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.arrow_files import arrow_rows
from ablate.spec.reader.cells import plain_name
from ablate.spec.reader.column_types import is_plain_number, typed
from ablate.spec.reader.csv_files import csv_rows
from ablate.spec.reader.json_files import composed, parse_json, read_json, tidied
from ablate.spec.reader.reading import Reading
from ablate.spec.reader.text import first_character, read_lines

Row = dict[str, Any]

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_CSV_SUFFIXES = (".csv", ".tsv")


def is_table(path: Path) -> bool:
    """Return whether the file's suffix is that of a file of rows."""
    return _suffix(path) in ROW_SUFFIXES


def read_rows(
    path: Path, header_has: Collection[str] = (), skipped: list[str] | None = None
) -> Iterator[tuple[str, Row]]:
    """Yield each row of a table of results, a corpus or a catalogue, after its place (`file:line`).

    Their text is matched by name or word, so accents are composed and CSV cells are trimmed. Cells stay
    text, so that `007` and `NA` are what they say. `header_has` are columns to expect, which tell a CSV's
    header from what stands above it. A row of totals is refused, or noted in `skipped`.
    """
    for place, row in _rows(path, header_has, skipped, Reading(exact=False)):
        yield place, composed(row)


def read_data(
    path: Path, header_has: Collection[str], types: Mapping[str, str], reading: Reading
) -> Iterator[tuple[str, Row]]:
    """Yield each row of a task's data, with its text exactly as it is and its columns as `types` says.

    What the user should hear about the file is noted in `reading`.
    """
    wanted = {plain_name(composed(name)): kind for name, kind in types.items()}
    is_csv = _suffix(path) in _CSV_SUFFIXES and path.is_file()
    for place, written in _rows(path, header_has, None, reading):
        # A reward names a column as an argument, and Python composes the accents of names.
        row = {composed(name): value for name, value in written.items()}
        reading.decomposed = reading.decomposed or composed(row) != row
        for name, value in row.items():
            reading.columns.add(plain_name(name))
            if kind := wanted.get(plain_name(name)):
                row[name] = typed(value, kind, f"{place}: {name}")
            elif is_csv and value and reading.all_numbers.get(name, True):
                reading.all_numbers[name] = is_plain_number(value)
        yield place, row


def _rows(
    path: Path, header_has: Collection[str], skipped: list[str] | None, reading: Reading
) -> Iterator[tuple[str, Row]]:
    suffix = _suffix(path)
    if path.is_dir() or suffix == ".parquet":
        rows = arrow_rows(path, reading)
    elif suffix in _CSV_SUFFIXES:
        rows = csv_rows(path, header_has, skipped, reading)
    elif suffix in ROW_SUFFIXES:
        rows = _json_rows(path)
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
    """Yield the rows of one JSON list, or one row for each line. Tools use either suffix for both."""
    if first_character(path) == "[":
        for number, row in enumerate(read_json(path), 1):
            yield f"{path}: row {number}", row
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() == "{":
            raise UserError(f"{path}:{number}: expected a list of rows, or one row a line")
        if line.strip():
            yield f"{path}:{number}", parse_json(line.strip(), path, number)
