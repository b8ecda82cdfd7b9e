"""`ablate show RUN`"""

import json
import re
import shlex
import sys
from typing import Any

from ablate.arguments import Arguments, Parser
from ablate.cli.completions import Printer, as_document
from ablate.cli.console import make_console, shown
from ablate.report.completions import Query, Reader, arm_label, counted_runs, pick
from ablate.report.disagreement import Side, compare
from ablate.report.render.grid import printable
from ablate.report.units import listed
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.study import START, Study, find_runs


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="an id, STUDY/ARM/seedN, STUDY/ARM or STUDY")
    add("--best", action="store_true", help="the completions with the highest reward")
    add("--worst", action="store_true", help="the completions with the lowest reward")
    add(
        "--disagree",
        nargs=2,
        metavar="ARM",
        help=f"the questions on which two arms differ, or one arm and {START}",
    )
    add("--by", metavar="SCORE", help="rank or compare by this component or metric")
    add(
        "--match",
        metavar="PATTERN",
        help="only completions in which the model's text matches this regular expression",
    )
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="only rows with this value")
    add("--row", metavar="ID", help="only the row with this id")
    add("--step", type=int, metavar="N", help="show this step instead of the last; 0 is the start policy")
    add("--benchmark", metavar="NAME", help="only this benchmark")
    add("--training", action="store_true", help="show training rollouts instead of evaluations")
    add("-n", "--count", type=int, default=3, metavar="N", help="how many to print for each arm (default: 3)")
    add("--full", action="store_true", help="do not shorten long texts")
    parser.add_root()
    parser.add_json()


def main(arguments: Arguments) -> int:
    within, _, last = arguments.run.rstrip("/").rpartition("/")
    if within and last == START:
        arguments.run, arguments.step = within, 0
    query = _query(arguments)
    study, runs = find_runs(arguments.run, arguments.root)
    reader = Reader(study, query)
    printer = Printer(make_console(), query, arguments.full)
    if arguments.disagree:
        document = _show_disagreements(arguments, reader, runs, printer)
    else:
        document = _show_arms(arguments, reader, reader.alike(counted_runs(study, runs)), printer)
    if arguments.json:
        print(json.dumps(document, indent=2))
    for sentence in reader.unmet():
        _warn(sentence)
    if reader.unfinished:
        _warn(f"some runs have no traces of their last step: {listed(reader.unfinished)}")
    for path in reader.damaged:
        _warn(f"{shown(path)} is damaged, so some of its completions are missing")
    return 0


def _query(arguments: Arguments) -> Query:
    chosen = [f"--{name}" for name in ("best", "worst", "disagree") if getattr(arguments, name)]
    if len(chosen) > 1:
        raise UserError(f"{listed(chosen)} each choose the completions; give only one of them")
    if arguments.by and not chosen:
        raise UserError(
            "--by names the score for --best, --worst or --disagree; add one of them. "
            "To choose rows by a column, use --where COLUMN=VALUE"
        )
    if arguments.training and (arguments.disagree or arguments.benchmark):
        flag = "--disagree" if arguments.disagree else "--benchmark"
        raise UserError(f"{flag} is for evaluations; leave it out, or leave out --training")
    if arguments.count < 1:
        raise UserError(f"-n {arguments.count} would print nothing; give 1 or more")
    for condition in arguments.where:
        if "=" not in condition:
            raise UserError(f"--where {condition} is not of the form COLUMN=VALUE")
    try:
        pattern = None if arguments.match is None else re.compile(arguments.match)
    except (re.error, OverflowError) as error:
        fix = "put a backslash before a character such as ( or \\ to find it as it is"
        raise UserError(f"--match {arguments.match} is not a regular expression ({error}); {fix}") from None
    return Query(
        training=arguments.training,
        step=arguments.step,
        benchmark=arguments.benchmark,
        pattern=pattern,
        row=arguments.row,
        where=[condition.partition("=")[::2] for condition in arguments.where],
        order="best" if arguments.best else "worst" if arguments.worst else None,
        by=arguments.by,
        count=arguments.count,
    )


def _show_arms(arguments: Arguments, reader: Reader, runs: list[Run], printer: Printer) -> dict[str, Any]:
    picks = pick(reader, runs)
    for number, picked in enumerate([] if arguments.json else picks):
        if number:
            printer.console.print()
        printer.arm(picked)
    without = [run.label for run in runs if not reader.sources(run)]
    if without:
        _warn(f"no such completions are stored for {listed(without)}")
    arms = [vars(picked) | {"completions": list(map(as_document, picked.completions))} for picked in picks]
    return {"arms": arms}


def _show_disagreements(
    arguments: Arguments, reader: Reader, runs: list[Run], printer: Printer
) -> dict[str, Any]:
    names = [START if name.replace(" ", "_") == START else name for name in arguments.disagree]
    if names[0] == names[1]:
        raise UserError(f"--disagree names {names[0]} twice; give two arms")
    arms = {arm_label(run) for run in runs}
    if len(arms) == 1 and len(reader.study.plan.arms) > len(reader.study.plan.blocks):
        whole = shlex.quote(shown(reader.study.path))
        raise UserError(
            f"--disagree needs a study, and {arguments.run} is one arm; use `ablate show {whole}`"
        )
    blocks = list(dict.fromkeys(run.block for run in runs))
    if len(blocks) > 1 and not any("/" in name for name in names):
        example = shlex.quote(f"{arguments.run}/{blocks[0]}")
        raise UserError(f"this study has {len(blocks)} blocks; name one, as in `ablate show {example}`")
    own = {name: reader.alike(_runs_of_arm(reader.study, arguments, name)) for name in names if name != START}
    first, second = (Side(name, own.get(name) or next(iter(own.values())), name == START) for name in names)
    found = compare(reader, first, second)
    if not arguments.json:
        printer.comparison(found)
    shown_ones = [
        {"means": d.means, "completions": list(map(as_document, d.completions))} for d in found.shown
    ]
    counts = {"arms": found.names, "by": found.by, "pairs": found.questions, "better": found.wins}
    return counts | {"disagreements": shown_ones}


def _runs_of_arm(study: Study, arguments: Arguments, name: str) -> list[Run]:
    runs = counted_runs(study, find_runs(f"{arguments.run}/{name}", arguments.root)[1])
    arms = list(dict.fromkeys(map(arm_label, runs)))
    if len(arms) > 1:
        raise UserError(f"--disagree {name} stands for several arms; choose from {', '.join(arms)}")
    return runs


def _warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)
