"""One module a command, each with `add_arguments(parser)` and `main(arguments) -> exit status`."""

import importlib
from types import ModuleType

COMMANDS = {
    "init": "write a small project that runs as it is: data, rewards, a sweep and a SLURM profile",
    "check": "find the flaws in a design before training it",
    "doctor": "test this machine or a cluster with a small study, and say what to fix",
    "list": "show the studies of a root",
    "status": "show the state of each run",
    "logs": "print a run's log",
    "show": "print completions with their scores: the best, the worst, or where two arms disagree",
    "diff": "show what differs between two arms or runs: settings, data, code and versions",
    "cancel": "stop a study or one arm",
    "gc": "show what disk space can be freed, and free it with --delete",
    "fork": "continue a run from a checkpoint under changed settings",
    "eval": "evaluate a study's checkpoints, or a model, without training",
    "score": "score predictions or traces made elsewhere",
    "report": "compare the arms, and write the table, plots and page",
    "table": "print one table for a paper, as Markdown, LaTeX or CSV",
    "plot": "write one figure for a paper, with its data beside it",
    "import": "make a study from results produced elsewhere",
    "export": "write a light copy of a study to share",
    "retriever": "index a corpus, and serve searches of it over HTTP",
    "completion": "print the script that makes the Tab key complete this command",
}


def command_module(command: str) -> ModuleType:
    """Import a command's module. Each imports only what it needs, so that commands start quickly."""
    return importlib.import_module(f"ablate.cli.commands.{command.replace('import', 'import_')}")
