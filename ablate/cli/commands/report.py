"""`ablate report STUDY`."""

import json
import sys
from pathlib import Path

from ablate.arguments import Arguments, Parser, open_study
from ablate.cli.paper import add_names, with_present_names
from ablate.cli.view import add_view, view_of


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    add_view(parser)
    parser.add_argument("--threshold", type=float, metavar="X", help="count the steps to reach this score")
    parser.add_argument("--rescore", action="store_true", help="score every arm under every arm's reward")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the files here, not into the study")
    add_names(parser)
    parser.add_argument("--no_plots", action="store_true", help="draw no plots, which is much quicker")
    parser.add_json()


def main(arguments: Arguments) -> int:
    view = view_of(arguments)
    study = with_present_names(open_study(arguments), arguments.names)

    from ablate.report.publish import publish

    report = publish(study, figures=not arguments.no_plots, view=view, out=arguments.out)
    if arguments.json:
        print(json.dumps(report.summary, indent=2))
        return 0

    from ablate.cli.console import make_console
    from ablate.cli.table import show
    from ablate.report.render.grid import printable
    from ablate.store.reports import ReportFolder

    print("Wrote", printable(str(ReportFolder(arguments.out or study.path).page)), file=sys.stderr)
    show(make_console(), report)
    return 0
