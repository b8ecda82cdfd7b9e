"""The items that can be recommended, from MiniOneRec's index and info files."""

import csv
import json
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, errors_at
from ablate.spec.reader import read_json, read_lines
from ablate.spec.reader.cells import as_id, plain_text

_TOKEN = re.compile(r"<[^<>\s]+>")
_SID = re.compile(rf"(?:{_TOKEN.pattern})+")


@dataclass
class Catalogue:
    source: str  # for messages
    sid_of: dict[str, str]  # by item id; items may share one
    titles: dict[str, str] = field(default_factory=dict)  # by SID

    @cached_property
    def sids(self) -> dict[str, None]:
        """The distinct SIDs, in the file's order."""
        return dict.fromkeys(self.sid_of.values())

    @cached_property
    def tokens(self) -> list[str]:
        return sorted({token for sid in self.sids for token in levels(sid)})

    def require(self, item: str, sid: str | None, name: str) -> str:
        """Return the SID of an item. Raise `UserError` if the item is unknown, or its SID is not `sid`."""
        if item not in self.sid_of:
            raise self.missing(f"the item {item}", name)
        if sid not in (None, self.sid_of[item]):
            raise UserError(
                f"the item {item} is {sid} here, and {self.sid_of[item]} in {self.source}; "
                "use the index that this file was made with"
            )
        return self.sid_of[item]

    def missing(self, what: str, column: str) -> UserError:
        advice = "use the index of this category, or drop the row"
        return UserError(f"{column} holds {what}, which is missing from {self.source}; {advice}")


def read_catalogue(index: str | None, info: str | None) -> Catalogue:
    """Return the catalogue of either file. With both, it is the index, and `info` must agree with it."""
    catalogue = Catalogue(Path(index or info or "").name, _read_index(Path(index)) if index else {})
    if info:
        for number, line in enumerate(read_lines(Path(info)), 1):
            with errors_at(f"{info}:{number}"):
                _add_line(catalogue, unicodedata.normalize("NFC", line), indexed=bool(index))
    if not catalogue.sid_of:
        raise UserError(f"{index or info} lists no items; check the file")
    return catalogue


def levels(sid: str) -> list[str]:
    """Return the tokens of a SID, one for each level."""
    return _TOKEN.findall(sid)


def checked_sid(value: Any, name: str) -> str:
    if not (isinstance(value, str) and _SID.fullmatch(value.strip())):
        shown = json.dumps(value, default=str, ensure_ascii=False)[:60]
        raise UserError(f"{name} holds {shown}, which is not a SID; write one as <a_60><b_159><c_203>")
    return value.strip()


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path)
    if not isinstance(index, dict):
        raise UserError(f'{path}: expected SID tokens by item id, as in {{"0": ["<a_60>", "<b_159>"]}}')
    for item, tokens in index.items():
        listed = isinstance(tokens, list) and tokens
        if not (listed and all(isinstance(token, str) and _TOKEN.fullmatch(token) for token in tokens)):
            raise UserError(
                f"{path}: item {item}: {json.dumps(tokens)[:60]} is not a SID; list its tokens, as in "
                '["<a_60>", "<b_159>", "<c_203>"]'
            )
    return {item: "".join(tokens) for item, tokens in index.items()}


def _add_line(catalogue: Catalogue, line: str, indexed: bool) -> None:
    if not line.strip():
        return
    # Titles hold bare quotes, so quotes are a spreadsheet's only if the SID has them too.
    text = line.rstrip()
    cells = next(csv.reader([text], delimiter="\t")) if text[0] == '"' else text.split("\t")
    if len(cells) < 3:
        raise UserError("expected a SID, a title and an item id; separate the three by tabs")
    first, *title, last = cells
    sid, item = checked_sid(first, "the first cell"), as_id(last)
    if not indexed:
        catalogue.sid_of.setdefault(item, sid)
    catalogue.titles.setdefault(catalogue.require(item, sid, "the last cell"), plain_text(" ".join(title)))
