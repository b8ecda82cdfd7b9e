"""`ablate [-m] OVERRIDES`"""

import argparse
import textwrap
from pathlib import Path

from ablate.arguments import Parser, request_of
from ablate.cli.commands import COMMANDS
from ablate.planning import folders
from ablate.spec.errors import UserError, suggest
from ablate.spec.version import __version__

DESCRIPTION = """\
Train every variant of a reward with GRPO, evaluate them, and compare them in one table.

  ablate -m reward=baseline,uniform,outcome_only seed=42,43,44

The same command is always safe to run again: it does only the work that is missing."""


def build_parser() -> Parser:
    parser = Parser(
        description=DESCRIPTION, epilog=_epilog(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_request()
    parser.add_launch_flags()
    parser.add_reuse_flags()
    parser.add_argument("--version", action="version", version=f"ablate {__version__}")
    return parser


def main(words: list[str]) -> int:
    parser = build_parser()
    if not words:
        parser.print_help()
        return 0
    if words[0].isalpha():
        raise UserError(f"no command {words[0]}; {suggest(words[0], COMMANDS)}")
    names_arms = "--experiments" in words or "--retrain" in words
    if not names_arms:
        for word in words:
            if word in COMMANDS:
                raise UserError(f"the command goes first, as in `ablate {word} ...`")
    arguments = parser.parse(words)

    from ablate.cli.launching import carry_out
    from ablate.planning.planner import plan_study

    request = request_of(arguments, ["ablate", *words], arguments.dry_run)
    return carry_out(plan_study(request), arguments.detach)


def _epilog() -> str:
    lines = ["commands:", *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())]
    lines += ["", "config groups, chosen as GROUP=OPTION:"]
    for name, options in folders.choices(Path.cwd()).items():
        wrapping = {"initial_indent": f"  {name:<11} ", "subsequent_indent": " " * 14}
        lines += textwrap.wrap(", ".join(options), 100, **wrapping)  # type: ignore[arg-type]
    return "\n".join([*lines, "", "conf/, sweeps/ and launchers/ in the working directory add to these."])
