"""A table of text that any format can draw."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

HEADING = "heading"  # the style of a first entry that stands alone, above a group of rows
# The narrowest column and page of the usual two-column styles, and a width that no column has.
COLUMN_INCHES, PAGE_INCHES, WIDEST_COLUMN_INCHES = 3.03, 6.3, 3.6

_BREAKS = ("[, ]", "[=/]", "[._-]")  # the best places first
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Entry:
    text: str
    note: str = ""  # in small print, beside or below the text
    style: str = ""  # `best`, `muted`, `heading`, or a verdict

    @property
    def inline(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    rows: list[list[Entry]]
    align: str  # `l` or `r` for each column
    tied: frozenset[int] = frozenset()  # in print, these columns stay beside the one before them

    def widths(self) -> list[int]:
        lines = [self.header, *([entry.inline for entry in row] for row in self.rows)]
        return [max(map(len, column)) for column in zip(*lines, strict=True)]

    def split(self, width: int, gap: int = 2) -> Iterator["Grid"]:
        """Split into grids of at most `width` characters, if possible. Each repeats the first column."""
        first, *widths = self.widths()
        room = width - min(first, width // 2)
        columns: list[int] = []
        for index, needed in enumerate(widths, 1):
            if columns and sum(widths[i - 1] + gap for i in columns) + needed + gap > room:
                yield self._only([0, *columns])
                columns = []
            columns.append(index)
        yield self._only([0, *columns])

    def without_empty_columns(self, empty: Sequence[str]) -> "Grid":
        columns = range(len(self.header))
        return self._only([i for i in columns if any(row[i].inline not in empty for row in self.rows)])

    def reworded(self, change: Callable[[str], str]) -> "Grid":
        rows = [[Entry(change(e.text), change(e.note), e.style) for e in row] for row in self.rows]
        return replace(self, title=change(self.title), header=list(map(change, self.header)), rows=rows)

    def _only(self, columns: list[int]) -> "Grid":
        return replace(
            self,
            header=[self.header[i] for i in columns],
            rows=[[row[i] for i in columns] for row in self.rows],
            align="".join(self.align[i] for i in columns),
        )


def folded(name: str, width: int) -> list[str]:
    """Break a name into lines of at most `width`, after a comma or another mark where it has one."""
    lines = []
    while len(name) > width:
        breaks = (max((m.end() for m in re.finditer(marks, name[:width])), default=0) for marks in _BREAKS)
        end = next((end for end in breaks if end > width // 3), width)
        lines.append(name[:end])
        name = name[end:]
    return [*lines, name]


def printable(text: str) -> str:
    """Return `text` on one line, with what could steer a terminal written out as an escape."""
    return text if text.isprintable() else written_out(re.sub(r"\s", " ", text))


def written_out(text: str) -> str:
    """Return `text` with its lines and tabs, and with all other control characters as escapes."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)
