"""`ablate completion SHELL`, and what Tab offers. Where that is nothing, the shell offers file names."""

import argparse
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import argcomplete
from argcomplete.completers import ChoicesCompleter

from ablate.arguments import Arguments, Parser
from ablate.cli.commands import COMMANDS
from ablate.planning import folders
from ablate.spec.errors import UserError

Completer = Callable[[str, argparse.Namespace], Iterable[str]]


def add_arguments(parser: Parser) -> None:
    parser.epilog = 'Put this line in ~/.bashrc: eval "$(ablate completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def main(arguments: Arguments) -> int:
    print(argcomplete.shellcode(["ablate"], shell=arguments.shell))
    return 0


def complete(parser_of: Callable[[str | None], argparse.ArgumentParser]) -> None:
    """Answer the shell, and end the process."""
    line = os.environ["COMP_LINE"]
    *_, before, _ = argcomplete.split_line(line, int(os.environ["COMP_POINT"]))
    command = before[1] if len(before) > 1 and before[1] in COMMANDS else None
    parser = parser_of(command)
    for action in parser._actions:
        completer = _BY_METAVAR.get(str(action.metavar))
        if completer:
            commands = COMMANDS if len(before) == 1 else ()
            action.completer = _adapted(completer, commands)  # type: ignore[attr-defined]
    if command:
        own, parser = parser, argparse.ArgumentParser(add_help=False)
        parser.add_subparsers().add_parser(command, parents=[own], add_help=False)
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=ChoicesCompleter([]))


def _adapted(completer: Completer, also: Iterable[str]) -> Callable[..., list[str]]:
    def offers(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        with suppress(UserError, OSError):  # a mistake on the line is for the command to explain
            return [*also, *completer(prefix, parsed_args)]
        return []

    return offers


def _overrides(prefix: str, given: argparse.Namespace) -> Iterable[str]:
    choices = folders.choices(Path.cwd())
    key, equals, value = prefix.partition("=")
    if equals:
        *earlier, _ = value.split(",")
        return (f"{key}={','.join([*earlier, name])}" for name in choices.get(key, []) if name not in earlier)
    # One level at a time: `train.`, and then `train.max_steps=`.
    keys = [*choices, *_config_keys(given)]
    ends = ((key, key.find(".", len(prefix))) for key in keys if key.startswith(prefix))
    return {f"{key}=" if dot < 0 else key[: dot + 1] for key, dot in ends}


def _config_keys(given: argparse.Namespace) -> Iterable[str]:
    """Return the keys of the task and the other options that the line has chosen so far."""
    from ablate.planning.hydra.compose import Composer
    from ablate.planning.sweep import Request, expand
    from ablate.spec.schema import flatten

    composer = Composer(Path.cwd())
    words = [word for word in _typed(given) if not word.startswith(("design=", "design.", "controls="))]
    first = expand(Request(words, multirun=True), composer).variants[0]  # a design may be half typed
    return flatten(composer.settings(first.changes))


def _arms(_: str, given: argparse.Namespace) -> Iterable[str]:
    if getattr(given, "study", None) or getattr(given, "target", None):
        from ablate.store.study import Study

        study = Study.find(getattr(given, "study", None) or given.target, given.root)
        return (arm.name for arm in study.plan.arms)
    if not hasattr(given, "experiments"):
        return []
    from ablate.planning.hydra.compose import Composer
    from ablate.planning.sweep import Request, expand

    design = expand(Request(_typed(given), multirun=True, dry_run=True), Composer(Path.cwd()))
    names = [variant.name for variant in design.variants]
    if any(variant.aliases for variant in design.variants):
        names += _planned_arms(design.name, given)
    return dict.fromkeys(names)


def _planned_arms(name: str, given: argparse.Namespace) -> list[str]:
    """Return the arms that the study has had. Only planning finds the components in a user's code."""
    from ablate.spec.config import Config
    from ablate.store.study import Study

    typed = dict(word.split("=", 1) for word in _typed(given))
    root = Path(given.root or typed.get("root", Config.model_fields["root"].default)).expanduser()
    with suppress(UserError):
        return [arm.name for arm in Study.find(typed.get("name", name), root).plan.arms]
    return []


def _studies(_: str, given: argparse.Namespace) -> Iterable[str]:
    from ablate.store.study import study_paths

    return (path.name for path in study_paths(given.root))


def _runs(prefix: str, given: argparse.Namespace) -> Iterable[str]:
    from ablate.store.study import Study

    name, slash, _ = prefix.partition("/")
    if not slash:
        return (f"{study}/" for study in _studies(prefix, given))
    return (f"{name}/{run.path}" for run in Study.find(name, given.root).plan.runs)


def _options(group: str) -> Completer:
    return lambda *_: folders.choices(Path.cwd())[group]


def _typed(given: argparse.Namespace) -> list[str]:
    task = [f"task={given.task}"] if getattr(given, "task", None) else []
    return [*task, *(word for word in given.overrides or [] if word.partition("=")[2])]


_BY_METAVAR: dict[str, Completer] = {
    "OVERRIDE": _overrides,
    "ARM": _arms,
    "STUDY": _studies,
    "STUDY|MODEL": lambda *line: [*_studies(*line), *_options("model")(*line)],
    "RUN": _runs,
    "TASK": _options("task"),
    "MODEL": _options("model"),
}
