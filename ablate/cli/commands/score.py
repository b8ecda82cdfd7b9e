"""`ablate score FILE --task T [OVERRIDES]`"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from ablate.arguments import Arguments, Parser
from ablate.cli.console import listing, make_console, plain, print_within
from ablate.planning.score import score_predictions


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="traces, or rows with predictions")
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="such as task.data=TASKS or reward=uniform"
    )
    parser.add_argument("--task", metavar="TASK", help="the task whose scoring to use")
    parser.add_json()


def main(arguments: Arguments) -> int:
    overrides = [f"task={arguments.task}", *arguments.overrides] if arguments.task else arguments.overrides
    with redirect_stdout(sys.stderr):  # the user's components may print
        result = score_predictions(arguments.file, overrides, Path.cwd())
    for warning in result.get("warnings", []):
        print(f"warning: {warning['message']}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return 0
    table = listing("metric", f"mean of {result['n']}")
    for name, value in result["metrics"].items():
        table.add_row(plain(name), "does not apply" if value is None else f"{value:.4f}")
    print_within(make_console(), [table])
    return 0
