"""`ablate gc`"""

import os
from pathlib import Path

from rich.filesize import decimal

from ablate.arguments import Arguments, Parser
from ablate.cli.console import escaped, listing, make_console, print_within, say, shown
from ablate.launch.gc import Garbage, find_garbage, free
from ablate.spec.errors import UserError
from ablate.store.root import Store


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--delete", action="store_true", help="really delete what is listed")
    parser.add_argument(
        "--checkpoints", action="store_true", help="include the intermediate checkpoints of finished runs"
    )
    parser.add_argument(
        "--set_aside", action="store_true", help="include the results that a study's latest command left out"
    )
    parser.add_argument(
        "--indexes", action="store_true", help="include indexes that only `ablate retriever` has used"
    )
    parser.add_root()


def main(arguments: Arguments) -> int:
    store = Store(arguments.root)
    if not store.path.is_dir():
        raise UserError(f"{arguments.root} holds no runs; give their root with --root")
    garbage = find_garbage(store, arguments.checkpoints, arguments.set_aside, arguments.indexes)
    console = make_console()
    if not garbage:
        say(console, "Nothing to free.")
        return 0
    table = listing("size", "what", "where")
    for item in garbage:
        table.add_row(decimal(item.size), item.reason, escaped(shown(item.path)))
    print_within(console, [table])
    if arguments.delete:
        _require_writable(garbage)
        say(console, f"Freed {decimal(sum(item.size for item in garbage if free(item)))}.")
    else:
        size = sum(item.size for item in garbage)
        say(console, f"--delete would free {decimal(size)}. Nothing was deleted.")
    return 0


def _require_writable(garbage: list[Garbage]) -> None:
    """Refuse before the first deletion, so that what is said to be freed is freed."""
    for item in garbage:
        for folder in (item.path.parent, *(Path(name) for name, _, _ in os.walk(item.path))):
            if not os.access(folder, os.W_OK):
                raise UserError(
                    f"{folder} is read-only, so nothing was deleted; make it writable, or ask its owner"
                )
