"""Fits a grid into a width in print. It estimates what TeX will measure, so the LaTeX needs no package."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache

from ablate.report.render.grid import HEADING, Entry, Grid, printable
from ablate.report.render.tex_text import accented, is_greek, lacking

# All lengths are in TeX's points.
TEXT_SIZE, NOTE_SIZE, LINE_HEIGHT = 8, 7, 9.5
SMALLEST_GAP, LARGEST_GAP = 5.0, 12.0  # between two columns
_WIDEST_TEXT, _WIDEST_WORD, _NARROW_NAME, _NARROW_NOTE = 110.0, 75.0, 62.0, 50.0

# The widths in Computer Modern, in ems at 10 pt, rounded up. Times and most other text fonts are narrower.
_EMS = {
    0.28: "il.,:;!'`[]|",
    0.34: "fj -",
    0.37: "I",
    0.40: "rst()",
    0.45: "cez",
    0.50: "0123456789ago/*$?–†\\{}",
    0.56: 'bdhknpquvxyJS"~^ß',
    0.69: "EFLPZ",
    0.73: "wBCT",
    0.79: "ADGHKNOQRUVXY+=<>&@_±−×",
    0.84: "m%#Δ",
    0.92: "M",
    1.03: "W",
}
_WIDTHS = {character: width for width, characters in _EMS.items() for character in characters}
_EM = {TEXT_SIZE: 8.5, NOTE_SIZE: 8.1}  # small sizes have wider letters
_BOLD = 1.16
_GREEK, _SYMBOL, _CODE_POINT = 0.66, 1.2, 6.0  # what pdflatex cannot set is written as [U+1F642]
_MEAN_AND_SD = re.compile(r"([\d.e−]+) (± [\d.e−]+)")
_PLACES_TO_BREAK = re.compile(r"(?<=[ /=_])(?! )|(?<=[,.-])(?=[^\W\d])")


@dataclass(frozen=True)
class Line:
    text: str
    note: str = ""  # in small print, after the text
    is_bold: bool = False

    @property
    def width(self) -> float:
        text = width_of(self.text, TEXT_SIZE) * (_BOLD if self.is_bold else 1)
        return text + width_of(self.note, NOTE_SIZE) + (3 if self.text and self.note else 0)


Cell = list[Line]


@dataclass(frozen=True)
class Column:
    align: str
    header: Cell
    cells: list[Cell]
    width: float


@dataclass(frozen=True)
class Part:
    """As many of a grid's columns as fit side by side."""

    columns: list[Column]
    headings: dict[int, list[str]]  # the lines of each row that spans all columns, by the row's place
    gap: float


@dataclass(frozen=True)
class _Squeeze:
    """One way to trade width for height."""

    notes_below: bool = False
    sd_below: bool = False
    name_width: float = _WIDEST_TEXT


_SQUEEZES = [
    _Squeeze(),
    _Squeeze(notes_below=True),
    _Squeeze(notes_below=True, name_width=85),
    _Squeeze(notes_below=True, name_width=_NARROW_NAME),
    _Squeeze(notes_below=True, sd_below=True),
    _Squeeze(notes_below=True, sd_below=True, name_width=85),
    _Squeeze(notes_below=True, sd_below=True, name_width=_NARROW_NAME),
    _Squeeze(notes_below=True, sd_below=True, name_width=_NARROW_NOTE),
]


def fitted(grid: Grid, width: float) -> list[Part]:
    """Return the grid in as few parts as fit `width`, folded no more than that needs."""
    layouts: list[tuple[bool, list[list[Column]]]] = []
    for squeeze in _SQUEEZES:
        squeeze = replace(squeeze, name_width=min(squeeze.name_width, 0.45 * width))
        first, *others = (_column(grid, place, squeeze, width) for place in range(len(grid.header)))
        runs = _tied_runs(others, grid.tied)
        parts_ties = any(_needed([first, *run]) > width for run in runs)
        parts = _side_by_side(first, [[column] for column in others] if parts_ties else runs, width)
        layouts.append((parts_ties, parts))
        if len(parts) == 1:
            break
    _, best = min(layouts, key=lambda layout: (layout[0], len(layout[1])))
    return [_part(grid, columns, width) for columns in best]


@lru_cache(maxsize=4096)
def width_of(text: str, size: int) -> float:
    return _EM[size] * sum(map(_ems, text))


def wrapped(text: str, width: float, size: int) -> list[str]:
    """Break text into lines of at most `width`, after a space or another mark where it has one."""
    text, lines = unicodedata.normalize("NFC", printable(text)), [""]
    for piece in [text] if width_of(text, size) <= width else _PLACES_TO_BREAK.split(text):
        for bit in [piece] if width_of(piece.rstrip(), size) <= width else piece:
            if lines[-1] and width_of((lines[-1] + bit).rstrip(), size) > width:
                lines.append("")
            lines[-1] += bit
    return [line.strip() for line in lines if line.strip()]


def _ems(character: str) -> float:
    if character in _WIDTHS:
        return _WIDTHS[character]
    if is_greek(character):
        return _GREEK
    parts = accented(character)
    if parts:
        return max(_WIDTHS[parts[0]], 0.5)
    return _CODE_POINT if lacking(character) else _SYMBOL


def _column(grid: Grid, place: int, squeeze: _Squeeze, room: float) -> Column:
    entries = [Entry("") if row[0].style == HEADING else row[place] for row in grid.rows]
    limit = min(_WIDEST_TEXT, 0.5 * room)
    if place == 0:
        pieces = [piece for entry in entries for piece in _PLACES_TO_BREAK.split(entry.text)]
        limit = max(squeeze.name_width, _longest(pieces, TEXT_SIZE))
    cells = [_text_lines(entry, limit, squeeze) for entry in entries]
    texts_width = _widest(cells)
    for entry, cell in zip(entries, cells, strict=True):
        if not entry.note:
            continue
        note = printable(entry.note if entry.note.startswith("[") else f"({entry.note})")
        last = cell[-1] if cell else Line("")
        beside = replace(last, note=f"{last.note} {note}".strip())
        if not squeeze.notes_below and beside.width <= limit:
            cell[-1:] = [beside]
        else:
            is_interval = entry.note.startswith(("[", "+", "−"))
            whole = limit if is_interval else _longest(entry.note.split(), NOTE_SIZE)
            note_width = min(limit, max(texts_width, _NARROW_NOTE, whole))
            cell += [Line("", text) for text in wrapped(entry.note, note_width, NOTE_SIZE)]

    name, header_width = grid.header[place], limit
    if squeeze.notes_below:
        words = _PLACES_TO_BREAK.split(name) if squeeze.sd_below else name.split()
        header_width = min(limit, max(_widest(cells), _longest(words, TEXT_SIZE)))
    header = [Line(text) for text in wrapped(name, header_width, TEXT_SIZE)]
    return Column(grid.align[place], header, cells, _widest([header, *cells]))


def _widest(cells: list[Cell]) -> float:
    return max((line.width for cell in cells for line in cell), default=0.0)


def _text_lines(entry: Entry, limit: float, squeeze: _Squeeze) -> Cell:
    is_bold = entry.style == "best"
    scores = _MEAN_AND_SD.fullmatch(entry.text)
    if scores:  # the SD is in small print
        mean, sd = scores[1], scores[2].replace(" ", "")
        return [Line(mean, "", is_bold), Line("", sd)] if squeeze.sd_below else [Line(mean, sd, is_bold)]
    texts = wrapped(entry.text, limit / (_BOLD if is_bold else 1), TEXT_SIZE)
    return [Line(text, is_bold=is_bold) for text in texts]


def _longest(words: list[str], size: int) -> float:
    """Return the width in which no word has to be cut, unless it is very long."""
    return min(_WIDEST_WORD, max((width_of(printable(word).strip(), size) for word in words), default=0.0))


def _tied_runs(others: list[Column], tied: frozenset[int]) -> list[list[Column]]:
    """Return the columns after the first, in runs that should stay together."""
    runs: list[list[Column]] = []
    for place, column in enumerate(others, 1):
        if place not in tied or not runs:
            runs.append([])
        runs[-1].append(column)
    return runs


def _needed(columns: list[Column]) -> float:
    return sum(column.width for column in columns) + SMALLEST_GAP * (len(columns) - 1)


def _side_by_side(first: Column, runs: list[list[Column]], width: float) -> list[list[Column]]:
    parts = [[first]]
    for run in runs:
        if len(parts[-1]) > 1 and _needed(parts[-1] + run) > width:
            parts.append([first])
        parts[-1] += run
    return parts


def _part(grid: Grid, columns: list[Column], width: float) -> Part:
    spare = width - sum(column.width for column in columns)
    gap = max(SMALLEST_GAP, min(LARGEST_GAP, spare // max(1, len(columns) - 1)))
    headings = {
        place: wrapped(row[0].text, width / _BOLD, TEXT_SIZE)  # italics are no wider than bold
        for place, row in enumerate(grid.rows)
        if row[0].style == HEADING
    }
    return Part(columns, headings, gap)
