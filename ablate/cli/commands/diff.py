"""`ablate diff A B`"""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from ablate.arguments import Arguments, Parser
from ablate.cli.console import escaped, listing, make_console, print_within
from ablate.report.differences import Differences, Subject, differences
from ablate.report.units import counted
from ablate.spec.errors import UserError
from ablate.store.study import find_runs

_LINE_STYLES = {"-": "red", "+": "green", "@": "cyan"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("first", metavar="RUN", help="STUDY/ARM, STUDY/ARM/seedN or a run's id")
    parser.add_argument(
        "second", metavar="RUN", help="like the first argument, or only ARM or ARM/seedN of the same study"
    )
    parser.add_root()
    parser.add_json()


def main(arguments: Arguments) -> int:
    first = Subject.of(arguments.first, *find_runs(arguments.first, arguments.root))
    found = differences(first, _second(arguments.second, first, arguments.root))
    if arguments.json:
        print(json.dumps(asdict(found), indent=2))
    else:
        _print(make_console(), found)
    return 0


def _second(reference: str, first: Subject, root: Path) -> Subject:
    """Return what `reference` names on its own, or else within the block or the study of `first`."""
    try:
        found = find_runs(reference, root)
    except UserError as error:
        for within in (first.study.path / first.runs[0].block, first.study.path):
            with suppress(UserError):
                return Subject.of(reference, *find_runs(f"{within}/{reference}", root))
        if "/" in reference:
            raise
        arms = ", ".join(dict.fromkeys(arm.name for arm in first.study.plan.arms))
        raise UserError(f"{error} (the arms of {first.study.plan.name} are {arms})") from None
    return Subject.of(reference, *found)


def _print(console: Console, found: Differences) -> None:
    def line(text: str = "", style: str = "") -> None:
        console.print(escaped(text, style), soft_wrap=True)

    line(f"A: {found.names[0]}", "bold")
    line(f"B: {found.names[1]}", "bold")
    sections = {"setting": found.settings, "content of": found.inputs, "trained with": found.machine}
    for title, pairs in sections.items():
        table = listing(title, "A", "B")
        for column in table.columns:
            column.overflow = "fold"
        for name, values in pairs.items():
            table.add_row(escaped(name), *(escaped(value.replace("\n", "\\n")) for value in values))
        if pairs:
            line()
            print_within(console, [table])
    for name, changes in found.code.items():
        line()
        line(f"{name} (- is A, + is B)", "bold")
        for change in changes:
            line(change.expandtabs(4), _LINE_STYLES.get(change[:1], ""))
    notes = list(found.not_compared)
    if found.shared_runs:
        notes.insert(0, f"They share {counted(len(found.shared_runs), 'run')}: it is the same training.")
    if not (any(sections.values()) or found.code):
        notes.insert(0, "No difference was found.")
    for note in ["", *notes] if notes else ():
        line(note)
