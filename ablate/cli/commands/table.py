"""`ablate table STUDY --format latex|markdown|csv`."""

import re
from typing import TYPE_CHECKING

from ablate.arguments import Arguments, Parser
from ablate.cli.paper import add_excerpt, excerpt_of, marked, warn, warnings_of
from ablate.spec.errors import UserError

if TYPE_CHECKING:
    from ablate.report.render.paper_table import PaperTable

_NOT_IN_A_LABEL = re.compile(r"[^A-Za-z0-9:._-]+")


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    add = parser.add_argument
    add("--format", choices=["markdown", "latex", "csv"], default="markdown", help="what to print (markdown)")
    add("--metrics", nargs="+", default=[], metavar="METRIC", help="the columns, in this order")
    add("--by", metavar="COLUMN", help="split the questions by this column of the rows, such as difficulty")
    add("--caption", default="", metavar="TEXT", help="begin the caption with this text")
    add("--label", help="the LaTeX label (default: tab:STUDY)")
    add_excerpt(parser)


def main(arguments: Arguments) -> int:
    if arguments.label is not None and arguments.format != "latex":
        raise UserError("--label is for LaTeX; add --format latex")
    if arguments.label is not None and (not arguments.label or _NOT_IN_A_LABEL.search(arguments.label)):
        raise UserError(f"--label {arguments.label}: use only letters, digits and :._-, as in tab:rewards")
    if arguments.caption and arguments.format == "csv":
        raise UserError("a CSV has no caption; leave out --caption, or choose another --format")
    report, excerpt = excerpt_of(arguments)

    from ablate.report.findings import coverage_findings
    from ablate.report.groups import split_by
    from ablate.report.render.paper_table import PaperTable

    table = excerpt.table
    if not table.scored_rows:
        raise UserError(f"there are no scores to show. {' '.join(coverage_findings(table))}")
    metrics = excerpt.metrics(arguments.metrics, "--metrics") or [table.metric]
    shown = PaperTable(excerpt, metrics, split_by(table, arguments.by, metrics) if arguments.by else None)
    warnings = warnings_of(report, excerpt)
    if table.metric not in metrics and len(table.rows) > 1:
        warnings.append(
            f"There are no verdicts, since they are on {table.metric.name}, which is not in --metrics. "
            f"Add it, or rank on another with --metric {metrics[0].name}."
        )
    block = f"{table.block.label}." if table.block.label else ""
    caption = marked(report, " ".join(filter(None, [_sentence(arguments.caption), block, shown.caption()])))
    if arguments.format == "latex":
        warnings += _on_lacking_characters(shown, caption)
    warn(warnings)
    parts = filter(None, [report.study.plan.name, table.block.label, arguments.by])
    label = arguments.label or "tab:" + _NOT_IN_A_LABEL.sub("-", "-".join(parts))
    print(_text(shown, arguments, caption, label, warnings), end="")
    return 0


def _sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text.endswith((".", "!", "?", ":")) else f"{text}."


def _on_lacking_characters(shown: "PaperTable", caption: str) -> list[str]:
    from ablate.report.render.tex_text import lacking
    from ablate.report.units import listed

    grid = shown.grid()
    found = lacking("".join([caption, *grid.header, *(entry.inline for row in grid.rows for entry in row)]))
    fix = "Leave them out of display_names and --caption, or edit the LaTeX."
    return [f"pdflatex lacks {listed(found)}, so the table has their code points. {fix}"] if found else []


def _text(shown: "PaperTable", arguments: Arguments, caption: str, label: str, warnings: list[str]) -> str:
    from ablate.report.render import latex, markdown, spreadsheet, tex_text

    if arguments.format == "csv":
        return spreadsheet.as_csv(shown.records())
    if arguments.format == "markdown":
        return f"{markdown.grid_text(shown.grid())}\n\n{markdown.escape(caption)}\n"
    comments = [latex.NEEDS, *(f"% Warning: {tex_text.escape(warning)}" for warning in warnings)]
    return latex.joined(comments, latex.table_floats(shown.grid(), caption, arguments.width, label))
