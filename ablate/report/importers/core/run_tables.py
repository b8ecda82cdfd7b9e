"""The arms of W&B's table of runs, whose names may be generated or all alike. Its config then tells them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ablate.report.importers import Found, Place
from ablate.report.importers.core.names import column_called, named_place, unfinished
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.scores.vocabulary import bookkeeping, direction_of, words
from ablate.spec.errors import UserError, suggest
from ablate.spec.reader import Row
from ablate.spec.reader.cells import Ambiguous, number, plain_name

_NAMES = ("run_name", "name", "display_name")
_SIGNS = {"state", "created", "runtime", "sweep"}
_OWN_COLUMNS = _SIGNS | {
    "name",
    "notes",
    "user",
    "tags",
    "id",
    "updated",
    "end_time",
    "description",
    "commit",
}
# These place a score within a run, so rows that differ in them may be of one run.
_WITHIN_RUN = {"step", "global_step", "epoch", "dataset", "benchmark", "task", "split"}
_OF_ONE_RUN = re.compile(
    r"(.*_)?(seed|id|dir|folder|host|hostname|port|rank|date|time|timestamp|runtime|flos|github)"
    r"|(.*_)?(run|experiment|exp|job)_name|(.*_)?(output|save|log|resume)_(.*_)?(path|file|checkpoint)"
)
_GENERATED = re.compile(r"[a-z]+-(?!seed-)[a-z]+-(\d+)")  # such as `sunny-wave-12`
_LOGGED = {"reward", "kl", "entropy", "score"}
_MEASURED = ("a spread", "a date or a timing", "a trainer's diagnostic")
_MOST_DIGITS = 4  # that somebody types into a config; a measured number has more


def is_table_of_runs(found: Found, row: Row) -> bool:
    columns = set(map(plain_name, row))
    is_of_wandb = bool(found.arms_by) or len(columns & _SIGNS) > 1
    is_tidy = "arm" in columns or {"metric", "value"} <= columns
    return is_of_wandb and not columns.isdisjoint(_NAMES) and not is_tidy


def with_arms(found: Found, path: Path, rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Yield the rows, each named for its arm. A fault is raised after the rows before it."""
    found.has_table_of_runs = True
    written: dict[str, Row] = {}
    fault = None
    try:
        for where, row in rows:
            written[where] = row
    except UserError as error:
        fault = error
    # TRL's config has a `run_name` beside W&B's `Name`, and it may be blank.
    names = [key for name in _NAMES if (key := column_called([name], next(iter(written.values()))))]
    column = max(names, key=lambda key: sum(bool(_text(row.get(key))) for row in written.values()))
    # A spreadsheet writes the seconds of `Runtime` as `1,901`, which would stop the import.
    unused = {"runtime", *_NAMES} - set(map(plain_name, [column, *found.wanted]))
    table = {}
    for where, row in written.items():
        if _text(row.get(column)):
            table[where] = {key: value for key, value in row.items() if plain_name(key) not in unused}
        else:
            found.add_damage(Place(), f"{where}: names no run")
    if not table:
        raise fault or UserError(f"{path}: names no run")
    _name_seed_column(list(table.values()))
    _name_arms(found, path, table, column)
    yield from table.items()
    if fault:
        raise fault


def _name_seed_column(rows: list[Row]) -> None:
    """Make a key such as verl's `data.seed` the seed, if it is the only one that differs."""
    seeds = [key for key in rows[0] if words(key)[-1:] == ["seed"] and len(_values(rows, key)) > 1]
    if len(seeds) == 1 and plain_name(seeds[0]) != "seed":
        name = column_called(["seed"], rows[0]) or "seed"
        for row in rows:
            row[name] = row.pop(seeds[0], None)


def _name_arms(found: Found, path: Path, table: dict[str, Row], column: str) -> None:
    rows = list(table.values())
    finished = [row for row in rows if not unfinished(row)] or rows
    keys = _chosen_keys(found, path, rows[0]) or [key for key in rows[0] if _is_setting(key, finished)]
    generated = _are_generated([_text(row.get(column)) for row in rows])
    runs = {(named_place(row.get(column)), *_own_place(row)) for row in finished}
    if not (keys and (found.arms_by or generated or len(runs) < len(finished))):
        _note_mixed_arms(found, path, finished, column, keys)
        if generated and len(rows) > 1:
            found.notes.append(
                f"{path}: no config key seems to differ, so each run is an arm; see --arms_by."
            )
        return
    names = [named_place(row.get(column)) for row in rows]
    keeps_names = not (found.arms_by or generated) and len({name.arm for name in names}) > 1
    shown = keys if found.arms_by else _telling(finished, keys)
    seed_column = column_called(["seed"], rows[0])
    for row, name in zip(rows, names, strict=True):
        parts = [f"{key}={_text(row.get(key)) or 'none'}" for key in shown]
        row[column] = ",".join([str(name.arm), *parts] if keeps_names else parts)
        if name.seed is not None and not seed_column:
            row["seed"] = name.seed
        for key in keys:
            row.pop(key, None)
    found.notes.append(
        f"{path}: the arms are told apart by {listed(keys)}. Choose other keys with --arms_by."
    )
    _settle_seeds(found, path, table, column)


def _chosen_keys(found: Found, path: Path, row: Row) -> list[str]:
    keys = []
    for wanted in found.arms_by:
        key = column_called([plain_name(wanted)], row)
        if key is None:
            raise Ambiguous(f"--arms_by {wanted}: {path} has no such column; {suggest(wanted, list(row))}")
        keys.append(key)
    return keys


def _is_setting(key: str, rows: list[Row]) -> bool:
    """Whether a column is a config key that differs. The export does not tell config from results."""
    is_own = plain_name(key) in _OWN_COLUMNS | _WITHIN_RUN or key.startswith("_")
    values = _values(rows, key)
    if is_own or "/" in key or _OF_ONE_RUN.fullmatch("_".join(words(key))) or len(values) < 2:
        return False
    seed_column = column_called(["seed"], rows[0])
    if seed_column and len(values) == len(rows) > len(_values(rows, seed_column)) > 1:
        return False  # the seeds of an arm would share it
    figures = [_figure(value) for value in values if value]
    if None in figures or bookkeeping(key) == "a setting":
        return True
    is_typed = all(float(f"{figure:.{_MOST_DIGITS}g}") == figure for figure in figures)
    is_logged = direction_of(key) or _LOGGED.intersection(words(key)[-1:]) or bookkeeping(key) in _MEASURED
    return is_typed and len(values) < len(rows) and not is_logged


def _are_generated(names: list[str]) -> bool:
    """Whether W&B made up most of the names. It numbers the runs of a project, so no number repeats."""
    numbers = [match[1] for name in names if (match := _GENERATED.fullmatch(name))]
    return len(set(numbers)) == len(numbers) > len(names) / 2


def _telling(rows: list[Row], keys: list[str]) -> list[str]:
    """Return the keys without those that only follow from the ones before, to keep the names short."""
    kept: list[str] = []
    for key in keys:
        if len(_combinations(rows, [*kept, key])) > len(_combinations(rows, kept)):
            kept.append(key)
    return kept


def _settle_seeds(found: Found, path: Path, table: dict[str, Row], column: str) -> None:
    """Number the runs of each arm, where the table gives no seed."""
    if any(_text(row.get(column_called(["seed"], row) or "")) for row in table.values()):
        for where, row in table.items():
            if not column_called(["seed"], row):
                raise Ambiguous(f"{where}: names no seed, though other runs do; add a column called seed")
        return
    seen: Counter[tuple[str, ...]] = Counter()
    for row in table.values():
        run = (row[column], *_own_place(row))
        row[column_called(["seed"], row) or "seed"] = seen[run]
        seen[run] += 1
    if max(seen.values()) > 1:
        found.notes.append(f"{path}: has no seeds, so the runs of each arm are numbered from 0.")


def _note_mixed_arms(found: Found, path: Path, rows: list[Row], column: str, keys: list[str]) -> None:
    for arm, runs in grouped((named_place(row.get(column)).arm, row) for row in rows).items():
        differing = [key for key in keys if len(_values(runs, key)) > 1]
        if differing:
            cause = f"the runs named {arm} are one arm, but differ in {listed(differing)}"
            found.notes.append(f"{path}: {cause}. To tell them apart, give --arms_by.")


def _own_place(row: Row) -> list[str]:
    """Return the row's seed, and what else tells it from other rows of its name."""
    return [_text(value) for key, value in row.items() if plain_name(key) in {"seed", *_WITHIN_RUN}]


def _combinations(rows: list[Row], keys: list[str]) -> set[tuple[str, ...]]:
    return {tuple(_text(row.get(key)) for key in keys) for row in rows}


def _values(rows: list[Row], key: str) -> set[str]:
    return {_text(row.get(key)) for row in rows}


def _figure(text: str) -> float | None:
    try:
        return number(text, "")
    except (UserError, Ambiguous):
        return None


def _text(value: object) -> str:
    """Return a cell in one spelling, since a spreadsheet saves `0.000001` as `1,00E-06`."""
    text = "" if value is None or value == "-" else str(value)
    figure = _figure(text)
    if figure is not None:
        return f"{figure:.15g}"
    return text.lower() if text.lower() in ("true", "false") else text
