"""Reads JSON, and names the line and the cause of a mistake."""

import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader.text import read_text

MAX_DEPTH = 32  # lists and mappings within each other
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
# What people write where JSON does not allow it, by the text at the fault.
_CAUSES = {
    r"//|/\*|#": "a comment; delete it",
    r"'|True|False|None": "Python's notation; write it with json.dumps",
    r"[“”‘’]": 'a typographic quote; write "',  # noqa: RUF001
    r"\xa0": "a no-break space; write a plain one",
}


class _RepeatedKey(ValueError):
    pass


def read_json(path: Path) -> Any:
    """Return the file's content, with its text exactly as it is written."""
    return parse_json(read_text(path), path, first_line=1)


def parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, _cause(error)
    except _RepeatedKey as error:
        places = [match.start() for match in re.finditer(rf"{re.escape(str(error))}\s*:", text)]
        line = first_line + (text.count("\n", 0, places[1]) if len(places) == 2 else 0)
        cause = f"the key {error} appears twice; keep one"
    except RecursionError:
        raise too_deep(f"{path}:{first_line}") from None
    except ValueError:
        line, cause = first_line, "a number has thousands of digits; put it in quotes"
    raise UserError(f"{path}:{line}: invalid JSON: {cause}")


def tidied(value: Any, place: str, depth: int = 0) -> Any:
    """Return `value` without half characters, which no tokenizer takes. Deep nesting is refused."""
    if isinstance(value, str):
        return value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_DEPTH:
        raise too_deep(place)
    if isinstance(value, list):
        return [tidied(item, place, depth + 1) for item in value]
    return {tidied(key, place): tidied(item, place, depth + 1) for key, item in value.items()}


def composed(value: Any) -> Any:
    """Return `value` with its text in Unicode's NFC, where a letter and its accent are one character."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, list):
        return [composed(item) for item in value]
    if isinstance(value, dict):
        return {composed(key): composed(item) for key, item in value.items()}
    return value


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: nested too deeply; the limit is {MAX_DEPTH} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKey(json.dumps(key, ensure_ascii=False))
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[max(0, error.pos - 200) : error.pos], error.doc[error.pos : error.pos + 200]
    if not rest.strip():
        return "it ends too early; check that the file is whole" if before.strip() else "the file is empty"
    if re.match(r",\s*([]}]|$)", rest) or (before.rstrip().endswith(",") and rest[0] in "]}"):
        return "a comma after the last item; delete it"
    if re.search(r":\s*-?\d+,$", before) and rest[0].isdigit():
        return "a decimal comma; write a point"
    known = (cause for start, cause in _CAUSES.items() if re.match(start, rest))
    return next(known, f"{error.msg.removesuffix(' at')} at column {error.colno}")
