"""A row's columns as a trace keeps them: short, valid JSON, and without keys."""

import json
import math
from collections.abc import Collection, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from ablate.spec.reader.cells import plain_name
from ablate.spec.secrets import HIDDEN, hidden, is_key

LONGEST_VALUE = 1000  # characters
LONGEST_ROW = 4000  # beyond this, each value is cut to `LONGEST_IN_WIDE_ROW`
LONGEST_IN_WIDE_ROW = 100
CUT = " […]"
_DEEPEST = 8
_SEARCHED = 4 * LONGEST_VALUE  # so that a key across the place of the cut is still found
_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, Fraction, PurePath, UUID)


def kept_columns(row: Mapping[Any, Any], left_out: Collection[str], keys: Collection[str]) -> dict[str, Any]:
    """Return the columns of `row` for its trace, under the names that its file gives them.

    Args:
        left_out: The columns that the trace has elsewhere, such as the id.
        keys: The values of the environment that must not be stored.
    """
    unwanted = set(map(plain_name, left_out))
    # The reader adds `source_name` beside `Source Name`.
    aliases = {
        plain_name(name): value
        for name, value in row.items()
        if isinstance(name, str) and plain_name(name) != name
    }
    columns = {
        str(name): _Converter(keys).as_json(str(name), value)
        for name, value in row.items()
        if plain_name(str(name)) not in unwanted and not (name in aliases and aliases[name] is value)
    }
    sizes = {name: len(_as_text(value)) for name, value in columns.items()}
    is_wide = sum(min(size, LONGEST_VALUE) for size in sizes.values()) > LONGEST_ROW
    longest = LONGEST_IN_WIDE_ROW if is_wide else LONGEST_VALUE
    return {
        name: value if sizes[name] <= longest else _as_text(value)[:longest] + CUT
        for name, value in columns.items()
    }


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Converter:
    """Turns one value into JSON. It stops reading once it has more than will be kept."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys
        self._items_left = LONGEST_VALUE

    def as_json(self, name: str, value: Any, depth: int = 0) -> Any:
        import numpy as np  # planning imports this module, and has no use for NumPy

        self._items_left -= 1
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, np.number | np.bool_ | np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, str):
            return HIDDEN if is_key(name, value) else hidden(value[:_SEARCHED], self._keys)
        if isinstance(value, float):
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        if value is None or (isinstance(value, int) and value.bit_length() < 3 * LONGEST_VALUE):
            return value
        if isinstance(value, (*_WRITTEN_AS_TEXT, np.datetime64, np.timedelta64)):
            return str(value)
        if isinstance(value, bytes | bytearray):
            return f"<{len(value)} bytes>"
        if depth < _DEEPEST and isinstance(value, Mapping):
            items = ((str(key), item) for key, item in value.items() if self._items_left > 0)
            return {key: self.as_json(key, item, depth + 1) for key, item in islice(items, LONGEST_VALUE)}
        if depth < _DEEPEST and isinstance(value, list | tuple | np.ndarray):
            first = value[:LONGEST_VALUE]
            return [self.as_json(name, item, depth + 1) for item in first if self._items_left > 0]
        if depth < _DEEPEST and isinstance(value, set | frozenset) and len(value) < self._items_left:
            return sorted((self.as_json(name, item, depth + 1) for item in value), key=_as_text)
        return f"<{type(value).__name__}>"  # its own text may hold an address, which differs between runs
