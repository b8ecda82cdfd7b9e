"""The code, files and variables behind some results, as the store recorded them while they were made."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ablate.dependencies.records import Outputs, Records
from ablate.spec.plan import Run
from ablate.store.files import require_within
from ablate.store.study import Study


@dataclass
class Used:
    """Names are relative to the project if they lie below it. Lists go from the oldest to the newest."""

    code: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # the stored copies
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # their fingerprints
    variables: dict[str, str | None] = field(default_factory=dict)  # a hash, or None if it was not set
    listed: set[str] = field(default_factory=set)  # paths that the code only looked for, and found


def results_of(run: Run) -> list[str]:
    """Return the ids of a run and of all that it rests on or that scores it."""
    ids = [run.start, run.fork and run.fork.run, run.id, *(cell.id for cell in run.start_cells + run.cells)]
    return [result for result in ids if isinstance(result, str)]


def used_by(study: Study, results: Iterable[str]) -> Used:
    """Return what these results used. A job reads its code from the launch's snapshot, and records that."""
    used = Used()
    if study.plan.standalone:
        return used
    records = Records(study.store)
    planned = {path.name.split(".")[-2]: path.stat().st_mtime for path in records.path.glob("*.*.json")}
    for result in sorted(dict.fromkeys(results), key=lambda result: planned.get(result, 0)):
        record, entries = records.read(result), records.entries(result)
        if record:
            named = [("bytes", name, prints[0]) for name, prints in record.files.items()]
            entries = [*(("code", name, copy) for name, copy in record.code.items()), *named, *entries]
        outputs = Outputs(entries)
        for kind, name, value in entries:
            if kind in ("code", "main"):
                require_within(records.sources / value, records.sources.resolve())
                _move_to_end(used.code[name], records.sources / value)
            elif kind == "variable":
                used.variables[name] = value
            elif kind in ("bytes", "text") and value and name not in outputs:
                _move_to_end(used.files[name], value)
            elif kind == "exists" and value and name not in outputs:
                used.listed.add(name)
            elif kind == "listing":
                used.listed.update(path for path in value if path not in outputs)
    return used


def _move_to_end(items: list[Any], item: Any) -> None:
    items[:] = [*(other for other in items if other != item), item]
