"""`ablate report STUDY`."""

import argparse
import json
import math
import sys
from pathlib import Path

from ablate.arguments import Arguments, Parser, open_study
from ablate.spec.errors import UserError


def add_arguments(parser: Parser) -> None:
    parser.add_study()
    parser.add_argument("--metric", help="the metric to compare on, such as em, avg_em or nq_em")
    parser.add_argument("--higher_is_better", action="append", default=[], metavar="METRIC")
    parser.add_argument("--lower_is_better", action="append", default=[], metavar="METRIC")
    parser.add_argument("--baseline", metavar="ARM", help="the arm that the others are compared with")
    parser.add_argument(
        "--margin", type=_gap, metavar="GAP", help="the smallest gap that matters, such as 0.02"
    )
    parser.add_argument("--horizon", type=int, metavar="STEP", help="take no checkpoint after this step")
    parser.add_argument("--select", choices=["last", "best"], help="which checkpoint stands for a run (last)")
    parser.add_argument("--select_on", metavar="DATASET", help="pick the best checkpoint on this benchmark")
    parser.add_argument("--threshold", type=float, metavar="X", help="count the steps to reach this score")
    parser.add_argument("--rescore", action="store_true", help="score every arm under every arm's reward")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the files here, not into the study")
    parser.add_argument("--no_plots", action="store_true", help="draw no plots, which is much quicker")
    parser.add_json()


def _gap(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # `3%` could be points, or a share of the baseline's score
        hint = "give a number in the metric's own units, such as 0.03 for 3 points of a rate"
        raise argparse.ArgumentTypeError(f"{text}: {hint}") from None


def main(arguments: Arguments) -> int:
    if arguments.horizon is not None and arguments.horizon < 0:
        raise UserError(f"--horizon {arguments.horizon}: give a step, which is 0 or more")
    if arguments.margin is not None and not 0 < arguments.margin < math.inf:
        raise UserError(f"--margin {arguments.margin:g}: give a gap above 0, in the metric's own units")
    if arguments.select_on and arguments.select == "last":
        raise UserError("--select_on picks a best checkpoint; leave out --select last")
    if not math.isfinite(arguments.threshold or 0):
        raise UserError(f"--threshold {arguments.threshold}: give a score, such as 0.8")
    study = open_study(arguments)

    from ablate.report.publish import publish
    from ablate.report.selection import View

    arguments.select = arguments.select or ("best" if arguments.select_on else "last")
    view = View(
        arguments.metric,
        arguments.baseline,
        arguments.horizon,
        arguments.select,
        arguments.select_on,
        arguments.rescore,
        tuple(arguments.higher_is_better),
        tuple(arguments.lower_is_better),
        threshold=arguments.threshold,
        margin=arguments.margin,
    )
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
