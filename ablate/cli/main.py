"""The `ablate` command: runs a study or a subcommand, and turns its end into an exit status."""

import argparse
import errno
import io
import os
import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablate.arguments import Parser, request_of
from ablate.cli.commands import COMMANDS, command_module
from ablate.planning import folders
from ablate.report.render.grid import written_out
from ablate.spec.errors import UserError, suggest
from ablate.spec.secrets import hidden
from ablate.spec.version import __version__

DESCRIPTION = """\
Train every variant of a reward with GRPO, evaluate them, and compare them in one table.

  ablate -m reward=baseline,uniform,outcome_only seed=42,43,44

The same command is always safe to run again: it does only the work that is missing."""
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130
_ONLY_PRINT = ("status", "logs", "list", "show", "diff")  # so they may end with their reader
_FIXES = {
    errno.EACCES: "ask its owner for the right to use it, or work on a copy",
    errno.EPERM: "ask its owner for the right to use it, or work on a copy",
    errno.EROFS: "run this where it can be written to, or work on a copy",
    errno.ESTALE: "run the command again once the file system answers",
    errno.EIO: "run the command again once the file system answers",
}


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # the Tab key was pressed
        from ablate.cli.commands.completion import complete

        complete(parser_of)
    if argv is None:
        restart_in_utf8()
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in COMMANDS else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if argv is None and command not in _ONLY_PRINT:
        outlive_reader()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's locale may have no ±
    try:
        if command:
            return int(command_module(command).main(parser_of(command).parse(words)))
        return _run_study(words)
    except UserError as error:
        return _refuse(str(error), BAD_INPUT)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `ablate status | head`
        discard_output(sys.stdout.fileno())
        return 0
    except UnicodeEncodeError as error:
        if error.encoding == "utf-8":
            raise
        cause = f"{error.object!a} cannot be written in this locale's encoding, {error.encoding}"
        return _refuse(f"{cause}; set PYTHONUTF8=1", BAD_INPUT)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _refuse("the disk is full; free some space and run the command again", FAILED)
        if error.filename is None:
            raise
        fix = _FIXES.get(error.errno or 0, "check that path, and run the command again")
        return _refuse(f"{_without_scratch(error.filename)}: {error.strerror}; {fix}", BAD_INPUT)


def parser_of(command: str | None) -> Parser:
    """Return the parser of a subcommand, or for None that of a study."""
    if command:
        parser = Parser(f"ablate {command}", description=COMMANDS[command])
        command_module(command).add_arguments(parser)
        return parser
    parser = Parser(
        description=DESCRIPTION, epilog=_epilog(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_request()
    parser.add_launch_flags()
    parser.add_reuse_flags()
    parser.add_config_flags()
    parser.add_argument("--version", action="version", version=f"ablate {__version__}")
    return parser


def _run_study(words: list[str]) -> int:
    parser = parser_of(None)
    if not words:
        parser.print_help()
        return 0
    if words[0].isalpha():
        raise UserError(f"no command {words[0]}; {suggest(words[0], COMMANDS)}")
    misplaced = [word for word in words if word in COMMANDS]
    # An arm, or a part of the config, may have a command's name.
    if misplaced and not {"--experiments", "--retrain", "--package", "-p"} & set(words):
        raise UserError(f"the command goes first, as in `ablate {misplaced[0]} ...`")
    arguments = parser.parse(words)
    if arguments.cfg or arguments.resolve or arguments.package:
        from ablate.cli.configs import print_configs

        print_configs(arguments)
        return 0

    from ablate.cli.launching import carry_out  # only now, so that --help is quick
    from ablate.planning.planner import plan_study

    return carry_out(plan_study(request_of(arguments, arguments.dry_run)), arguments.detach)


def _epilog() -> str:
    lines = ["commands:", *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())]
    lines += ["", "config groups, chosen as GROUP=OPTION:"]
    for name, options in folders.choices(Path.cwd()).items():
        lines += textwrap.wrap(
            ", ".join(options), 100, initial_indent=f"  {name:<11} ", subsequent_indent=" " * 14
        )
    return "\n".join([*lines, "", "conf/, sweeps/ and launchers/ in the working directory add to these."])


def _refuse(message: str, status: int) -> int:
    line = " ".join(hidden(message).splitlines())
    print("error:", written_out(line), file=sys.stderr)
    return status


def _without_scratch(path: object) -> str:
    """Return the name of the file that a scratch file was to become."""
    return re.sub(r"(^|/)\.([^/]+)\.[0-9a-f]{8}\.tmp(?=/|$)", r"\1\2", str(path))


class _Output(io.FileIO):
    """Output whose reader may leave, as `head` does."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            discard_output(self.fileno())
            return len(data)


def outlive_reader() -> None:
    """Let the work go on when nobody reads its output any more."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            buffer = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))


def discard_output(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def restart_in_utf8() -> None:
    """Start this command again in Python's UTF-8 mode if the locale is ASCII. Jobs inherit the mode.

    Names of arms become names of folders, and only at its start can Python change how it encodes those.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
