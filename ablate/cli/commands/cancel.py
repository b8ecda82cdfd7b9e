"""`ablate cancel STUDY[/ARM]`"""

from ablate.arguments import Arguments, Parser
from ablate.cli.console import make_console, say
from ablate.launch.cancel import cancel_runs
from ablate.report.units import counted, listed
from ablate.store.study import find_runs


def add_arguments(parser: Parser) -> None:
    parser.add_argument("target", metavar="STUDY", help="a study, STUDY/ARM, STUDY/ARM/seedN or a run's id")
    parser.add_argument("--arm", metavar="ARM", help="only this arm of the study")
    parser.add_root()


def main(arguments: Arguments) -> int:
    study, runs = find_runs("/".join(filter(None, [arguments.target, arguments.arm])), arguments.root)
    jobs, kept_for = cancel_runs(study, runs)
    message = (
        f"Cancelled {counted(jobs, 'job')}. Run the study's command again to resume them from their "
        "checkpoints."
    )
    kept = f" Jobs that are shared with {listed(kept_for)} go on." if kept_for else ""
    say(make_console(), (message if jobs else "Nothing was left to cancel.") + kept)
    return 0
