"""`ablate import SOURCE ... --out DIR`."""

import argparse
import shlex
from pathlib import Path

from ablate.arguments import Arguments, Parser

LAYOUTS = """\
SOURCE is a file, or a folder that holds any of:
  <arm>_s<seed>/step_<N>/<dataset>/metric_score.txt
  <arm>/<dataset>/metric_score.txt
  <dataset>/<dataset>_<YYYY_MM_DD_HH_MM>_<note>/metric_score.txt
  <arm>_s<seed>.csv             with step and <dataset>_<metric> columns
  a tidy CSV                    with arm, seed, step, dataset, metric and value; some may be absent
  <run>/trainer_state.json      from TRL
  <run>.csv                     a W&B history export, a chart, or its table of runs
  run-<run>-tag-<tag>.csv       from TensorBoard
  <run>.log                     what verl printed
  <run>/results_<time>.json     from lm-eval, with its samples, or from lighteval
  <run>/<log>.eval              from Inspect; also its .json
  a JSON file of scores         name the files with --pattern
Several sources make one study. Beside another source, a study can be one too.
"""
_QUESTIONS = ("unknown_direction", "not_held_out", "different_scales")  # warnings that need an answer


def add_arguments(parser: Parser) -> None:
    parser.epilog, parser.formatter_class = LAYOUTS, argparse.RawDescriptionHelpFormatter
    parser.add_argument("source", type=Path, nargs="+", metavar="SOURCE", help="it is never changed")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new study's folder")
    parser.add_argument(
        "--pattern", help="for other layouts, such as '{arm}/run{seed}/ckpt{step}/{dataset}.json'"
    )
    parser.add_argument("--metric", help="the metric that reports compare on (default: a held-out score)")
    parser.add_argument(
        "--baseline", metavar="ARM", help="the arm that reports compare with (default: the first)"
    )
    parser.add_argument(
        "--arms_by",
        nargs="+",
        default=[],
        metavar="KEY",
        help="the columns that tell arms apart in W&B's table of runs (default: the keys that differ)",
    )
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="an arm, a benchmark or a metric",
    )
    parser.add_argument("--lower_is_better", nargs="+", default=[], metavar="METRIC")
    parser.add_argument("--higher_is_better", nargs="+", default=[], metavar="METRIC")


def main(arguments: Arguments) -> int:
    from ablate.report.findings import coverage_findings
    from ablate.report.importers.core.assemble import Choices, import_results
    from ablate.report.publish import publish
    from ablate.report.render.grid import printable
    from ablate.report.units import counted, listed

    choices = Choices(
        arguments.pattern,
        arguments.metric,
        arguments.baseline,
        arguments.lower_is_better,
        arguments.higher_is_better,
        arguments.arms_by,
        dict(arguments.rename),
    )
    study, skipped, notes = import_results(arguments.source, arguments.out, choices)
    [table] = publish(study, figures=False).tables
    arms = f"{counted(len(table.rows), 'arm')} ({listed(row.name for row in table.rows)})"
    lines = [f"Imported {counted(len(table.runs), 'run')} of {arms}.", next(coverage_findings(table)), *notes]
    if table.metric.direction:
        lines.append(f"The arms are compared on {table.metric.name}; {table.metric.direction} is better.")
    lines += [notice.message for notice in table.warnings if notice.code in _QUESTIONS]
    lower = [name for name, direction in table.block.directions.items() if direction == "lower"]
    if lower:
        lines.append(f"Lower is taken to be better for {listed(lower)}.")
    if skipped:
        lines += [f"Skipped {len(skipped):,}:", *(f"  {line}" for line in skipped)]
    lines.append(f"Next: ablate report {shlex.quote(str(arguments.out))}")
    print(*map(printable, lines), sep="\n")
    return 0
