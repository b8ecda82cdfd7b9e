"""Rows in Arrow's formats: parquet, and the folder that `save_to_disk` of `datasets` writes."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.json_files import read_json
from ablate.spec.reader.reading import Reading

_BATCH = 1024
_STATE, _SPLITS = "state.json", "dataset_dict.json"


def arrow_rows(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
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
    try:
        saved_files(folder)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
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
