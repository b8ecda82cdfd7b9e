"""`ablate cancel STUDY[/ARM]`"""

from ablate.arguments import Parser
from ablate.cli.commands import command_parser
from ablate.cli.console import make_console, say
from ablate.launch.cancel import cancel_runs
from ablate.report.units import counted
from ablate.store.study import find_runs


def build_parser() -> Parser:
    parser = command_parser("cancel")
    parser.add_argument("target", metavar="STUDY", help="a study, STUDY/ARM, STUDY/ARM/seedN or a run's id")
    parser.add_argument("--arm", metavar="ARM", help="only this arm of the study")
    parser.add_root()
    return parser


def main(words: list[str]) -> int:
    arguments = build_parser().parse(words)
    study, runs = find_runs("/".join(filter(None, [arguments.target, arguments.arm])), arguments.root)
    cancelled = cancel_runs(study, runs)
    message = (
        f"Cancelled {counted(cancelled, 'job')}. The study's command takes them up from their checkpoints."
    )
    say(make_console(), message if cancelled else "Nothing was left to cancel.")
    return 0
