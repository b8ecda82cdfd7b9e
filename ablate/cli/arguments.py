"""What the commands' argument parsers share."""

import argparse
import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from ablate.spec.errors import UserError

if TYPE_CHECKING:
    from ablate.store.study import Study

COMMANDS = {
    "init": "write a small project that runs as it is: data, rewards, a sweep and a SLURM profile",
    "check": "find the flaws in a design before training it",
    "status": "show the state of each run",
    "logs": "print a run's log",
    "cancel": "stop a study or one arm",
    "gc": "show what disk space can be freed, and free it when told",
    "fork": "continue a run from a checkpoint under changed settings",
    "eval": "evaluate a study's checkpoints, or a model, without training",
    "score": "score predictions or traces made elsewhere",
    "report": "compare the arms, and write the table, plots and page",
    "import": "make a study from results produced elsewhere",
    "export": "write a light copy of a study to share",
    "retriever": "index a corpus, and serve searches of it over HTTP",
    "completion": "print the script that makes the Tab key complete this command",
}


def command_module(command: str) -> ModuleType:
    """It has `build_parser` and `main`. Each imports only what it needs, so that commands start quickly."""
    return importlib.import_module(f"ablate.cli.commands.{command.replace('import', 'import_')}")


class Parser(argparse.ArgumentParser):
    """Mistakes give one line, and a flag may be spelled with `_` or `-`."""

    def __init__(self, command: str = "", **options: Any) -> None:
        options.setdefault("description", COMMANDS.get(command))
        super().__init__(prog=f"ablate {command}".strip(), allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")

    def parse(self, words: list[str]) -> argparse.Namespace:
        if self.get_default("root"):  # `root=DIR` means the same to every command
            words = [f"--{word}" if word.startswith("root=") else word for word in words]
        return self.parse_intermixed_args([_with_underscores(word) for word in words])

    def add_root(self) -> None:
        self.add_argument("--root", type=Path, default=Path("artifacts"), help="the folder of studies")

    def add_study(self) -> None:
        self.add_argument("study", metavar="STUDY", help="a study's folder, or its name under the root")
        self.add_root()

    def add_launch_flags(self) -> None:
        self.add_argument(
            "--dry_run", action="store_true", help="check and write the configs, and start nothing"
        )
        self.add_argument("--detach", action="store_true", help="go on in the background, also after logout")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON document and nothing else")


def open_study(arguments: argparse.Namespace) -> "Study":
    from ablate.store.study import Study

    return Study.find(arguments.study, arguments.root)


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word[2:].partition("=")
    return f"--{flag.replace('-', '_')}{equals}{value}"
