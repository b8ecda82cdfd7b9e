"""`ablation_table.md`, and the Markdown of one grid or paragraph."""

import re

from ablate.report.build import Report
from ablate.report.render.appendix import appendix_grids
from ablate.report.render.grid import HEADING, Entry, Grid, printable
from ablate.report.render.layout import caption, comparison_grids, main_grid

_MARKUP = re.compile(
    r"""[\\`*|~$]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore within a word is plain text
    | \](?=[(:\[])                # and so is a bracket that no link's target follows
    | ^[#] | ^[+-](?![\d])        # a heading or a list
    | :(?=//) | (?<=www)\.        # a bare address
    """,
    re.VERBOSE,
)
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_HTML = re.compile(r"[<>]|&(?! )")


def markdown(report: Report) -> str:
    parts = [f"# {escape(report.title)}"]
    for table in report.tables:
        heading = "###" if table.block.label else "##"
        if table.block.label:
            parts.append(f"## {escape(table.block.label)}")
        parts += [escape(caption(table)), grid_text(main_grid(table))]
        parts += [f"{heading} Findings", "\n".join(f"- {escape(finding)}" for finding in table.findings)]
        warnings = report.warnings(table)
        if warnings:
            lines = (f"- {escape(notice.message)} ({escape(notice.code)})" for notice in warnings)
            parts += [f"{heading} Warnings", "\n".join(lines)]
        for grid in comparison_grids(table, every_benchmark=True) + appendix_grids(table):
            parts += [f"{heading} {escape(grid.title)}", grid_text(grid)]
    return "\n\n".join(parts) + "\n"


def methods_markdown(report: Report) -> str:
    """Return `ablation_methods.md`."""
    parts = []
    for table, text in report.methods.items():
        parts += [f"## {escape(table.block.label)}", escape(text)] if table.block.label else [escape(text)]
    return "\n\n".join(parts) + "\n"


def escape(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(text).lstrip())
    text = _HTML.sub(lambda match: _ENTITIES[match[0]], text)
    return _LIST_NUMBER.sub(r"\g<0>\\", text)


def grid_text(grid: Grid) -> str:
    header, *rows = lines = [list(map(escape, grid.header)), *(list(map(_entry, row)) for row in grid.rows)]
    widths = [min(40, max(3, *map(len, column))) for column in zip(*lines, strict=True)]
    columns = list(zip(widths, grid.align, strict=True))
    rule = ["-" * (width - 1) + (":" if side == "r" else "-") for width, side in columns]

    def line(cells: list[str]) -> str:
        sized = zip(cells, columns, strict=True)
        padded = (cell.rjust(width) if side == "r" else cell.ljust(width) for cell, (width, side) in sized)
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def _entry(entry: Entry) -> str:
    text = f"**{escape(entry.text)}**" if entry.style in ("best", HEADING) else escape(entry.text)
    if entry.note.startswith("["):  # an interval
        return f"{text} {escape(entry.note)}"
    return f"{text} ({escape(entry.note)})" if entry.note else text
