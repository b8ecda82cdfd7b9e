"""The CSV that TensorBoard offers for download: one scalar of one run."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ablate.report.importers import CUT_ADVICE, File, Found, NotScores, Place, logs
from ablate.report.importers.core.names import TABLES, run_place
from ablate.spec.errors import UserError
from ablate.spec.reader import Row, read_rows
from ablate.spec.reader.cells import plain_name, with_plain_names

_COLUMNS = {"wall_time", "step", "value"}
_NAME = re.compile(r"run[-_](?P<run>.+?)-tag-(?P<tag>.+?)( ?\(\d+\))?")  # a browser numbers a second download
# A browser saves each slash of a tag as `_`. These put back the slashes that the names of logs need.
_SLASHES = {
    r"val-core_(.+)_([^_]+)_(mean@\d+)": r"val-core/\1/\2/\3",
    r"val-core_(.+)_([^_]+)_([^_]+@\d+)_mean": r"val-core/\1/\2/\3/mean",
    r"val_test_score_(.+)": r"val/test_score/\1",
    r"(train|eval)_rewards_(.+)_(mean|std)": r"\1/rewards/\2/\3",
    r"(train|eval)_(completions|rewards)_(.+)": r"\1/\2/\3",
    r"critic_(.+)_(mean|min|max)": r"critic/\1/\2",
    r"(train|actor|response_length)_(.+)": r"\1/\2",
}


def claims(file: File) -> bool:
    if file.path.suffix.lower() not in TABLES:
        return False
    if _NAME.fullmatch(file.path.stem):
        return True
    with suppress(UserError, StopIteration):
        return set(map(plain_name, next(read_rows(file.path, _COLUMNS, []))[1])) == _COLUMNS
    return False


def read_together(found: Found, files: list[File]) -> None:
    """Read each file. Its place is not `file.place`, which takes the tag for a part of the run's name."""
    for file in files:
        named = _NAME.fullmatch(file.path.stem)
        place = file.place
        if named:
            parts = [*file.path.relative_to(file.root).parts[:-1], named["run"]]
            place = file.given.over(run_place([part for part in parts if part != "."], file.root.name))
        try:
            key = _with_slashes(named["tag"]) if named else _untagged(found, file)
            logs.read_history(found, file.path, _rows(found, file, key), place)
        except NotScores as error:
            found.skipped.append(str(error))
        except UserError as error:
            found.add_damage(place, str(error))


def _with_slashes(tag: str) -> str:
    for form, meant in _SLASHES.items():
        if match := re.fullmatch(form, tag):
            return match.expand(meant)
    return tag


def _untagged(found: Found, file: File) -> str:
    """Return the key for a download from the Time Series tab, which is named for its run alone."""
    if found.metric is None:
        fix = "name it with --metric, or name the file run-RUN-tag-TAG.csv"
        raise NotScores(f"{file.path}: does not say which of TensorBoard's scalars it holds; {fix}")
    return f"eval/{found.metric}"


def _rows(found: Found, file: File, key: str) -> Iterator[tuple[str, Row]]:
    """Yield each row as a log's, but not the last of a file that seems cut."""
    last = None
    for where, written in read_rows(file.path, _COLUMNS, found.skipped):
        row = with_plain_names(written)
        if not {"step", "value"} <= row.keys():
            raise UserError(f"{where}: lacks TensorBoard's columns Step and Value")
        if last and file.cut:
            yield last
        last = where, {"step": row["step"], key: row["value"]}
        if not row["value"]:  # TensorBoard leaves none out
            found.add_damage(Place(), f"{where}: has no value")
        if not file.cut:
            yield last
    if last is None:
        raise UserError(f"{file.path}: has no rows")
    if file.cut:
        raise UserError(f"{last[0]}: {CUT_ADVICE}")
