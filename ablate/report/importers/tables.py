"""Tables of scores: tidy, with `metric` and `value` columns, or with a column for each metric."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from ablate.report.importers import CUT_ADVICE, File, Found, NotScores, Place
from ablate.report.importers.core.names import (
    STATE_COLUMNS,
    TABLES,
    OneArm,
    column_called,
    name_column,
    named_place,
    unfinished,
)
from ablate.report.importers.core.run_tables import is_table_of_runs, with_arms
from ablate.report.importers.logs import STEP_COLUMNS, is_log, read_history
from ablate.report.results import grouped
from ablate.scores.vocabulary import direction_of, is_training_score, split_of, words
from ablate.spec.errors import UserError
from ablate.spec.reader import ROW_SUFFIXES, Row, read_rows
from ablate.spec.reader.cells import BOOLEANS, Ambiguous, is_non_finite, number, plain_name, whole

Rows = Iterable[tuple[str, Row]]  # each with its file and line
Placed = tuple[str, Row, Place]

FALLBACK = True
_ROLES = {
    **{role: role for role in ("arm", "seed", "step", "dataset", "metric", "value")},
    "benchmark": "dataset",
    "global_step": "step",
}
_LIKE_DATASETS = ("task", "task_name", "dataset_name", "data_source", "eval_set", "test_set")
_LIKE_SEEDS = ("random_seed", "train_seed", "training_seed")
_LIKE_SPLITS = ("phase", "stage", "subset", "set", "partition")
_SUMMARIES = {"avg", "average", "mean", "overall", "total", "macro", "micro", "median", "std", "sd"}
_LAST_STEPS = {"final", "last", "latest", "end", "best", "-1"}
_LABELLED = re.compile(r"(?:seed|s|(?:global_)?step|checkpoint|ckpt)[ _=-]?(\d+)", re.IGNORECASE)
_CONDITION = re.compile(
    r"(n|num|eval|test)_(samples|examples|questions|problems)|(n_|num_)?(shots?|fewshot)|limit"
)
_DERIVED = {"n_complete"}
_STATISTICS = {"min", "max", "mean", "median", "best", "last", "final", "total"}


def claims(file: File) -> bool:
    """Whether it is a CSV or TSV file, or a file of rows in another format that the user picked."""
    return file.path.suffix.lower() in (ROW_SUFFIXES if file.named else TABLES)


def read(found: Found, file: File) -> None:
    path, place = file.path, file.place
    rows = iter(read_rows(path, {*_ROLES, *STEP_COLUMNS}, found.skipped))
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path}: has no rows")
    if is_table_of_runs(found, first[1]):
        rows = with_arms(found, path, chain([first], rows))
        first = next(rows)
    columns = list(first[1])
    roles = {_ROLES[plain_name(name)]: name for name in columns if plain_name(name) in _ROLES}
    if is_training_score(place.dataset or "") and any(map(split_of, columns)):
        place = replace(place, dataset=None)  # a `train.csv` whose columns name their own splits
    if column_called(STEP_COLUMNS, columns) and is_log(columns) and "arm" not in roles:
        return read_history(found, path, chain([first], rows), place)
    if not roles.keys() & {"arm", "seed", "step", "metric"}:
        raise NotScores(f"{path}: not a table of scores; it needs an arm, seed, step or metric column")
    if ("metric" in roles) != ("value" in roles):
        has, lacks = ("metric", "value") if "metric" in roles else ("value", "metric")
        raise NotScores(f"{path}: has a {has} column but no {lacks} column, and a tidy table needs both")
    per_seed = [name for name in columns if re.fullmatch(r"seed_?\d+", plain_name(name))]
    if len(per_seed) > 1 and "seed" not in roles:
        raise Ambiguous(
            f"{path}: {per_seed[0]} and {per_seed[1]} are columns, and nothing names their metric; give each "
            "seed a row, under the columns arm, seed and the metric's name"
        )
    styled = not any(name.islower() for name in roles.values())
    roles = _further_roles(roles, first[1]) | roles
    taken = [*roles.values(), column_called(STATE_COLUMNS, columns)]
    others = [name for name in columns if name not in taken]
    rows = chain([first], rows)
    if file.cut and columns[-1].lower() not in _DERIVED:
        rows = _without_last_cell(found, rows, columns[-1])
    placed = _placed(found, rows, roles, place)
    if "metric" in roles:
        stated = column_called(("higher_is_better", "lower_is_better"), others)
        found.skipped += [f"{path}: the column {name}" for name in others if name != stated]
        return _read_tidy(found, placed, roles, stated)
    names = _spellings([name for name in others if name.lower() not in _DERIVED], styled)
    scores = [name for name in names if found.is_score(name)]
    meanings = _score_columns(scores, split=not roles.keys() & {"dataset", "split"})
    return _read_wide(found, placed, {names[name]: meaning for name, meaning in meanings.items()})


def _further_roles(roles: dict[str, str], row: Row) -> dict[str, str]:
    """Return the columns that have a role under another name, as `task` and `random_seed` do."""
    further = {
        "step": column_called(STEP_COLUMNS, row),
        "seed": column_called(_LIKE_SEEDS, row),
        "split": column_called(["split"], row),
    }
    # A column such as `phase` tells the split, unless the scores' names do.
    if not further["split"] and not any(split_of(name) and direction_of(name) for name in row):
        splits = (name for name, value in row.items() if len(words(_label(value))) == 1)
        further["split"] = column_called(_LIKE_SPLITS, (n for n in splits if split_of(_label(row[n]))))
    if not ("arm" in roles or further["step"]):  # a row is a run
        further["run"] = name_column(row)
    if "arm" in roles or further.get("run") or "seed" not in roles:  # or else the tasks may be the arms
        texts = (name for name, value in row.items() if any(map(str.isalpha, _label(value))))
        further["dataset"] = column_called(_LIKE_DATASETS, texts)
    return {role: name for role, name in further.items() if name}


def _without_last_cell(found: Found, rows: Rows, column: str) -> Iterator[tuple[str, Row]]:
    """Yield the rows of a file that seems cut, without the cell that the cut may have changed."""
    last = None
    try:
        for row in rows:
            yield from [last] if last else []
            last = row
    except UserError:  # the cut fell earlier in its line, so the row before is whole
        yield from [last] if last else []
        raise
    if last:
        found.add_damage(Place(), f"{last[0]}: {CUT_ADVICE}")
        yield last[0], last[1] | {column: None}


def _placed(found: Found, rows: Rows, roles: dict[str, str], place: Place) -> Iterator[Placed]:
    """Yield the rows of finished runs with their places. A fault is raised after the rows before it."""
    placed, fault = [], None
    one_arm = OneArm()
    try:
        for where, row in rows:
            at = _place_of(found, where, row, roles, place)
            if at:
                if not roles.keys() & {"arm", "run"}:
                    one_arm.check(row, at, where)
                placed.append((where, row, at))
    except UserError as error:
        fault = error
    for where, row, at in _without_blanks(found, placed):
        state, kept = unfinished(row), conditions(row, with_epoch=at.step is None)
        if state:
            found.add_unfinished(at, state, where)
        else:
            if kept:
                found.cell(at).settings |= kept
            yield where, row, at
    if fault:
        raise fault


def _place_of(found: Found, where: str, row: Row, roles: dict[str, str], place: Place) -> Place | None:
    """Return whose scores a row holds. A row without a place is noted, as damage if scores are lost."""
    cells = {role: row.get(name) for role, name in roles.items()}
    if all(_label(value).lower() == name.lower() for name, value in row.items()):
        return None  # the header again, where tables were joined
    has_no_seed = "seed" in cells and not _label(cells["seed"])  # with one, an arm may well be called `mean`
    if any(
        _is_summary(cells.get(role)) for role in ("dataset", "seed", "step", "arm" if has_no_seed else "")
    ):
        found.skipped.append(f"{where}: an average, which is computed again")
        return None
    for role in ("arm", "dataset"):
        if role in cells and not _label(cells[role]):
            found.add_damage(Place(), f"{where}: names no {role}")
            return None
    if _label(cells.get("step")).lower() in _LAST_STEPS:
        raise Ambiguous(f"{where}: the step is {cells['step']}; write its number, or remove the column")
    try:
        seed = whole(_unlabelled(cells.get("seed")), f"{where}, column seed")
        step = whole(_unlabelled(cells.get("step")), f"{where}, column step")
    except UserError as error:
        found.add_damage(Place(), str(error))
        return None
    if step is None and "step" in roles and "arm" not in roles:
        found.skipped.append(f"{where}: names no step")
        return None
    arm, dataset = (_label(cells.get(role)) or None for role in ("arm", "dataset"))
    split = _label(cells.get("split"))
    if split and dataset is None:
        dataset = split if place.dataset in (None, split) else f"{place.dataset}_{split}"
    elif split:
        dataset = with_split(dataset, split)
    return Place(arm, seed, step, dataset).over(named_place(cells.get("run"))).over(place)


def _without_blanks(found: Found, placed: list[Placed]) -> Iterator[Placed]:
    """Settle blank seeds and steps. A blank is 0 only where no row of its arm or run has a number there."""
    seeds = grouped(dict.fromkeys((at.arm, at.seed) for _, _, at in placed if at.seed is not None))
    trained = {(at.arm, at.seed) for _, _, at in placed if at.step}
    for where, row, at in placed:
        if at.seed is None and at.arm in seeds and at.step == 0:  # the start policy of all its seeds
            yield from ((where, row, replace(at, seed=seed)) for seed in seeds[at.arm])
        elif at.seed is None and at.arm in seeds:
            found.add_damage(Place(), f"{where}: names no seed, though other rows of {at.arm} do")
        elif at.step is None and (at.arm, at.seed) in trained:
            raise Ambiguous(f"{where}: names no step, though other rows of its run do; write its number")
        else:
            yield where, row, at


def with_split(dataset: str | None, split: str) -> str | None:
    """Return the benchmark's name, marked if `split` is for training or choosing."""
    if split_of(split) not in ("train", "dev") or split_of(dataset or "") == split_of(split):
        return dataset
    return f"{dataset}_{split}" if dataset else split


def conditions(row: Row, with_epoch: bool = True) -> dict[str, Any]:
    """Return what a row says of how its scores were measured. The report warns where arms differ."""
    found = {}
    for name, value in row.items():
        plain = plain_name(name)
        if _CONDITION.fullmatch(plain) or (with_epoch and plain == "epoch"):
            with suppress(UserError, Ambiguous):
                figure = number(value, name)
                if figure is not None:
                    is_whole = figure.is_integer() or plain == "epoch"  # trainers log 2.99 for 3
                    found[plain] = round(figure) if is_whole else figure
    return found


def _is_summary(value: Any) -> bool:
    """Whether a cell marks its row as made from the others, as `Avg.` and `macro avg` do."""
    found = words(_label(value))
    return bool(found) and _SUMMARIES.issuperset(found) and not {"macro", "micro"}.issuperset(found)


def _unlabelled(value: Any) -> Any:
    """Return `1` for `seed1`, and `50` for `checkpoint-50`."""
    match = _LABELLED.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else value


def _read_tidy(found: Found, rows: Iterable[Placed], roles: dict[str, str], stated: str | None) -> None:
    """Read a score from each row. The column `stated` tells whether higher, or lower, is better."""
    for where, row, place in rows:
        metric, value = _label(row.get(roles["metric"])), None
        if not metric:
            found.skipped.append(f"{where}: names no metric")
        elif found.is_score(metric):
            try:
                value = _finite(row.get(roles["value"]), where)
            except UserError as error:
                found.skipped.append(str(error))
            found.add_score(place, metric, value, where)
            holds = BOOLEANS.get(_label(row.get(stated)).lower()) if stated else None
            if stated and holds is not None:
                is_higher = holds == plain_name(stated).startswith("higher")
                found.directions[metric] = "higher" if is_higher else "lower"


def _read_wide(found: Found, rows: Iterable[Placed], columns: dict[str, tuple[str | None, str]]) -> None:
    unread: dict[str, list[str]] = {name: [] for name in columns}
    garbled: dict[str, str] = {}  # scores such as `0.6 ± 0.1`, whose loss every report must name
    count = 0
    try:
        for where, row, place in rows:
            count += 1
            for name, (dataset, metric) in columns.items():
                try:
                    value = _finite(row.get(name), f"{where}, column {name}")
                except UserError as error:
                    unread[name].append(str(error))
                    if direction_of(name) and re.match(r"\W*\d", _label(row.get(name))):
                        garbled.setdefault(name, str(error))
                    value = None
                found.add_score(replace(place, dataset=dataset or place.dataset), metric, value, where)
    finally:
        found.damage += garbled.values()
        for errors in unread.values():  # a column of text is named once
            found.skipped += errors[:1] if len(errors) == count else errors


def _spellings(columns: list[str], styled: bool) -> dict[str, str]:
    """Return the columns by name, without capitals that are only the header's style, as in `Nq Em`."""
    kept = {_label(name).replace(" ", "_"): name for name in columns}
    lowered = {label.lower() if styled or " " in name else label: name for label, name in kept.items()}
    return lowered if len(lowered) == len(kept) else kept


def _score_columns(names: list[str], split: bool) -> dict[str, tuple[str | None, str]]:
    """Return each column's benchmark and metric. Names are split only if all are `<dataset>_<metric>`."""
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


def _finite(value: Any, where: str) -> float | None:
    """Read a score. NaN is how pandas spells a gap, but infinity was computed, and is refused."""
    if is_non_finite(value) and "inf" in str(value).lower():
        raise UserError(f"{where}: {value} is not a score, and counts as missing")
    return number(value, where)


def _label(value: Any) -> str:
    """Return a cell as a name, so that names that look the same are the same."""
    return "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split())
