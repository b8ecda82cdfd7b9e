"""`ablate check [-m] OVERRIDES`"""

import gc
import json
import sys
from contextlib import redirect_stdout

from ablate.arguments import Arguments, Parser, request_of
from ablate.check import RARELY
from ablate.report.render.grid import printable
from ablate.spec import usercode
from ablate.spec.errors import ComponentError, UserError

FEWEST_GROUPS = 8


def add_arguments(parser: Parser) -> None:
    parser.add_request()
    add = parser.add_argument
    add("--strict", action="store_true", help="exit 1 if there is a warning")
    add(
        "--groups",
        type=int,
        metavar="N",
        help="how many groups to sample (default: 64, or 128 for a tiny policy)",
    )
    add("--phases", action="store_true", help="show a row for each phase of a curriculum")
    add("--no_estimate", action="store_true", help="time no training step")
    parser.add_json()


def main(arguments: Arguments) -> int:
    if arguments.groups is not None and arguments.groups < FEWEST_GROUPS:
        raise UserError(
            f"--groups {arguments.groups} is too few to tell anything; give {FEWEST_GROUPS} or more"
        )

    gc.set_threshold(RARELY)
    from ablate.check.checkup import check, document
    from ablate.check.gathering import CheckFailed
    from ablate.cli.checkup import show
    from ablate.cli.console import make_console
    from ablate.cli.progress import CheckDisplay
    from ablate.planning.planner import plan_study

    # Like a dry run, a bare `ablate check` stands for the default sweep.
    request = request_of(arguments, dry_run=True)
    planned = plan_study(request)
    usercode.import_from(request.project)
    try:
        with redirect_stdout(sys.stderr):  # for the progress, and whatever the user's advantage prints
            display = CheckDisplay(make_console())
            checkup = check(planned, display, arguments.groups, not arguments.no_estimate)
            content = document(checkup)
    except ComponentError as error:
        raise UserError(str(error)) from None
    except CheckFailed as error:
        print("error:", printable(str(error)), file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(content, indent=2))
    else:
        show(make_console(), checkup, arguments.phases)
    return int(arguments.strict and checkup.warnings > 0)
