"""What `ablate table` and `ablate plot` share: which arms they show, under which names, and how wide."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.arguments import Arguments, Parser, open_study
from ablate.cli.view import add_view, view_of
from ablate.planning import folders
from ablate.report.render.grid import COLUMN_INCHES, PAGE_INCHES, printable
from ablate.spec.errors import UserError, errors_at, suggest

if TYPE_CHECKING:
    from ablate.report.build import Report
    from ablate.report.excerpt import Excerpt
    from ablate.report.table import Table
    from ablate.spec.names import DisplayNames
    from ablate.spec.plan import Plan
    from ablate.store.study import Study

_WIDTHS = {"column": COLUMN_INCHES, "page": PAGE_INCHES}
_NARROWEST, _WIDEST = 2.5, 20.0  # inches
_NAMES_KEY = "display_names"


def add_excerpt(parser: Parser) -> None:
    add = parser.add_argument
    add("--arms", nargs="+", default=[], metavar="ARM", help="show only these arms, in this order")
    add("--block", metavar="LABEL", help="the block to show, if the study has several")
    add_names(parser)
    add(
        "--width",
        type=_inches,
        default=COLUMN_INCHES,
        help="column, page, or a number of inches (default: column)",
    )
    add_view(parser)


def add_names(parser: Parser) -> None:
    parser.add_argument(
        "--names",
        type=Path,
        metavar="FILE",
        help="a YAML file with display_names (default: the study's sweep file)",
    )


def excerpt_of(arguments: Arguments) -> tuple["Report", "Excerpt"]:
    """Compare the study's arms, and return the report with the part of it that the flags ask for."""
    view = view_of(arguments)
    study = open_study(arguments)

    from ablate.report.build import Report
    from ablate.report.excerpt import Excerpt

    names = _display_names(study.plan, arguments.names)
    report = Report.of(study, view)
    return report, Excerpt.of(_table_of(report, arguments.block), arguments.arms, names)


def warnings_of(report: "Report", excerpt: "Excerpt") -> list[str]:
    """Return what an author must know before a paper shows this table."""
    from ablate.report.findings import harm_findings

    first = report.tables[0]
    of_the_study = [notice for notice in report.warnings(first) if notice not in first.warnings]
    warnings = [f"{notice.message} ({notice.code})" for notice in (*of_the_study, *excerpt.table.warnings)]
    return [*harm_findings(excerpt.table), *dict.fromkeys(warnings), *excerpt.names.unused(report.tables)]


def with_present_names(study: "Study", file: Path | None) -> "Study":
    """Return the study with the display names in `file`, or in its sweep file if that can still be read."""
    from ablate.store.study import Study

    try:
        names = _display_names(study.plan, file)
    except UserError as error:
        if file:
            raise
        warn([f"the display names are those of the last launch, since {error}"])
        return study
    return Study(study.path, study.plan.model_copy(update={"display_names": names}))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print("warning:", printable(warning), file=sys.stderr)


def marked(report: "Report", caption: str) -> str:
    """Return the caption with the table's smoke test named, so that it is not taken for a result."""
    return f"Smoke test. {caption}" if report.study.plan.quick_test else caption


def _inches(text: str) -> float:
    try:
        inches = _WIDTHS.get(text) or float(text)
    except ValueError:
        inches = 0
    if not _NARROWEST <= inches <= _WIDEST:
        hint = f"give column, page, or a number of inches from {_NARROWEST:g} to {_WIDEST:g}"
        raise argparse.ArgumentTypeError(f"{printable(text)}: {hint}")
    return inches


def _table_of(report: "Report", block: str | None) -> "Table":
    tables = {table.block.label: table for table in report.tables}
    if block is None and len(tables) == 1:
        return report.tables[0]
    if block is None:
        raise UserError(f"this study has {len(tables)} blocks; choose one with --block: {' '.join(tables)}")
    if block not in tables:
        hint = "this study has no blocks, so leave it out" if "" in tables else suggest(block, tables)
        raise UserError(f"--block {block}: no such block; {hint}")
    return tables[block]


def _display_names(plan: "Plan", file: Path | None) -> "DisplayNames | None":
    """Return the names in `file`, or in the study's sweep file as it is now, or else those of its launch."""
    from ablate.spec.names import DisplayNames
    from ablate.spec.reader import read_yaml
    from ablate.spec.schema import validate

    path = file or _sweep_file(plan)
    if path is None:
        return plan.display_names
    content = read_yaml(path, lambda _: str)  # a name such as `no` or `0.10` stays as it is written
    if file and _NAMES_KEY not in content:
        raise UserError(f"--names {file} has no {_NAMES_KEY}; add `{_NAMES_KEY}: {{arms: {{ARM: NAME}}}}`")
    given = content.get(_NAMES_KEY)
    with errors_at(path):
        return validate(DisplayNames, given, f"{_NAMES_KEY}.") if given else None


def _sweep_file(plan: "Plan") -> Path | None:
    name = next((arm.setup.config.get("sweep") for arm in plan.arms if arm.setup), None)
    if not (name and plan.project and Path(plan.project).is_dir()):
        return None
    try:
        return folders.find("sweeps", "sweep", str(name), Path(plan.project))
    except UserError:  # it was moved or deleted
        return None
