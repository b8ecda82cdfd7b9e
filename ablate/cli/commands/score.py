"""`ablate score FILE --task T [OVERRIDES]`"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ablate.arguments import Arguments, Parser
from ablate.cli.console import listing, make_console, plain, print_within
from ablate.evaluate.predictions import episodes_in, score_file
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.planning.preflight.prompts import load_codec
from ablate.planning.resolve import Resolver
from ablate.planning.validate import with_all_weights
from ablate.report.render.grid import printable
from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.store.root import Store
from ablate.tasks.loading import build_task
from ablate.tasks.scorer import Scorer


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
        print(f"warning: {printable(warning['message'])}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return 0
    table = listing("metric", f"mean of {result['n']}")
    for name, value in result["metrics"].items():
        table.add_row(plain(name), "does not apply" if value is None else f"{value:.4f}")
    print_within(make_console(), [table])
    return 0


def score_predictions(path: Path, overrides: list[str], project: Path) -> dict[str, Any]:
    """Score a file of predictions with the task that the overrides choose, and return the summary."""
    composer = Composer(project)
    config = composer.config(single_changes(overrides, composer.groups, project))
    config = Resolver(Store(project / config.root), project, quick_test=False).on_disk(config)
    if any(component.model for component in config.task.components.values()):
        from ablate.rollout.cuda import take_gpu

        take_gpu(config.train.device)
    usercode.import_from(project)
    scorer = Scorer(build_task(config.task), reward=config.reward)
    if not scorer.directions:
        raise UserError("the task has nothing to score with; set task.rewards=rewards.py")
    codec = load_codec(config) if scorer.added and config.model.name else None
    notices = scorer.find_parts(episodes_in(path, scorer.task))
    config = with_all_weights(config, scorer.components, scorer.parts)
    return score_file(path, scorer, config, codec, notices)
