"""The `ablate` command: picks the subcommand, and turns its end into an exit status."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence

from ablate.cli.arguments import COMMANDS, command_module
from ablate.spec.errors import UserError
from ablate.spec.secrets import hidden

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # the Tab key was pressed
        from ablate.cli.completers import complete

        complete()
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in COMMANDS else "run"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's locale may have no ±
    try:
        status: int = command_module(command).main(words)
    except UserError as error:
        print("error:", *hidden(str(error)).splitlines(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `ablate status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print("error: the disk is full; free some space and run the command again", file=sys.stderr)
        return FAILED
    return status
