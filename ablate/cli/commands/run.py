"""`ablate [-m] OVERRIDES`"""

import argparse
import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.cli.arguments import COMMANDS, Parser
from ablate.planning import folders
from ablate.spec.errors import UserError, suggest
from ablate.spec.version import __version__

if TYPE_CHECKING:
    from ablate.planning.sweep import Request

DESCRIPTION = """\
Train every variant of a reward with GRPO, evaluate them, and compare them in one table.

  ablate -m reward=baseline,uniform,outcome_only seed=42,43,44

The same command is always safe to run again: it does only the work that is missing."""


def build_parser() -> Parser:
    parser = Parser(
        description=DESCRIPTION, epilog=_epilog(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_study_arguments(parser)
    add = parser.add_argument
    parser.add_launch_flags()
    add("--reuse", action="store_true", help="keep finished runs whose settings have changed")
    add("--retrain", nargs="*", metavar="ARM", help="train these arms again, or all, whatever is stored")
    add("--version", action="version", version=f"ablate {__version__}")
    return parser


def add_study_arguments(parser: Parser) -> None:
    """Those that say which study is meant."""
    add = parser.add_argument
    add("overrides", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, in Hydra's grammar")
    add("-m", "--multirun", action="store_true", help="sweep the keys that have several values")
    add("--quick_test", action="store_true", help="10 steps a run, as a study of its own")
    add("--experiments", nargs="+", default=[], metavar="ARM", help="only these arms")
    add("--base_model", metavar="MODEL", help="a hub name or a folder")
    add("--reward_config", type=Path, metavar="F.json", help="weights, and optionally curriculum_steps")
    add("--root", metavar="DIR", help="the folder of studies; the same as root=DIR")


def request_of(
    arguments: argparse.Namespace, command: list[str], dry_run: bool, reuse: bool = False
) -> "Request":
    from ablate.planning.hydra.overrides import quoted
    from ablate.planning.sweep import Request

    for word in (word for word in arguments.overrides if "=" not in word):
        if having := [key for key, options in folders.choices(Path.cwd()).items() if word in options]:
            key = "sweep" if "sweep" in having else having[0]
            raise UserError(f"{word} is no KEY=VALUE; did you mean {key}={word}?")
    # `--experiments A B seed=1` ends in an override. Arms named `key=value` all have the same keys.
    names = arguments.experiments
    keys = [re.findall(r"([^,=]+)=", name) for name in names]
    cut = next((n for n, own in enumerate(keys) if own and own != keys[0]), len(names))
    root = [f"root={quoted(arguments.root)}"] if arguments.root else []
    return Request(
        [*arguments.overrides, *names[cut:], *root],
        multirun=arguments.multirun,
        dry_run=dry_run,
        quick_test=arguments.quick_test,
        reuse=reuse,
        experiments=names[:cut],
        base_model=arguments.base_model,
        reward_config=arguments.reward_config,
        command=command,
    )


def main(words: list[str]) -> int:
    parser = build_parser()
    if not words:
        parser.print_help()
        return 0
    if words[0].isalpha():
        raise UserError(f"no command {words[0]}; {suggest(words[0], COMMANDS)}")
    names_arms = "--experiments" in words or "--retrain" in words
    if late := next((word for word in words if word in COMMANDS and not names_arms), None):
        raise UserError(f"the command goes first, as in `ablate {late} ...`")
    arguments = parser.parse(words)

    from ablate.cli.console import make_console
    from ablate.planning.planner import plan_study

    request = request_of(arguments, ["ablate", *words], arguments.dry_run, arguments.reuse)
    request.retrain = arguments.retrain
    planned = plan_study(request)
    console = make_console()
    if arguments.dry_run:
        from ablate.cli.dry_run import dry_run

        return dry_run(console, planned)
    from ablate.cli.launching import launch

    return launch(console, planned, arguments.detach)


def _epilog() -> str:
    lines = ["commands:", *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())]
    lines += ["", "config groups, chosen as GROUP=OPTION:"]
    for name, options in folders.choices(Path.cwd()).items():
        wrapping = {"initial_indent": f"  {name:<11} ", "subsequent_indent": " " * 14}
        lines += textwrap.wrap(", ".join(options), 100, **wrapping)  # type: ignore[arg-type]
    return "\n".join([*lines, "", "conf/, sweeps/ and launchers/ in the working directory add to these."])
