"""The `ablate` command: picks the subcommand, and turns its end into an exit status."""

import errno
import io
import os
import re
import signal
import sys
from collections.abc import Sequence

from ablate.cli.commands import COMMANDS, command_module
from ablate.cli.streams import discard_output, outlive_reader, restart_in_utf8
from ablate.spec.errors import UserError
from ablate.spec.secrets import hidden

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130
_ONLY_PRINT = ("status", "logs")  # so they may end with their reader
_FIXES = {
    errno.EACCES: "ask its owner for the right to use it, or work on a copy",
    errno.EPERM: "ask its owner for the right to use it, or work on a copy",
    errno.EROFS: "run this where it can be written to, or work on a copy",
}


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # the Tab key was pressed
        from ablate.cli.completers import complete

        complete()
    if argv is None:
        restart_in_utf8()
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if argv is None and command not in _ONLY_PRINT:
        outlive_reader()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's locale may have no ±
    try:
        status: int = command_module(command).main(words)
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
    return status


def _refuse(message: str, status: int) -> int:
    print("error:", *hidden(message).splitlines(), file=sys.stderr)
    return status


def _without_scratch(path: object) -> str:
    """Return the name of the file that a scratch file was to become."""
    return re.sub(r"(^|/)\.([^/]+)\.[0-9a-f]{8}\.tmp(?=/|$)", r"\1\2", str(path))
