"""`ablate init [DIR]`"""

import shlex
from pathlib import Path

from ablate.arguments import Arguments, Parser
from ablate.planning import folders
from ablate.spec.errors import UserError

NEXT = """
Run it as it is, on a CPU:
  {cd}ablate sweep=mine

Then name your file and its columns in conf/task/mine.yaml, write a function NAME in rewards.py, and run:
  ablate -m task=mine reward.weights.NAME=0,1 seeds=three

If you remove the example's functions, also replace their names in conf/reward/, conf/eval/ and sweeps/.
Run `ablate check` with the same arguments to try your functions on sampled completions before training."""


def add_arguments(parser: Parser) -> None:
    parser.epilog = "A file that exists is never changed."
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where to write the project (default: here)",
    )


def main(arguments: Arguments) -> int:
    project: Path = arguments.folder
    starter = folders.shipped("starter")
    # pip leaves bytecode beside the starter's rewards.py.
    for source in sorted(path for path in starter.rglob("*") if path.is_file() and path.suffix != ".pyc"):
        target = project / source.relative_to(starter)
        print(f"wrote {target}" if _copy(source, target) else f"kept  {target}, which exists")
    here = project.resolve() == Path.cwd()
    print(NEXT.format(cd="" if here else f"cd {shlex.quote(str(project))} && "))
    return 0


def _copy(source: Path, target: Path) -> bool:
    if target.exists() or target.is_symlink():
        return False
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
    except OSError as error:
        raise UserError(f"{error.filename or target}: {error.strerror}; give another folder") from None
    return True
