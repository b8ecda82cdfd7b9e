"""`ablate doctor [launcher=...] [model=...] [root=...]`"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from ablate.arguments import Arguments, Parser
from ablate.cli.console import make_console, say, shown
from ablate.launch.environment import SETTINGS
from ablate.spec.secrets import hidden

if TYPE_CHECKING:
    from ablate.launch.backends.base import OnPoll

_STYLES = {"ok": "", "skip": "dim", "warn": "yellow", "FAIL": "red"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="such as launcher=slurm, or model=NAME to test a real model",
    )
    parser.add_root()


def main(arguments: Arguments) -> int:
    os.environ.update(SETTINGS)  # this process saves a model
    from ablate.cli.progress import ProgressDisplay
    from ablate.doctor.diagnosis import diagnose

    @contextmanager
    def display() -> Iterator["OnPoll"]:
        say(make_console(), "Running a small study through the launcher. It takes a few minutes.", "dim")
        with ProgressDisplay(make_console()) as progress:
            yield progress.poll

    with redirect_stdout(sys.stderr):  # so that the output is the report alone
        diagnosis = diagnose(arguments.overrides, arguments.root, display)
    console = make_console()
    for line in diagnosis.lines:
        say(console, f"{line.status:<5} {line.name:<11} {hidden(line.text)}", _STYLES[line.status])
    if diagnosis.logs:
        say(console, f"The logs are in {shown(diagnosis.logs)}; delete it when you are done.")
    return int(any(line.status == "FAIL" for line in diagnosis.lines))
