"""Whose result something is: from the names of files, folders and runs, and from a table's columns."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ablate.report.importers import Place
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import State
from ablate.spec.reader.cells import Ambiguous, plain_name

TRAINER_STATE = "trainer_state.json"
TABLES = (".csv", ".tsv")
STEP_FOLDER = re.compile(r"(?:global_)?(?:step|checkpoint|ckpt)[_-]?(\d+)", re.IGNORECASE)
_SEED_FOLDER = re.compile(r"(?:seed[_=-]?|s)(\d+)", re.IGNORECASE)
_RUN = re.compile(r"(.+)[_-](?:seed[_=-]?|s)(\d+)", re.IGNORECASE)
_INNER_SEED = re.compile(r"(?:^|[_,-])seed[_=-]?(\d+)(?=[_,-]|$)", re.IGNORECASE)
_FIELDS = {"arm": r"[^/]+?", "seed": r"\d+", "step": r"\d+", "dataset": r"[^/]+?"}
STATE_COLUMNS = ("state", "status", "run_state", "run_status", "job_state", "job_status")
_NAMES = ("run_name", "name", "display_name", "run")
_LIKE_ARMS = ("method", "variant", "experiment", "condition", "algorithm", "group", "config", "model")
_STATES: dict[str, State] = {
    **dict.fromkeys(("crashed", "crash", "failed", "fail", "failure", "error", "errored"), "failed"),
    **dict.fromkeys(("oom", "out_of_memory", "timeout", "timed_out", "node_fail"), "failed"),
    **dict.fromkeys(("killed", "cancelled", "canceled", "preempted", "aborted", "interrupted"), "cancelled"),
    **dict.fromkeys(("running", "pending", "queued", "in_progress", "incomplete", "unfinished"), "running"),
    "diverged": "diverged",
}


def run_place(parts: list[str], default_arm: str) -> Place:
    """Read arm, seed and step from folder names such as `f1_s42/step_10` or `f1/seed42/checkpoint-10`."""
    arm, seed, step = [], None, None
    for part in parts:
        if match := STEP_FOLDER.fullmatch(part):
            step = int(match[1])
        elif match := _SEED_FOLDER.fullmatch(part):
            seed = int(match[1])
        elif match := _RUN.fullmatch(part):
            arm.append(match[1])
            seed = int(match[2])
        elif match := _INNER_SEED.search(part):  # `seed1_f1`, or Hydra's `reward=f1,seed=1`
            arm.append((part[: match.start()] + part[match.end() :]).strip("_,-"))
            seed = int(match[1])
        else:
            arm.append(part)
    if arm:
        return Place("/".join(arm), seed, step)
    match = _RUN.fullmatch(default_arm)
    return Place(None, seed, step).over(Place(match[1], int(match[2])) if match else Place(default_arm))


class Pattern:
    """A template for paths below the source, such as `{arm}/run-{seed}/*/ckpt{step}`."""

    def __init__(self, template: str) -> None:
        pieces = re.split(r"\{([^{}]*)\}", template.removeprefix("./").strip("/"))
        names = pieces[1::2]
        if not names:
            example = "{arm}/run{seed}/ckpt{step}"
            raise UserError(f"--pattern {template}: it has no placeholder; write it like {example}")
        expression = _literal(pieces[0])
        for index, (name, literal) in enumerate(zip(names, pieces[2::2], strict=True)):
            if name not in _FIELDS:
                raise UserError(f"--pattern {template}: unknown field {{{name}}}; {suggest(name, _FIELDS)}")
            expression += f"(?P={name})" if name in names[:index] else f"(?P<{name}>{_FIELDS[name]})"
            expression += _literal(literal)
        # It may stop at a folder, or before the file's suffix.
        self._expression = re.compile(rf"(?:^|/){expression}(?:/|(?:\.[A-Za-z]+)?$)")

    def place(self, path: str) -> Place | None:
        match = self._expression.search(path)
        if not match:
            return None
        found = match.groupdict()
        seed, step = (int(found[name]) if name in found else None for name in ("seed", "step"))
        return Place(found.get("arm"), seed, step, found.get("dataset"))

    def reaches_into(self, path: str) -> bool:
        """Whether the template accounts for the name of the folder that holds the file."""
        match = self._expression.search(path)
        return match is not None and "/" not in path[match.end() :]


def _literal(text: str) -> str:
    return re.escape(text).replace(r"\*", "[^/]*")


class OneArm:
    """Watches the rows of a table that names no arm, for a column that shows them to be of several."""

    def __init__(self) -> None:
        self._labels: dict[str, set[str]] = {}
        self._patterns: dict[str, set[str]] = {}  # without the row's seed and step, as in `runs/s1/step_50`

    def check(self, row: Mapping[str, Any], place: Place, where: str) -> None:
        for column, value in row.items():
            label = str(value or "")
            if plain_name(column) not in _LIKE_ARMS + _NAMES or not any(map(str.isalpha, label)):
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
    """Return the column that has the first of `names`, in any style."""
    plain = {plain_name(column): column for column in columns}
    return next((plain[name] for name in names if name in plain), None)


def name_column(row: Mapping[str, Any]) -> str | None:
    """Return the column of the runs' names. One that merely numbers them names no arm."""
    return column_called(_NAMES, (name for name, value in row.items() if any(map(str.isalpha, str(value)))))


def named_place(name: Any) -> Place:
    """Return the arm and seed in a run's name, such as `shaped_s2`."""
    text = " ".join(str(name or "").split())
    return run_place([text], text) if text else Place()


def unfinished(row: Mapping[str, Any]) -> State | None:
    """Return the state of the row's run, if it says that the run did not finish."""
    column = column_called(STATE_COLUMNS, row)
    said = str(row[column]).lower() if column else ""
    # A cause may follow, as in `failed (OOM)` and SLURM's `CANCELLED by 1000`.
    return _STATES.get(plain_name(said)) or _STATES.get(re.split(r"[ :(]", said)[0])
