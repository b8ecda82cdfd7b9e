"""Histories and predictions, as they stand in users' files."""

import re
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_id, with_plain_names
from ablate.tasks.recommend.catalogue import Catalogue, checked_sid

HISTORY, TARGET = "history_item_sid", "item_sid"
# `predict` and `output` are the names in MiniOneRec's result files.
_RANKINGS = ("ranking", "predict", "predictions", "pred", "beams", "completion")
_TARGETS = (TARGET, "output", "target")

_ENTRY = r"""'[^'\\]*'|"[^"\\]*"|\d+"""
_LIST = re.compile(rf"\[\s*(?:(?:{_ENTRY})\s*(?:,\s*|(?<=\s)(?!\s)|(?=])))*]")


def checked_row(row: Row, catalogue: Catalogue) -> Row:
    """The row with its history as a list of SIDs. Item ids stand in for SIDs that it lacks."""
    given = with_plain_names(row)
    history = _sids(given, HISTORY, "history_item_id", catalogue, many=True)
    if not history:
        raise UserError("the history is empty, so nothing predicts the next item; drop the row")
    (target,) = _sids(given, TARGET, "item_id", catalogue, many=False)
    return row | {HISTORY: history, TARGET: target}


def listed(cell: Any, name: str) -> list[Any]:
    """A list, or a CSV cell as Python, NumPy or JSON print one. It is matched, and never evaluated."""
    if isinstance(cell, list):
        return cell
    if cell is None or not (text := str(cell).strip()):
        return []
    if re.fullmatch(r"\d+|<[^\s,]+>", text):  # one entry, where a list is expected
        return [text]
    if not _LIST.fullmatch(text):
        example = "[12, 40]" if name.endswith("_id") else "['<a_1><b_2><c_3>', '<a_4><b_5><c_6>']"
        raise UserError(f"{name} holds {text[:60]!r}, which is no list; write it as {example}")
    return [entry.strip("'\"") for entry in re.findall(_ENTRY, text)]


def predicted_ranking(trace: Row) -> list[str]:
    """What is no SID keeps its place, and can only miss."""
    name = next((name for name in _RANKINGS if name in trace), None)
    if name is None:
        raise UserError(f"a row needs its SIDs, best first, under `predict`; this one has {', '.join(trace)}")
    cell = trace[name]
    ranking = [cell] if isinstance(cell, str) and not cell.lstrip().startswith("[") else listed(cell, name)
    if not all(isinstance(entry, str) for entry in ranking):
        raise UserError(f"{name} must list SIDs as text, best first")
    return [_bare(entry) for entry in ranking]


def stated_target(trace: Row) -> str | None:
    name = next((name for name in _TARGETS if name in trace), None)
    if name is None:
        return None
    cell = trace[name]
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    return checked_sid(_bare(cell) if isinstance(cell, str) else cell, name)


def _bare(text: str) -> str:
    return text.strip().strip('"').strip()


def _sids(row: Row, sid_name: str, id_name: str, catalogue: Catalogue, many: bool) -> list[str]:
    cells = {n: listed(row[n], n) if many else [row[n]] for n in (sid_name, id_name) if n in row}
    if not cells:
        raise UserError(f"no column {sid_name} or {id_name}; the row has {', '.join(row)}")
    sids = [checked_sid(cell, sid_name) for cell in cells.get(sid_name, [])]
    if id_name not in cells:
        if unknown := next((sid for sid in sids if sid not in catalogue.sids), None):
            raise UserError(
                f"{sid_name} holds {unknown}, which is missing from {catalogue.source}; "
                "use the index of this category, or drop the row"
            )
        return sids
    items = [as_id(cell) for cell in cells[id_name]]
    if sid_name not in cells:
        return [catalogue.require(item, None, id_name) for item in items]
    if sids and len(items) != len(sids):
        raise UserError(f"{id_name} lists {len(items)} items and {sid_name} {len(sids)}; make them agree")
    return [catalogue.require(item, sid, id_name) for item, sid in zip(items, sids, strict=False)]
