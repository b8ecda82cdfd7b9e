"""Reads rows from JSON, CSV, parquet, or the folder that `save_to_disk` of `datasets` writes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, errors_at
from ablate.spec.reader.cells import Reading, is_plain_number, plain_name, typed
from ablate.spec.reader.csv_files import csv_rows
from ablate.spec.reader.json_files import composed, parse_json, read_json, tidied
from ablate.spec.reader.text import first_character, read_lines

Row = dict[str, Any]

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_CSV_SUFFIXES = (".csv", ".tsv")
_BATCH = 1024
_STATE, _SPLITS = "state.json", "dataset_dict.json"


def is_table(path: Path) -> bool:
    """Return whether the file's suffix is that of a file of rows."""
    return _suffix(path) in ROW_SUFFIXES


def has_header(path: Path) -> bool:
    """Return whether the columns to expect have a say in how the file is read."""
    return _suffix(path) in _CSV_SUFFIXES


def read_rows(
    path: Path, header_has: Collection[str] = (), skipped: list[str] | None = None
) -> Iterator[tuple[str, Row]]:
    """Yield each row of a table of results, a corpus or a catalogue, after its place (`file:line`).

    Their text is matched by name or word, so accents are composed and CSV cells are trimmed. Cells stay
    text, so that `007` and `NA` are what they say. `header_has` are columns to expect, which tell a CSV's
    header from what stands above it. A row of totals is refused, or noted in `skipped`.

    Example:
        for place, row in read_rows(Path("results.csv"), header_has=["arm", "seed"]):
            score = number(row["em"], place)
    """
    for place, row in _rows(path, header_has, skipped, Reading(exact=False)):
        yield place, composed(row)


def read_data(
    path: Path, header_has: Collection[str], types: Mapping[str, str], reading: Reading
) -> Iterator[tuple[str, Row]]:
    """Yield each row of a task's data, with its text exactly as it is and its columns as `types` says.

    What the user should hear about the file is noted in `reading`.
    """
    wanted = {plain_name(composed(name)): kind for name, kind in types.items()}
    is_csv = _suffix(path) in _CSV_SUFFIXES and path.is_file()
    for place, written in _rows(path, header_has, None, reading):
        # A reward names a column as an argument, and Python composes the accents of names.
        row = {composed(name): value for name, value in written.items()}
        reading.decomposed = reading.decomposed or composed(row) != row
        for name, value in row.items():
            reading.columns.add(plain_name(name))
            if kind := wanted.get(plain_name(name)):
                row[name] = typed(value, kind, f"{place}: {name}")
            elif is_csv and value and reading.all_numbers.get(name, True):
                reading.all_numbers[name] = is_plain_number(value)
        yield place, row


def _rows(
    path: Path, header_has: Collection[str], skipped: list[str] | None, reading: Reading
) -> Iterator[tuple[str, Row]]:
    suffix = _suffix(path)
    if path.is_dir() or suffix == ".parquet":
        rows = _arrow_rows(path, reading)
    elif suffix in _CSV_SUFFIXES:
        rows = csv_rows(path, header_has, skipped, reading)
    elif suffix in ROW_SUFFIXES:
        rows = _json_rows(path)
    else:
        raise UserError(f"{path}: cannot tell the format; save it as {', '.join(ROW_SUFFIXES)}")
    for place, row in rows:
        row = tidied(row, place)
        if not isinstance(row, dict):
            raise UserError(f"{place}: a row must be an object, not {json.dumps(row)[:40]}")
        yield place, row


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the rows of one JSON list, or one row for each line. Tools use either suffix for both."""
    if first_character(path) == "[":
        for number, row in enumerate(read_json(path), 1):
            yield f"{path}: row {number}", row
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() == "{":
            raise UserError(f"{path}:{number}: expected a list of rows, or one row a line")
        if line.strip():
            yield f"{path}:{number}", parse_json(line.strip(), path, number)


def _arrow_rows(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """Yield the place and the content of each row of a parquet file, or of a saved data set's folder."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if path.is_dir():
            batches = (batch for file in saved_files(path) for batch in pyarrow.ipc.open_stream(str(file)))
        else:
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(_BATCH)
        yield from _batch_rows(path, batches, reading)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if path.is_dir():
            raise UserError(f"{path}: not a readable data set ({error}); save it again") from None
        raise UserError(f"{path}: not a readable parquet file: {error}") from None


def saved_files(folder: Path) -> list[Path]:
    """Return the files that hold a saved data set's rows, in order. `map` puts its caches beside them."""
    if (folder / _SPLITS).is_file():
        raise UserError(f"{folder} holds the splits {', '.join(_splits(folder))}; name the folder of one")
    if not (folder / _STATE).is_file():
        raise UserError(f"{folder} is a folder; name one file in it, or a folder that save_to_disk wrote")
    try:
        files = [folder / entry["filename"] for entry in read_json(folder / _STATE)["_data_files"]]
    except (KeyError, TypeError):
        raise UserError(f"{folder / _STATE} lists no data files; save the data set again") from None
    if missing := next((file for file in files if not file.is_file()), None):
        raise UserError(f"{missing} is missing; copy the whole folder, or save the data set again")
    return files


def saved_split(folder: Path, key: str) -> Path:
    """Return the saved data set that the setting `key` means by `folder`, which may hold several splits."""
    if (folder / _SPLITS).is_file():
        held_out = key.startswith(("task.eval_data", "eval."))
        names = [key.removeprefix("eval.benchmarks."), "test"] if held_out else ["train"]
        splits = _splits(folder)
        folder = next((folder / name for name in names if name in splits), folder)
    with errors_at(key):
        saved_files(folder)
    return folder


def _splits(folder: Path) -> list[str]:
    try:
        return [str(name) for name in read_json(folder / _SPLITS)["splits"]]
    except (KeyError, TypeError):
        raise UserError(f"{folder / _SPLITS} lists no splits; save the data set again") from None


def _batch_rows(path: Path, batches: Iterable[Any], reading: Reading) -> Iterator[tuple[str, Any]]:
    number = 0
    for batch in batches:
        decode = _json_decoder(batch.schema)
        reading.arrow_json |= decode is not None
        for row in batch.to_pylist():
            number += 1
            place = f"{path}: row {number}"
            try:
                yield place, decode(row) if decode else row
            except (ValueError, RecursionError):
                raise UserError(f"{place}: a column of type JSON holds other text; save it again") from None


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Return a function that decodes the JSON in a value of an Arrow type or schema; None if it has none."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return lambda text: None if text is None else json.loads(text)
    if isinstance(kind, pyarrow.Schema | pyarrow.StructType):
        fields = {field.name: decode for field in kind if (decode := _json_decoder(field.type))}
        if fields:
            return lambda value: value and value | {name: read(value[name]) for name, read in fields.items()}
    elif isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        read_item = _json_decoder(kind.value_type)
        if read_item:
            return lambda items: items and [read_item(item) for item in items]
    return None
