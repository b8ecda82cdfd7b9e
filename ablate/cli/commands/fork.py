"""`ablate fork RUN --step N [OVERRIDES]`"""

from ablate.cli.arguments import Parser
from ablate.cli.console import make_console
from ablate.cli.dry_run import dry_run
from ablate.cli.launching import launch
from ablate.planning.fork import plan_fork
from ablate.store.study import find_runs


def build_parser() -> Parser:
    parser = Parser("fork")
    parser.add_argument(
        "run", metavar="RUN", help="an id, STUDY/ARM/seedN, or STUDY/ARM for all of its seeds"
    )
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="what changes from that step on")
    parser.add_argument("--step", type=int, required=True, metavar="N", help="the checkpoint to go on from")
    parser.add_argument("--name", help="the new arm's name")
    parser.add_launch_flags()
    parser.add_root()
    return parser


def main(words: list[str]) -> int:
    arguments = build_parser().parse(words)
    study, runs = find_runs(arguments.run, arguments.root)
    planned = plan_fork(study, runs, arguments.step, arguments.overrides, arguments.name, arguments.dry_run)
    console = make_console()
    return dry_run(console, planned) if arguments.dry_run else launch(console, planned, arguments.detach)
