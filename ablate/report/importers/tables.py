"""Tables of scores: tidy, with `metric` and `value` columns, or with a column for each metric."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ablate.report.importers.endings import ADVICE
from ablate.report.importers.found import Found
from ablate.report.importers.logs import STEP_COLUMNS, is_log, read_history
from ablate.report.importers.names import Place
from ablate.report.importers.run_columns import OneArm, column_called, name_column, named_place, unfinished
from ablate.report.vocabulary import direction_of, is_training_score
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.spec.reader.cells import plain_name
from ablate.spec.reader.numbers import is_non_finite, number, whole

Rows = Iterable[tuple[str, dict[str, Any]]]

_ROLES = {
    **{role: role for role in ("arm", "seed", "step", "dataset", "metric", "value")},
    "benchmark": "dataset",
    "global_step": "step",
}
_AVERAGES = {"avg", "average", "mean"}
_DERIVED = {"n_complete"}
_STATISTICS = {"min", "max", "mean", "median", "best", "last", "final", "total"}


class NotScores(UserError):
    """The file is whole, but of another kind."""


def read_table(found: Found, path: Path, place: Place, cut: bool = False) -> None:
    """If the file seems `cut`, its last cell is not trusted."""
    rows = iter(read_rows(path, {*_ROLES, *STEP_COLUMNS}, found.skipped))
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path}: has no rows")
    columns = list(first[1])
    roles = {_ROLES[plain_name(name)]: name for name in columns if plain_name(name) in _ROLES}
    step = column_called(STEP_COLUMNS, columns)
    if step and is_log(columns) and "arm" not in roles:
        return read_history(found, path, chain([first], rows), place)
    if not roles.keys() & {"arm", "seed", "step", "metric"}:
        raise NotScores(f"{path}: not a table of scores; it needs an arm, seed, step or metric column")
    if ("metric" in roles) != ("value" in roles):
        has, lacks = ("metric", "value") if "metric" in roles else ("value", "metric")
        raise NotScores(f"{path}: has a {has} column but no {lacks} column, and a tidy table needs both")
    further = {"step": step, "split": column_called(["split"], columns)}
    if not ("arm" in roles or step):  # a row is a run
        further |= {"run": name_column(first[1])}
    styled = not any(name.islower() for name in roles.values())
    roles = {role: name for role, name in further.items() if name} | roles
    others = [name for name in columns if name not in roles.values()]
    rows = chain([first], rows)
    if cut and columns[-1].lower() not in _DERIVED:
        rows = _without_last_cell(found, rows, columns[-1])
    placed = _placed(found, rows, roles, place)
    if "metric" not in roles:
        names = _spellings([name for name in others if name.lower() not in _DERIVED], styled)
        scores = [name for name in names if found.is_score(name)]
        meanings = _score_columns(scores, split=not roles.keys() & {"dataset", "split"})
        return _read_wide(found, placed, {names[name]: meaning for name, meaning in meanings.items()})
    found.skipped += [f"{path}: the column {name}" for name in others]
    for where, row, at in placed:
        metric = _label(row.get(roles["metric"]))
        if not metric:
            found.skipped.append(f"{where}: names no metric")
        elif found.is_score(metric):
            found.add_score(at, metric, _score(found, row.get(roles["value"]), where), where)
    return None


def _without_last_cell(found: Found, rows: Rows, column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    last = None
    try:
        for row in rows:
            yield from [last] if last else []
            last = row
    except UserError:  # the cut fell earlier in its line, so the row before is whole
        yield from [last] if last else []
        raise
    if last:
        found.add_damage(Place(), f"{last[0]}: {ADVICE}")
        yield last[0], last[1] | {column: None}


def _placed(
    found: Found, rows: Rows, roles: dict[str, str], place: Place
) -> Iterator[tuple[str, dict[str, Any], Place]]:
    one_arm = OneArm()
    for where, row in rows:
        cells = {role: row.get(name) for role, name in roles.items()}
        if all(_label(value).lower() == name.lower() for name, value in row.items()):
            continue  # the header again, where tables were joined
        if blank := next(
            (role for role in ("arm", "dataset") if role in cells and not _label(cells[role])), None
        ):
            found.skipped.append(f"{where}: names no {blank}")
            continue
        if _label(cells.get("dataset")).lower() in _AVERAGES:
            found.skipped.append(f"{where}: an average, which is computed again")
            continue
        try:
            seed, step = (whole(cells.get(role), f"{where}, column {role}") for role in ("seed", "step"))
        except UserError as error:
            found.skipped.append(str(error))
            continue
        if step is None and "step" in roles and "arm" not in roles:
            found.skipped.append(f"{where}: names no step")
            continue
        arm, dataset = (_label(cells.get(role)) or None for role in ("arm", "dataset"))
        split = _label(cells.get("split"))
        if split and (dataset is None or is_training_score(split)):
            dataset = "_".join(filter(None, [dataset or place.dataset, split]))
        at = Place(arm, seed, step, dataset).over(named_place(cells.get("run"))).over(place)
        if not roles.keys() & {"arm", "run"}:
            one_arm.check(row, at, where)
        if state := unfinished(row):
            found.add_unfinished(at, state, where)
        else:
            yield where, row, at


def _read_wide(
    found: Found,
    rows: Iterable[tuple[str, dict[str, Any], Place]],
    columns: dict[str, tuple[str | None, str]],
) -> None:
    unread: dict[str, list[str]] = {name: [] for name in columns}
    count = 0
    try:
        for where, row, place in rows:
            count += 1
            for name, (dataset, metric) in columns.items():
                try:
                    value = _finite(row.get(name), f"{where}, column {name}")
                except UserError as error:
                    unread[name].append(str(error))
                    value = None
                found.add_score(replace(place, dataset=dataset or place.dataset), metric, value, where)
    finally:
        for errors in unread.values():  # a column of text is named once
            found.skipped += errors[:1] if len(errors) == count else errors


def _spellings(columns: list[str], styled: bool) -> dict[str, str]:
    """Columns by name. Capitals are dropped where they are the header's style, as in `Seed` or `Nq Em`."""
    kept = {_label(name).replace(" ", "_"): name for name in columns}
    lowered = {label.lower() if styled or " " in name else label: name for label, name in kept.items()}
    return lowered if len(lowered) == len(kept) else kept


def _score_columns(names: list[str], split: bool) -> dict[str, tuple[str | None, str]]:
    """Each column's benchmark and metric. Names are split only where all are `<dataset>_<metric>`."""
    averaged = sorted((name[4:] for name in names if name.lower().startswith("avg_")), key=len, reverse=True)
    scores = [name for name in names if not name.lower().startswith("avg_")]
    suffix = re.compile(rf"(.+?)_({'|'.join([*map(re.escape, averaged), '(?!)'])})", re.IGNORECASE)
    matches = {name: suffix.fullmatch(name) or re.fullmatch(r"(.+)_([^_]+)", name) for name in scores}
    pairs: dict[str, tuple[str | None, str]] = {name: (m[1], m[2]) for name, m in matches.items() if m}
    datasets, metrics = ({str(pair[i]) for pair in pairs.values()} for i in (0, 1))
    announced = bool(averaged) and {name.lower() for name in averaged} <= {name.lower() for name in metrics}
    full_grid = min(len(datasets), len(metrics)) > 1 and len(pairs) == len(datasets) * len(metrics)
    # `pass_1` and `maj_8` make a grid too, and `avg_tries` may stand beside `max_tries`.
    plausible = not any(map(str.isdigit, metrics)) and not _STATISTICS & {*datasets, *metrics}
    grid_of_scores = full_grid and len(pairs) == len(scores) and any(map(direction_of, metrics))
    if split and plausible and (announced or grid_of_scores):
        return {name: pairs.get(name, (None, name)) for name in scores}
    return {name: (None, name) for name in names}


def _score(found: Found, value: Any, where: str) -> float | None:
    try:
        return _finite(value, where)
    except UserError as error:
        found.skipped.append(str(error))
        return None


def _finite(value: Any, where: str) -> float | None:
    """NaN is how pandas spells a gap, but infinity was computed."""
    if is_non_finite(value) and "inf" in str(value).lower():
        raise UserError(f"{where}: {value} is no score, and counts as missing")
    return number(value, where)


def _label(value: Any) -> str:
    """Names that look the same are the same."""
    return "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split())
