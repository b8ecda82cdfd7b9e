"""`ablate export STUDY --out DIR`."""

from pathlib import Path

from ablate.arguments import Arguments, Parser, open_study


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the copy's folder")
    parser.add_argument(
        "--traces",
        choices=["compared", "all", "none"],
        default="compared",
        help="whose traces to keep (compared: those of the start policy and the table's checkpoints)",
    )
    parser.add_argument("--no_plots", action="store_true", help="draw no plots, which is much quicker")


def main(arguments: Arguments) -> int:
    study = open_study(arguments)

    from rich.filesize import decimal

    from ablate.report.export import export
    from ablate.report.publish import publish
    from ablate.report.units import counted

    copy = export(study, arguments.out, arguments.traces)
    publish(copy, figures=not arguments.no_plots)
    size = sum(path.stat().st_size for path in copy.path.rglob("*") if path.is_file())
    print(f"Exported {counted(len(copy.plan.runs), 'run')} to {arguments.out} ({decimal(size)}).")
    return 0
