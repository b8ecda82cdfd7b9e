"""`ablation_table.tex`: tables to `\\input`, which need no package but booktabs."""

import unicodedata
from itertools import zip_longest

from ablate.report.build import Report
from ablate.report.render.grid import Entry, Grid, folded, printable
from ablate.report.render.layout import caption, comparison_grids, main_grid

# In characters, so that a table fits the width of a page.
LINE, WIDEST_TEXT, WIDEST_HEADER, WIDEST_NOTE = 80, 20, 16, 15

_SYMBOLS = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    **{c: f"{{{c}}}" for c in "[]*-`"},  # after `\\` these are arguments, and in pairs ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
    "–": "--",
    "Δ": r"$\Delta$",
    "ß": r"\ss{}",
    "λ": r"$\lambda$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def latex(report: Report) -> str:
    parts = [r"% Needs \usepackage{booktabs}."]
    for table in report.tables:
        name = ", ".join(filter(None, [report.title, table.block.label]))
        codes = dict.fromkeys(notice.code.replace("_", " ") for notice in report.warnings(table))
        warnings = f" Warnings: {', '.join(codes)}." if codes else ""
        parts.append(_table(f"{name}. {caption(table)}{warnings}", [main_grid(table)]))
        for grid in comparison_grids(table, every_benchmark=False):
            parts.append(_table(f"{name}. {grid.title}.", list(grid.split(LINE))))
    # LaTeX holds only so many floats that wait for a place.
    return "".join(part + ("\n\\clearpage\n\n" if i % 16 == 15 else "\n\n") for i, part in enumerate(parts))


def escape(text: str) -> str:
    """Return text as LaTeX that needs no package. pylatexenc's needs several, and leaves `[` as it is."""
    return "".join(map(_character, unicodedata.normalize("NFC", printable(text))))


def _character(character: str) -> str:
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, mark = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and mark in _ACCENTS:
        return f"\\{_ACCENTS[mark]}{{{letter}}}"
    # TeX has no omicron or final sigma.
    if "\u03b1" <= character <= "\u03c9" and character not in "\u03bf\u03c2":
        return f"$\\{unicodedata.name(character).split()[-1].lower()}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex stops at a character that its fonts lack


def _table(title: str, grids: list[Grid]) -> str:
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        f"\\caption{{{escape(title)}}}",
        *(f"\\medskip\n{_tabular(grid)}\\par" for grid in grids),
        r"\end{table}",
    ]
    return "\n".join(lines)


def _tabular(grid: Grid) -> str:
    header = [[escape(line) for line in folded(name, WIDEST_HEADER)] for name in grid.header]
    lines = [f"\\begin{{tabular}}{{@{{}}{grid.align}@{{}}}}", r"\toprule", *_row(header), r"\midrule"]
    for row in grid.rows:
        lines += _row([_entry(row[0], WIDEST_TEXT), *(_entry(entry, WIDEST_NOTE) for entry in row[1:])])
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _row(cells: list[list[str]]) -> list[str]:
    """Return a row as lines of the table: as many as its tallest cell has."""
    return [" & ".join(line) + r" \\" for line in zip_longest(*cells, fillvalue="")]


def _entry(entry: Entry, note_width: int) -> list[str]:
    style = r"\textbf{%s}" if entry.style == "best" else "%s"
    text = [style % escape(line) for line in folded(entry.text, WIDEST_TEXT)]
    return text + [f"{{\\scriptsize {escape(line)}}}" for line in folded(entry.note, note_width) if line]
