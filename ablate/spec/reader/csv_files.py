"""Finds the table in a CSV file: its delimiter, and its header between titles and totals."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.reader.cells import Reading, plain_name, plain_text
from ablate.spec.reader.text import MAX_ROW_CHARACTERS, read_lines, too_long

_DELIMITERS = ",;\t"
_SAMPLE_LINES = 50  # among which the header is looked for
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+\d.,%\se]*", re.IGNORECASE)


def csv_rows(
    path: Path, header_has: Collection[str], skipped: list[str] | None, reading: Reading
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row after its place. Cells are trimmed, but for quoted ones in an exact `reading`."""
    csv.field_size_limit(2**31 - 1)
    lines = read_lines(path)
    sample = list(islice(lines, _SAMPLE_LINES))
    delimiters = _DELIMITERS
    if sample and (stated := _STATED_DELIMITER.fullmatch(sample[0])):
        sample[0], delimiters = "\n", stated[1]
    known = set(map(plain_name, header_has))
    layout = max(
        (_Layout.of(sample, delimiter, known) for delimiter in delimiters), key=lambda each: each.fit
    )
    if skipped is not None:
        above = enumerate(sample[: layout.above], 1)
        skipped += [f"{path}:{n}: above the header" for n, line in above if line.strip(f"{delimiters} \n")]

    records = _records(path, chain(sample[layout.above :], lines), layout)
    place, header, _ = next(records, ("", [], []))
    if repeated := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise UserError(f"{place}: the column {repeated[0]} appears twice; rename one")
    totals = None  # a row that may be one, and is if it ends its table
    for place, cells, as_quoted in records:
        if totals and cells == header:
            _drop_totals(totals[0], skipped)
        elif totals:
            yield totals
        totals = None
        if cells == header:  # as where files were joined
            reading.repeated_headers.append(place)
            if skipped is not None:
                skipped.append(f"{place}: the header again")
            continue
        if any(header[len(cells) :]) or any(cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(header)} columns; "
                "check the header line, and quote cells that hold the delimiter"
            )
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if reading.exact and as_quoted != cells:
            exact = {name: cell for name, cell in zip(header, as_quoted, strict=False) if name}
            reading.quoted_spaces |= exact != row
            row = exact
        if _is_totals(cells):
            totals = place, row
        else:
            yield place, row
    if totals:
        _drop_totals(totals[0], skipped)


def _drop_totals(place: str, skipped: list[str] | None) -> None:
    if skipped is None:
        raise UserError(f"{place}: the last row seems to hold totals; delete it, or move it up if it is data")
    skipped.append(f"{place}: a row of totals")


@dataclass(frozen=True)
class _Record:
    line: int  # counted from 0
    cells: list[str]
    filled: int
    known: int  # how many of its cells are expected names of columns


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    above: int  # the lines above the header
    fit: tuple[int, ...]  # higher is better

    @classmethod
    def of(cls, sample: list[str], delimiter: str, known: set[str]) -> "_Layout":
        reader, records, line = csv.reader(sample, delimiter=delimiter, skipinitialspace=True), [], 0
        for cells in reader:
            names = [plain_name(cell[:200]) for cell in cells if cell.strip()]
            records.append(_Record(line, cells, len(names), len(known.intersection(names))))
            line = reader.line_num
        filled = [index for index, record in enumerate(records) if record.filled]
        if not filled:
            return cls(delimiter, 0, ())
        named = (index for index in filled if records[index].known and _may_be_header(records, index))
        untitled = (index for index in filled if not _is_title(records, index))
        index = next(chain(named, untitled), filled[0])
        header, width = records[index], len(records[index].cells)
        agreeing = sum(len(record.cells) == width for record in records[index:]) if width > 1 else 0
        return cls(delimiter, header.line, (header.known, agreeing, width))


def _may_be_header(records: list[_Record], index: int) -> bool:
    """Return False for a line such as `Dataset,NQ` above the table, and for a row within it."""
    own = records[index]
    better = (i for i in range(index, len(records)) if records[i].known >= own.known)
    if own.filled <= 2 and any(records[i].filled > own.filled and _gap(records, index, i) for i in better):
        return False
    return own.known > 1 or all(
        records[i].filled < own.filled or _is_comment(records[i]) or _gap(records, i, index)
        for i in range(index)
    )


def _is_title(records: list[_Record], index: int) -> bool:
    """Return whether a line is a comment, or a lone cell or a separate pair above wider lines."""
    own = records[index]
    if _heads_figures(records, index):  # such as `# of items,price`
        return False
    wider = next((i for i in range(index, len(records)) if records[i].filled > own.filled), None)
    if wider is None or not own.cells[0].strip():
        return _is_comment(own)
    return own.filled == 1 or _is_comment(own) or (own.filled == 2 and _gap(records, index, wider))


def _heads_figures(records: list[_Record], index: int) -> bool:
    return any(
        below.filled == records[index].filled > 1 and all(map(_FIGURE.fullmatch, below.cells))
        for below in records[index + 1 : index + 2]
    )


def _is_comment(record: _Record) -> bool:
    return record.filled > 0 and record.cells[0].startswith("# ")


def _gap(records: list[_Record], first: int, last: int) -> bool:
    return any(not record.filled for record in records[first:last])


def _records(path: Path, lines: Iterable[str], layout: _Layout) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield the place of each record, its trimmed cells, and its cells with quoted ones untrimmed."""
    begins, size = layout.above + 1, 0
    written: list[str] = []  # the lines of the record that is being read

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_long(path, begins)
            written.append(line)
            yield line

    reader = csv.reader(bounded(), delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                trimmed = list(map(_trimmed, cells))
                as_quoted = cells if cells == trimmed else _trimmed_unless_quoted(cells, "".join(written))
                yield f"{path}:{begins}", trimmed, as_quoted
            written.clear()
            begins, size = layout.above + reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f"{path}:{begins}: invalid CSV ({error}); close the cell's quotes, and double those within it"
        ) from None


def _trimmed(cell: str) -> str:
    """Trim a cell, unless it has several lines: in code, all spaces are meant."""
    return cell if "\n" in cell else plain_text(cell)


def _trimmed_unless_quoted(cells: list[str], record: str) -> list[str]:
    """Return the cells of `record`. The csv module does not say which were quoted, so this walks along it."""
    result, position = [], 0
    for cell in cells:
        while record.startswith(" ", position):
            position += 1
        if record.startswith('"', position):
            result.append(cell)
            position += cell.count('"') + 2
        else:
            result.append(_trimmed(cell))
        position += len(cell) + 1
    return result


def _is_totals(cells: list[str]) -> bool:
    label, *figures = filter(None, cells) if any(cells) else [""]
    return bool(_TOTAL.fullmatch(label)) and all(map(_FIGURE.fullmatch, figures))
