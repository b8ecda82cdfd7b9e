"""What verl prints while it trains: lines such as `step:10 - critic/rewards/mean:0.5 - ...`, among others."""

import re
from collections.abc import Iterator
from pathlib import Path

from ablate.report.importers import CUT_ADVICE, File, Found, NotScores, Place, logs
from ablate.report.importers.core.names import run_place
from ablate.report.importers.core.scan import seems_cut
from ablate.spec.errors import UserError
from ablate.spec.reader import Row, read_lines
from ablate.spec.reader.cells import Ambiguous

_SUFFIXES = (".log", ".out", ".txt")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_STEP = re.compile(r"(?<![\w/])step:(?P<step>\d+)(?P<pairs>\s+-\s+[^\s:]+/.*)")
# NumPy 2 prints `np.float64(0.5)`. A progress bar or Ray's prefix may follow a value without a space.
_PAIR = re.compile(
    r"(?P<key>[^:]+(?::[^:]+)*?):\s*(?:np\.\w+\()?(?P<value>[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf))"
    r"(?:\)|\s|$|\(|Training)"
)
_PROGRESS = re.compile(r"Training Progress:.*\| *\d+/(?P<total>\d+)")
_MERE_NAME = re.compile(
    r"train(ing)?|output|out|stdout|console|nohup|log|run|verl(_demo)?|main_ppo|slurm-[\d_]+"
)


def claims(file: File) -> bool:
    if Path(file.path.name.lower().removesuffix(".gz")).suffix not in _SUFFIXES:
        return False
    try:
        return any(_STEP.search(_COLOUR.sub("", line)) for line in read_lines(file.path))
    except UserError as error:  # it may be any text, so it is no damage
        raise NotScores(str(error)) from None


def read_together(found: Found, files: list[File]) -> None:
    cut = seems_cut(file.path for file in files if file.path.suffix != ".gz")
    for file in files:
        place = _place(file)
        try:
            logs.read_history(found, file.path, _rows(found, file.path, place, file.path in cut), place)
        except UserError as error:
            found.add_damage(place, str(error))


def _place(file: File) -> Place:
    """Return the run. In `plain_s1/train.log`, the file's name says nothing of it."""
    *folders, name = file.path.relative_to(file.root).parts
    stem = Path(name.removesuffix(".gz")).stem
    parts = folders if folders and _MERE_NAME.fullmatch(stem) else [*folders, stem]
    return file.given.over(run_place(parts, file.root.name))


def _rows(found: Found, path: Path, place: Place, cut: bool) -> Iterator[tuple[str, Row]]:
    step, planned, has_result = 0, None, False
    for count, coloured in enumerate(read_lines(path), 1):
        where, line = f"{path}:{count}", _COLOUR.sub("", coloured)
        if progress := _PROGRESS.search(line):
            planned = int(progress["total"])
        match = _STEP.search(line)
        if not match:
            continue
        if has_result and int(match["step"]) <= 1 and int(match["step"]) < step:
            raise Ambiguous(f"{where}: training starts again; give each run a file of its own")
        step = int(match["step"])
        pairs = re.split(r"\s+-\s+", match["pairs"].rstrip())[1:]
        is_cut = cut and not line.endswith("\n")
        row = _row(found, pairs[:-1] if is_cut else pairs, where)
        has_result |= step > 0 and any(key.startswith("val") for key in row)
        yield where, row | {"step": step}
        if is_cut:
            raise UserError(f"{where}: {CUT_ADVICE}")
    if planned:
        found.run(place).reached_end = step >= planned - 1  # the bar and the log may count from 0 or from 1


def _row(found: Found, pairs: list[str], where: str) -> Row:
    row = {}
    for pair in pairs:
        if match := _PAIR.match(pair):
            row[match["key"]] = match["value"]
        elif pair.startswith("val"):
            found.add_damage(Place(), f"{where}: {pair[:80]!r} is not of the form KEY:NUMBER")
        else:
            found.skipped.append(f"{where}: {pair[:80]!r} is not of the form KEY:NUMBER")
    return row
