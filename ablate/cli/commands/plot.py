"""`ablate plot STUDY KIND --out FILE`."""

import sys
from pathlib import Path

from ablate.arguments import Arguments, Parser
from ablate.cli.paper import add_excerpt, excerpt_of, marked, warn, warnings_of
from ablate.report.render.grid import printable
from ablate.spec.errors import UserError

_FORMATS = ("pdf", "svg", "png")
_KINDS = (
    "curves, differences, scores, tradeoff, learning_curves, rewards, components, or the task's task_NAME"
)


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    add = parser.add_argument
    add("kind", metavar="KIND", help=_KINDS)
    add("--out", type=Path, required=True, metavar="FILE", help="the figure; it ends in .pdf, .svg or .png")
    add("--x", help="for curves: steps, tokens, gpu_hours or hours (default: steps); for tradeoff: a metric")
    add("--panels", nargs="+", default=[], metavar="NAME", help="for components: the logged values to show")
    add_excerpt(parser)


def main(arguments: Arguments) -> int:
    out: Path = arguments.out
    suffix = out.suffix.lower().removeprefix(".")
    if suffix not in _FORMATS or out.is_dir():
        raise UserError(f"--out {out}: give a file that ends in .pdf, .svg or .png")
    # Not `with_suffix`: for `results.pdf`, that could be the user's own `results.csv`.
    data = out.with_name(f"{out.name}.csv")
    report, excerpt = excerpt_of(arguments)

    from ablate.report.render.plots.paper import paper_figure
    from ablate.report.render.spreadsheet import as_csv
    from ablate.store.files import replacing, write_text

    figure = paper_figure(excerpt, arguments.kind, suffix, arguments.width, arguments.x, arguments.panels)
    with replacing(out) as scratch:
        scratch.write_bytes(figure.content)
        write_text(data, as_csv(figure.records))
    warn([*warnings_of(report, excerpt), *figure.warnings])
    print(printable(f"Wrote {out}, and its data to {data}. Its caption:"), file=sys.stderr)
    block = excerpt.table.block.label
    print(printable(marked(report, f"{block}. {figure.caption}" if block else figure.caption)))
    return 0
