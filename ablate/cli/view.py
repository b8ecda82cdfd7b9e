"""The flags that choose what a table compares, shared by `report`, `table` and `plot`."""

import argparse
import math
from typing import TYPE_CHECKING

from ablate.arguments import Arguments, Parser
from ablate.spec.errors import UserError

if TYPE_CHECKING:
    from ablate.report.selection import View


def add_view(parser: Parser) -> None:
    parser.add_argument("--metric", help="the metric to compare on, such as em, avg_em or nq_em")
    parser.add_argument("--higher_is_better", action="append", default=[], metavar="METRIC")
    parser.add_argument("--lower_is_better", action="append", default=[], metavar="METRIC")
    parser.add_argument("--baseline", metavar="ARM", help="the arm that the others are compared with")
    parser.add_argument(
        "--margin", type=_gap, metavar="GAP", help="the smallest gap that matters, such as 0.02"
    )
    parser.add_argument("--horizon", type=int, metavar="STEP", help="ignore checkpoints after this step")
    parser.add_argument(
        "--select", choices=["last", "best"], help="which checkpoint stands for a run (default: last)"
    )
    parser.add_argument("--select_on", metavar="DATASET", help="pick the best checkpoint on this benchmark")


def view_of(arguments: Arguments) -> "View":
    """Check the flags, and return the view that they ask for."""
    threshold = getattr(arguments, "threshold", None)
    if arguments.horizon is not None and arguments.horizon < 0:
        raise UserError(f"--horizon {arguments.horizon}: give a step, which is 0 or more")
    if arguments.margin is not None and not 0 < arguments.margin < math.inf:
        raise UserError(f"--margin {arguments.margin:g}: give a gap above 0, in the metric's own units")
    if arguments.select_on and arguments.select == "last":
        raise UserError("--select_on picks a best checkpoint; leave out --select last")
    if not math.isfinite(threshold or 0):
        raise UserError(f"--threshold {threshold}: give a score, such as 0.8")

    from ablate.report.selection import View

    return View(
        arguments.metric,
        arguments.baseline,
        arguments.horizon,
        arguments.select or ("best" if arguments.select_on else "last"),
        arguments.select_on,
        getattr(arguments, "rescore", False),
        tuple(arguments.higher_is_better),
        tuple(arguments.lower_is_better),
        threshold=threshold,
        margin=arguments.margin,
    )


def _gap(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # `3%` could be points, or a share of the baseline's score
        hint = "give a number in the metric's own units, such as 0.03 for 3 points of a rate"
        raise argparse.ArgumentTypeError(f"{text}: {hint}") from None
