"""`ablate fork RUN --step N [OVERRIDES]`"""

from ablate.arguments import Arguments, Parser
from ablate.cli.launching import carry_out
from ablate.planning.amend import plan_fork
from ablate.store.study import find_runs


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="an id, STUDY/ARM/seedN, or STUDY/ARM for all of its seeds"
    )
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="what changes from that step on")
    parser.add_argument(
        "--step", type=int, required=True, metavar="N", help="the step of the checkpoint to continue from"
    )
    parser.add_argument("--name", help="the new arm's name")
    parser.add_launch_flags()
    parser.add_root()


def main(arguments: Arguments) -> int:
    study, runs = find_runs(arguments.run, arguments.root)
    planned = plan_fork(study, runs, arguments.step, arguments.overrides, arguments.name, arguments.dry_run)
    return carry_out(planned, arguments.detach)
