"""Libraries that open files in compiled code, where Python's audit hook sees nothing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType

TYPE_CHECKING = False  # importing `typing` would slow down the start of every watched process
if TYPE_CHECKING:
    from typing import Any

    Observer = Callable[[tuple[Any, ...], dict[str, Any]], None]

# By module: the functions whose arguments name files that are read.
READERS = {
    "pyarrow": "memory_map OSFile input_stream",
    "pyarrow.csv": "read_csv open_csv",
    "pyarrow.dataset": "dataset",
    "pyarrow.feather": "read_table read_feather",
    "pyarrow.ipc": "open_file open_stream",
    "pyarrow.json": "read_json open_json",
    "pyarrow.orc": "ORCFile.__init__",
    "pyarrow.parquet": "read_table read_schema read_metadata ParquetFile.__init__ ParquetDataset.__init__",
    "safetensors": "safe_open",
    "tokenizers": "Tokenizer.from_file",
    "tokenizers.models": "BPE.from_file BPE.read_file WordPiece.from_file WordPiece.read_file"
    " WordLevel.from_file WordLevel.read_file",
    "sentencepiece": "SentencePieceProcessor.__init__ SentencePieceProcessor.Load"
    " SentencePieceProcessor.load",
    "faiss": "read_index read_index_binary",
    "h5py": "File.__init__",
    "onnxruntime": "InferenceSession.__init__",
    "fasttext": "load_model",
    "polars": "read_csv read_parquet read_json read_ndjson read_ipc"
    " scan_csv scan_parquet scan_ndjson scan_ipc",
    "torch.jit": "load",
}
# And those that write them.
WRITERS = {
    "pyarrow.csv": "write_csv",
    "pyarrow.feather": "write_feather",
    "pyarrow.parquet": "write_table ParquetWriter.__init__",
    "safetensors": "serialize_file",
    "tokenizers": "Tokenizer.save",
    "faiss": "write_index",
    "torch": "save",
}


class Observed:
    """A compiled function or class that shows each call's arguments to an observer, and is otherwise itself.

    A plain function could not stand in: it becomes a method where a class keeps it as an attribute.
    """

    def __init__(self, original: Any, observer: Observer) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._observer = original, observer

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        self._observer(arguments, options)
        return self._original(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __ror__(self, other: Any) -> Any:
        return other | self._original

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (f"{self._original.__module__}:{self._original.__qualname__}",)


def observe(module: ModuleType, on_read: Observer, on_write: Observer) -> None:
    """Make a library's readers and writers report their arguments."""
    replaced: dict[str, tuple[Any, Any]] = {}
    for table, observer in ((READERS, on_read), (WRITERS, on_write)):
        for name in table.get(module.__name__, "").split():
            class_name, _, name = name.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            original = getattr(owner, name, None)
            if owner is None or original is None:  # another version of the library
                continue
            is_method = isinstance(original, FunctionType) or hasattr(original, "__objclass__")
            stand_in = _function(original, observer) if is_method else Observed(original, observer)
            setattr(owner, name, stand_in)
            if owner is module:
                replaced[name] = original, stand_in
    for other in list(sys.modules.values()):  # they may have imported the name already
        names = getattr(other, "__dict__", {}) if type(other) is ModuleType else {}
        for name, (original, stand_in) in replaced.items():
            if names.get(name) is original and other.__name__ != getattr(original, "__module__", None):
                names[name] = stand_in


def _function(original: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    @functools.wraps(original)
    def observed(*arguments: Any, **options: Any) -> Any:
        observer(arguments, options)
        return original(*arguments, **options)

    return observed
