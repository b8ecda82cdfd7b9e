"""The columns by which a table of several runs tells whose row is whose, as W&B's table of runs does."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ablate.report.importers.names import Place, run_place
from ablate.spec.plan import State
from ablate.spec.reader.cells import plain_name
from ablate.spec.reader.numbers import Ambiguous

STATE_COLUMNS = ("state", "status", "run_state", "run_status", "job_state", "job_status")
_NAMES = ("run_name", "name", "display_name", "run")
_LIKE_ARMS = (
    "method",
    "variant",
    "experiment",
    "condition",
    "algorithm",
    "group",
    "config",
    "model",
    *_NAMES,
)
_STATES: dict[str, State] = {
    **dict.fromkeys(("crashed", "crash", "failed", "fail", "failure", "error", "errored"), "failed"),
    **dict.fromkeys(("oom", "out_of_memory", "timeout", "timed_out", "node_fail"), "failed"),
    **dict.fromkeys(("killed", "cancelled", "canceled", "preempted", "aborted", "interrupted"), "cancelled"),
    **dict.fromkeys(("running", "pending", "queued", "in_progress", "incomplete", "unfinished"), "running"),
    "diverged": "diverged",
}


class OneArm:
    """Watches the rows of a table that names no arm, for a column that shows them to be of several."""

    def __init__(self) -> None:
        self._labels: dict[str, set[str]] = {}
        self._patterns: dict[str, set[str]] = {}  # without the row's seed and step, as in `runs/s1/step_50`

    def check(self, row: Mapping[str, Any], place: Place, where: str) -> None:
        for column, value in row.items():
            label = str(value or "")
            if plain_name(column) not in _LIKE_ARMS or not any(map(str.isalpha, label)):
                continue
            pattern = re.sub(rf"(?<!\d)({place.seed}|{place.step})(?!\d)", "", label)
            self._labels.setdefault(column, set()).add(label)
            self._patterns.setdefault(column, set()).add(pattern)
            if len(self._labels[column]) > 1 and len(self._patterns[column]) > 1:
                raise Ambiguous(
                    f"{where}: the column {column} differs between rows that would be one arm; "
                    "rename it to arm, or remove it"
                )


def column_called(names: Iterable[str], columns: Iterable[str]) -> str | None:
    """The column that has the first of `names`, in any style."""
    plain = {plain_name(column): column for column in columns}
    return next((plain[name] for name in names if name in plain), None)


def name_column(row: Mapping[str, Any]) -> str | None:
    """The column of the runs' names. One that merely numbers them names no arm."""
    return column_called(_NAMES, (name for name, value in row.items() if any(map(str.isalpha, str(value)))))


def named_place(name: Any) -> Place:
    """The arm and seed in a run's name, such as `shaped_s2`."""
    text = " ".join(str(name or "").split())
    return run_place([text], text) if text else Place()


def unfinished(row: Mapping[str, Any]) -> State | None:
    """The state of the row's run, if it says that the run did not finish."""
    column = column_called(STATE_COLUMNS, row)
    said = str(row[column]).lower() if column else ""
    # A cause may follow, as in `failed (OOM)` and SLURM's `CANCELLED by 1000`.
    return _STATES.get(plain_name(said)) or _STATES.get(re.split(r"[ :(]", said)[0])
