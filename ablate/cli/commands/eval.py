"""`ablate eval STUDY|MODEL [OVERRIDES]`"""

from pathlib import Path

from ablate.arguments import Arguments, Parser, open_study
from ablate.cli.launching import carry_out
from ablate.planning import folders
from ablate.planning.amend import plan_evaluation
from ablate.planning.hydra.overrides import quoted
from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request
from ablate.store.study import META


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "study", metavar="STUDY|MODEL", help="a study; or a model's folder, hub name or preset"
    )
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as eval.benchmarks.NAME=FILE")
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="not needed: with a model, keys that have several values are always swept",
    )
    parser.add_launch_flags()
    parser.add_root()


def main(arguments: Arguments) -> int:
    request = Request(multirun=True, probe=True, dry_run=arguments.dry_run, command=arguments.command_line)
    if _is_model(arguments.study, arguments.root):
        request.base_model = arguments.study
        request.overrides = [*arguments.overrides, f"root={quoted(str(arguments.root))}"]
        planned = plan_study(request)
    else:
        planned = plan_evaluation(open_study(arguments), arguments.overrides, arguments.dry_run)
    return carry_out(planned, arguments.detach)


def _is_model(reference: str, root: Path) -> bool:
    """Return whether it is a preset, a model's folder or `OWNER/NAME`, and not the name of a study."""
    path = Path(reference)
    if (path / META).exists() or (root / reference / META).exists():
        return False
    if path.is_dir() or reference in folders.groups(Path.cwd())["model"]:
        return True
    return len(path.parts) == 2 and not Path(path.parts[0]).is_dir()
