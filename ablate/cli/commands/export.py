"""`ablate export STUDY --out DIR`."""

import shlex
import sys
from pathlib import Path

from ablate.arguments import Arguments, Parser, open_study
from ablate.cli.paper import add_names, with_present_names
from ablate.spec.errors import UserError


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the copy's folder")
    parser.add_argument(
        "--traces",
        choices=["compared", "all", "none"],
        default="compared",
        help="which traces to keep (compared: those of the start policy and the table's checkpoints)",
    )
    parser.add_argument(
        "--runnable", action="store_true", help="add the code, configs and data that run the study again"
    )
    parser.add_argument(
        "--no_data",
        action="store_true",
        help="with --runnable: include only the data's fingerprints, and not the data",
    )
    add_names(parser)
    parser.add_argument("--no_plots", action="store_true", help="draw no plots, which is much quicker")


def main(arguments: Arguments) -> int:
    if arguments.no_data and not arguments.runnable:
        raise UserError(
            "--no_data is for --runnable; add --runnable, or leave out --no_data, since other "
            "exports have no data"
        )
    study = with_present_names(open_study(arguments), arguments.names)

    from rich.filesize import decimal

    from ablate.planning.replan import relocated
    from ablate.report.destination import RUNNABLE
    from ablate.report.export import export
    from ablate.report.publish import publish
    from ablate.report.render.grid import printable
    from ablate.report.runnable import Runnable
    from ablate.report.runnable.instructions import COMMAND, INSTRUCTIONS
    from ablate.report.units import counted
    from ablate.store.study import Study

    runnable = None
    if arguments.runnable:
        runnable = Runnable(Study(study.path, relocated(study.plan, study)), not arguments.no_data)
    copy = export(study, arguments.out, arguments.traces, runnable)
    publish(copy, figures=not arguments.no_plots)
    size = sum(path.stat().st_size for path in copy.path.rglob("*") if path.is_file())
    runs = counted(len(copy.plan.runs), "run")
    print(printable(f"Exported {runs} to {arguments.out} ({decimal(size)})."))
    if runnable:
        for warning in runnable.warnings:
            print(f"warning: {printable(warning)}", file=sys.stderr)
        folder = arguments.out / RUNNABLE
        print(printable(f"To run it again: cd {shlex.quote(str(folder))} && {COMMAND}"))
        listing = printable(str(folder / INSTRUCTIONS))
        print(f"{listing} lists all that was copied. Read those files before you share them.")
    return 0
