"""Tables to `\\input` into a paper of one or two columns. They need no package but booktabs."""

from collections.abc import Iterator
from itertools import zip_longest

from ablate.report.build import Report
from ablate.report.render.fitting import LINE_HEIGHT, NOTE_SIZE, TEXT_SIZE, Cell, Line, Part, fitted
from ablate.report.render.grid import COLUMN_INCHES, WIDEST_COLUMN_INCHES, Grid
from ablate.report.render.layout import caption, comparison_grids, main_grid
from ablate.report.render.tex_text import escape, paragraph

NEEDS = r"% Needs \usepackage{booktabs}."
POINTS_PER_INCH = 72.27
ARTICLE_INCHES = 4.77  # the text of LaTeX's one-column article, which is narrower than most
# In lines of a table. A float cannot be taller than the page, and its caption takes some of that.
_TALLEST_FLOAT, _RULES, _CAPTION_CHARACTERS = 48, 2.5, 30
_ROW_GAP = 1.5  # points
_MOST_WAITING = 16  # LaTeX holds only so many floats that wait for a place


def latex(report: Report) -> str:
    """Return `ablation_table.tex`. A table that is wider than a column spans both, where there are two."""
    floats = []
    for table in report.tables:
        name = ", ".join(filter(None, [report.title, table.block.label]))
        codes = dict.fromkeys(notice.code.replace("_", " ") for notice in report.warnings(table))
        warnings = f" Warnings: {', '.join(codes)}." if codes else ""
        grids = [(f"{name}. {caption(table)}{warnings}", main_grid(table))]
        grids += [(f"{name}. {grid.title}.", grid) for grid in comparison_grids(table, every_benchmark=False)]
        for title, grid in grids:
            fits_a_column = len(fitted(grid, COLUMN_INCHES * POINTS_PER_INCH)) == 1
            floats += table_floats(grid, title, COLUMN_INCHES if fits_a_column else ARTICLE_INCHES)
    return joined([NEEDS], floats)


def methods_latex(report: Report) -> str:
    """Return `ablation_methods.tex`. Its lines may be set loosely, since names cannot be hyphenated."""
    texts = (
        f"{table.block.label}: {text}" if table.block.label else text
        for table, text in report.methods.items()
    )
    return "".join(f"\\begin{{sloppypar}}\n{paragraph(text)}\n\\end{{sloppypar}}\n" for text in texts)


def joined(comments: list[str], floats: list[str]) -> str:
    parts = ["\n".join(comments)]
    for count, text in enumerate(floats, 1):
        parts.append(text if count % _MOST_WAITING else f"{text}\n\\clearpage")
    return "\n\n".join(parts) + "\n"


def table_floats(grid: Grid, title: str, inches: float, label: str | None = None) -> list[str]:
    """Return the grid as a `table` of at most this width, and more of them if it is too tall for a page."""
    pages: list[list[str]] = [[]]
    room = max(_TALLEST_FLOAT / 3, _TALLEST_FLOAT - len(title) / _CAPTION_CHARACTERS)
    for part in fitted(grid, inches * POINTS_PER_INCH):
        header = _lines([column.header for column in part.columns])
        blocks = list(_blocks(part))
        while blocks:
            needed = len(header) + _RULES + sum(map(len, blocks))
            if pages[-1] and needed > room:
                pages.append([])
                room = _TALLEST_FLOAT - 2
            room -= len(header) + _RULES
            body = blocks.pop(0)
            while blocks and len(body) + len(blocks[0]) <= room:
                body += blocks.pop(0)
            room -= len(body)
            pages[-1].append(_tabular(part, header, body))
    kind = "table*" if inches > WIDEST_COLUMN_INCHES else "table"
    first = f"\\caption{{{paragraph(title)}}}" + (f"\n\\label{{{label}}}" if label else "")
    later = r"\addtocounter{table}{-1}\caption{Continued.}"  # under the same number
    return [_float(kind, later if index else first, tabulars) for index, tabulars in enumerate(pages)]


def _float(kind: str, head: str, tabulars: list[str]) -> str:
    # The size is fixed, since the widths were estimated for it.
    size = f"\\fontsize{{{TEXT_SIZE}}}{{{LINE_HEIGHT}}}\\selectfont"
    lines = [f"\\begin{{{kind}}}[htbp]", r"\centering", head, size, *tabulars, f"\\end{{{kind}}}"]
    return "\n".join(lines)


def _blocks(part: Part) -> Iterator[list[str]]:
    """Yield the lines that a page break must not part: those of a row, or of a heading with its rows."""
    rows = [_lines(list(cells)) for cells in zip(*(column.cells for column in part.columns), strict=True)]
    if any(len(lines) > 1 for lines in rows):  # a gap shows which lines belong together
        rows = [[*lines[:-1], f"{lines[-1]}[{_ROW_GAP}pt]"] if lines else [] for lines in rows]
    block: list[str] = []
    heading: list[str] = []
    for place, lines in enumerate(rows):
        if place in part.headings:
            if block:
                yield block
            span = f"\\multicolumn{{{len(part.columns)}}}{{@{{}}l@{{}}}}"
            heading = [f"{span}{{\\textit{{{escape(text)}}}}} \\\\" for text in part.headings[place]]
            block = [r"\midrule", *heading]
        elif not heading:
            yield lines
        elif len(block) + len(lines) > _TALLEST_FLOAT / 2 and len(block) > len(heading) + 1:
            yield block
            block = [r"\midrule", *heading, *lines]
        else:
            block += lines
    if block:
        yield block


def _tabular(part: Part, header: list[str], body: list[str]) -> str:
    align = "".join(column.align for column in part.columns)
    lines = [
        f"\\medskip\\setlength{{\\tabcolsep}}{{{part.gap / 2:g}pt}}",
        f"\\begin{{tabular}}{{@{{}}{align}@{{}}}}",
        r"\toprule",
        *header,
        *([] if part.headings else [r"\midrule"]),
        *body,
        r"\bottomrule",
        r"\end{tabular}\par",
    ]
    return "\n".join(lines)


def _lines(cells: list[Cell]) -> list[str]:
    """Return a row as lines of the table: as many as its tallest cell has."""
    return [" & ".join(map(_line, lines)) + r" \\" for lines in zip_longest(*cells, fillvalue=Line(""))]


def _line(line: Line) -> str:
    text = f"\\textbf{{{escape(line.text)}}}" if line.is_bold else escape(line.text)
    note = f"{{\\fontsize{{{NOTE_SIZE}}}{{{LINE_HEIGHT}}}\\selectfont {escape(line.note)}}}"
    return r"\,".join(filter(None, [text, note if line.note else ""]))
