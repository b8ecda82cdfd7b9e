"""A W&B chart in which several runs have one name. Its columns repeat, which no other table's may."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from ablate.report.importers import File, Found, logs
from ablate.report.importers.core.names import TABLES, column_called, named_place
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.spec.errors import UserError
from ablate.spec.reader import Row, read_lines
from ablate.spec.reader.cells import Ambiguous, plain_text

_HEADER = re.compile(r"(?P<delimiter>[,;\t])[^,;\t]+ - ")
_TITLE_LINES = 50


def claims(file: File) -> bool:
    if file.path.suffix.lower() in TABLES:
        with suppress(UserError, StopIteration):
            columns = next(_records(file.path))[1]
            return any(count > 1 and " - " in name for name, count in Counter(columns).items())
    return False


def read(found: Found, file: File) -> None:
    records = _records(file.path)
    header, first = next(records), next(records, None)
    if first is None:
        raise UserError(f"{file.path}: has no rows")
    columns = _numbered(found, *header)
    logs.read_history(found, file.path, _rows(chain([first], records), columns), file.place)


def _records(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of the chart's header, and then of each row."""
    for above, line in enumerate(islice(read_lines(path), _TITLE_LINES)):
        header = _HEADER.search(line)
        if not header:
            continue
        lines = islice(read_lines(path), above, None)
        reader = csv.reader(lines, delimiter=header["delimiter"], skipinitialspace=True, strict=True)
        try:
            records = ((f"{path}:{above + reader.line_num}", list(map(plain_text, row))) for row in reader)
            first = next(records)
            if column_called(logs.STEP_COLUMNS, first[1]):
                yield first
                yield from (record for record in records if any(record[1]) and record[1] != first[1])
                return
        except csv.Error as error:
            raise UserError(f"{path}:{above + reader.line_num}: invalid CSV ({error})") from None


def _numbered(found: Found, where: str, columns: list[str]) -> list[str]:
    """Return the columns with a seed in each repeated name, counted from the left."""
    counts = Counter(name for name in columns if " - " in name)
    by_run = grouped((name.rpartition(" - ")[0], count) for name, count in counts.items())
    repeated = [run for run, each in by_run.items() if max(each) > 1]
    seeded = {place.arm for place in map(named_place, by_run) if place.seed is not None}
    for run in repeated:
        if named_place(run).arm in seeded or len(set(by_run[run])) > 1:
            raise Ambiguous(f"{where}: the runs named {run} cannot be told apart; name them like ARM_s1")
    found.notes.append(
        f"{where}: several runs are named {listed(repeated)}. Each counts as a seed, numbered from 0 "
        "in the order of the columns. If one only resumes another, remove it."
    )
    seen: Counter[str] = Counter()
    numbered = []
    for name in columns:
        run, _, key = name.rpartition(" - ")
        numbered.append(f"{run}_s{seen[name]} - {key}" if run in repeated else name)
        seen[name] += 1
    return numbered


def _rows(records: Iterator[tuple[str, list[str]]], columns: list[str]) -> Iterator[tuple[str, Row]]:
    for where, cells in records:
        if any(columns[len(cells) :]) or any(cells[len(columns) :]):
            raise UserError(f"{where}: {len(cells)} cells under {len(columns)} columns; it may be cut short")
        yield where, {name: cell for name, cell in zip(columns, cells, strict=False) if name}
