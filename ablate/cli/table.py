"""The report in the terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ablate.cli.console import escaped, print_within
from ablate.report.build import Report
from ablate.report.findings import going_on
from ablate.report.render.grid import Entry, Grid, folded, printable
from ablate.report.render.layout import caption, comparison_grids, main_grid
from ablate.spec.arm_names import shortener

WIDTH = 100
GAP = 2
NARROWEST_NAME = 18
WIDEST_NOTE = 15
_STYLES = {
    "best": "bold",
    "muted": "dim",
    "better": "green",
    "worse": "red",
    "equivalent": "cyan",
    "inconclusive": "yellow",
}


def show(console: Console, report: Report) -> None:
    # A pipe has no width of its own, and Rich would assume 80 columns.
    width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    for table in report.tables:
        title = ", ".join(filter(None, [report.title, table.block.label]))
        short = shortener(row.name for row in table.rows)
        parts: list[RenderableType] = ["", escaped(title, "bold"), escaped(short(caption(table)), "dim")]
        for grid in _whole_if_possible(main_grid(table).reworded(short), width):
            parts += ["", _table(grid, width)]
        for grid in comparison_grids(table, every_benchmark=False):
            for index, part in enumerate(_whole_if_possible(grid.reworded(short), width)):
                parts += ["", *([] if index else [escaped(part.title, "bold")]), _table(part, width)]
        warnings = [f"{short(notice.message)} ({notice.code})" for notice in report.warnings(table)]
        if warnings:
            parts += ["", escaped("Warnings", "bold yellow"), _list(warnings)]
        commands = going_on(table)
        said = [short(sentence) for sentence in table.findings if sentence not in commands]
        print_within(console, [*parts, "", escaped("Findings", "bold"), _list(said)], width)
        for sentence, command in commands.items():  # each on one line, however long, so that it can be copied
            print_within(console, [_list([short(sentence.removesuffix(command).strip())])], width)
            console.print(escaped(f"    {command}"), soft_wrap=True)


def _list(sentences: Iterable[str]) -> Table:
    items = Table.grid(padding=(0, 1))
    items.add_column(min_width=1)
    items.add_column(overflow="fold")
    for sentence in sentences:
        items.add_row("-", escaped(sentence))
    return items


def _whole_if_possible(grid: Grid, width: int) -> Iterable[Grid]:
    """Return the grid, or its parts if it is too wide even with folded names."""
    name, *others = _stacked_widths(grid)
    fits = min(name, NARROWEST_NAME) + sum(w + GAP for w in others) <= width
    return [grid] if fits else grid.split(width)


def _stacked_widths(grid: Grid) -> list[int]:
    """Return the columns' widths with notes folded below their text, and headers folded at spaces."""
    widths = []
    for index, name in enumerate(grid.header):
        entries = [row[index] for row in grid.rows]
        notes = (min(len(entry.note), WIDEST_NOTE) if index else len(entry.note) for entry in entries)
        widths.append(max([*map(len, name.split()), *(len(entry.text) for entry in entries), *notes]))
    return widths


def _table(grid: Grid, width: int) -> Table:
    stacked = sum(w + GAP for w in grid.widths()) - GAP > width
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim"
    )
    limits: list[int | None] = [None] * len(grid.header)
    if stacked:
        _, *others = _stacked_widths(grid)
        limits = [max(width - sum(w + GAP for w in others), NARROWEST_NAME), *others]
    for name, side, limit in zip(grid.header, grid.align, limits, strict=True):
        table.add_column(
            escaped(name), justify="right" if side == "r" else "left", overflow="fold", max_width=limit
        )
    for row in grid.rows:
        table.add_row(*map(_entry, row, limits))
    return table


def _entry(entry: Entry, limit: int | None) -> Text:
    """Return a cell, on one line unless the column has a `limit`."""
    text, note = printable(entry.text), printable(entry.note)
    cell = Text.assemble(("\n".join(folded(text, limit)) if limit else text, _STYLES.get(entry.style, "")))
    if note:
        cell.append(f"\n{note}" if limit else f" ({note})", "dim")
    return cell
