"""Training logs: TRL's `trainer_state.json`, and W&B exports of TRL and verl runs."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.report.importers import File, Found, Place
from ablate.report.importers.core import names
from ablate.scores.vocabulary import direction_of, may_be_unwanted
from ablate.spec.errors import UserError
from ablate.spec.reader import read_json, read_text
from ablate.spec.reader.cells import Ambiguous, is_non_finite, number, plain_name, whole

# The trainer's own count comes first: W&B's `_step` counts its calls.
STEP_COLUMNS = ("train/global_step", "training/global_step", "global_step", "step", "_step")

_OUR_NAMES = {
    "reward": "reward_mean",
    "critic/rewards/mean": "reward_mean",
    "completion_length": "completions/mean_length",
    "response_length/mean": "completions/mean_length",
    "response_length/clip_ratio": "completions/clipped_ratio",
    "actor/kl_loss": "kl",
    "actor/grad_norm": "grad_norm",
    "actor/entropy": "entropy",
    "actor/lr": "learning_rate",
    "actor/loss": "loss",
}
_ONLY_IN_LOGS = re.compile(
    r"_step|(train|training|critic|actor|completions)/.+|grad_norm|learning_rate|(frac_)?reward_(zero_)?std",
    re.IGNORECASE,
)
_COMPONENT = re.compile(r"(eval[/_]|val/)rewards/(?P<metric>[^/]+)(/mean)?")
_DPO_REWARDS = ("chosen", "rejected", "margins")  # named like components, and on each run's own scale
_HELD_OUT = [
    re.compile(r"val/(?P<metric>test_score)/(?P<dataset>.+)"),
    re.compile(r"val-core/(?P<dataset>.+)/(?P<metric>[^/]+/(mean@\d+|\w+@\d+/mean))"),
    _COMPONENT,
    re.compile(r"(eval[/_]|val/)(?P<metric>.+)"),
    re.compile(r"(?P<metric>(test[/_]|val_|(valid|validation|dev)[/_]).+)"),  # they stay apart by their names
]
_NO_SCORE = re.compile(
    r"runtime|.*_per_second|num_tokens|loss|.*/(std|min|max)|(completions|clip_ratio|sampling)/.*"
)


def claims(file: File) -> bool:
    is_json = file.named and file.path.suffix.lower() == ".json"
    return file.path.name == names.TRAINER_STATE or (is_json and '"log_history"' in read_text(file.path))


def read(found: Found, file: File) -> None:
    path, place = file.path, file.place
    match read_json(path):
        case {"log_history": [*entries]} as state if all(isinstance(entry, dict) for entry in entries):
            _add_rows(found, ((f"{path}: entry {i}", entry) for i, entry in enumerate(entries, 1)), place, {})
            ended = _reached_end(state)
            if entries and ended is not None:
                run = found.run(place)
                run.reached_end = run.reached_end or ended  # each checkpoint has a state of its own
        case _:
            raise UserError(f"{path}: has no log_history")


def _reached_end(state: Any) -> bool | None:
    """Whether training ran to its end, or was stopped on purpose. None if the state does not tell."""
    match state:
        case {"stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": True}}}}:
            return True
        case {"log_history": [*_, {"train_runtime": _}]}:
            return True
        case {"global_step": int(step), "max_steps": int(planned)} if planned > 0:
            return step >= planned
    return None


def is_log(columns: list[str]) -> bool:
    """Whether a table's columns are those of a training log. `tables.py` hands it over if so."""
    may_be_chart = not names.column_called(("name", "run_name", "seed"), columns)
    return any(
        _ONLY_IN_LOGS.fullmatch(plain_name(name.rpartition(" - ")[2])) or (may_be_chart and " - " in name)
        for name in columns
    )


def read_history(found: Found, path: Path, rows: Iterable[tuple[str, dict[str, Any]]], place: Place) -> None:
    charted: dict[str, None] = {}
    repeated = _add_rows(found, rows, place, charted)
    for label in charted:
        run = names.named_place(_group_name(label))
        if (run.arm, run.seed or 0) not in found.runs:  # it may have crashed before its first evaluation
            found.add_damage(Place(), f"{path}: the run {label} has no value")
    if repeated:
        found.notes.append(f"{path}: {repeated:,} rows repeat a step; the last of each counts.")


def _add_rows(
    found: Found, rows: Iterable[tuple[str, dict[str, Any]]], place: Place, charted: dict[str, None]
) -> int:
    """Add a log's rows. Return how many overwrote an earlier one, as those after a resume do.

    The runs that a chart's columns name are noted in `charted`.
    """
    repeated = 0
    unread: dict[str, str] = {}
    one_arm = names.OneArm()
    for where, row in rows:
        column, seed_column = names.column_called(STEP_COLUMNS, row), names.column_called(["seed"], row)
        run_column = names.name_column(row)
        labels = (seed_column, run_column, names.column_called(["state"], row))
        try:
            seed = whole(row[seed_column], f"{where}, column {seed_column}") if seed_column else None
            step = whole(row[column], f"{where}, column {column}") if column else None
        except UserError as error:
            found.skipped.append(str(error))
            continue
        own = Place(seed=seed).over(names.named_place(row[run_column] if run_column else None)).over(place)
        state = names.unfinished(row) if run_column or seed_column else None
        if state:
            found.add_unfinished(own, state, where)
            continue
        if step is None:
            found.skipped.append(f"{where}: has no step")
            continue
        if not run_column:
            one_arm.check(row, replace(own, step=step), where)
        overwrote = False
        for name, cell in row.items():
            is_of_wandb = name.rpartition(" - ")[2].startswith("_") or name.upper().endswith(
                ("__MIN", "__MAX")
            )
            if plain_name(name) in STEP_COLUMNS or name in labels or is_of_wandb:
                continue
            # A chart's export has `RUN - KEY` for each run.
            run, _, key = ("", "", name) if run_column or seed_column else name.rpartition(" - ")
            if run:
                charted[run] = None
            try:
                value = number(cell, f"{where}, column {name}")
            except UserError as error:
                is_score = direction_of(key) and any(pattern.fullmatch(key) for pattern in _HELD_OUT)
                if is_score and name not in unread:
                    found.damage.append(str(error))
                unread.setdefault(name, str(error))
                continue
            if value is not None or is_non_finite(cell):
                owner = names.named_place(_group_name(run)) if run else own
                if owner.arm and row.get(f"{name}__MIN") != row.get(f"{name}__MAX"):
                    found.means.add(owner.arm)
                overwrote |= _add(found, owner, step, key, math.nan if value is None else value)
        # In a table of runs, a second row for a step is another run and no resume.
        if overwrote and (names.column_called(["state", "created"], row) or (seed_column and not run_column)):
            raise Ambiguous(
                f"{where}: this run has the arm, seed and step of an earlier row; "
                "tell them apart with the columns arm and seed, or name the runs like ARM_s1"
            )
        repeated += overwrote
    found.skipped += unread.values()
    return repeated


def _group_name(label: str) -> str:
    """Return `plain` for a chart's `Group: plain`, and `beta=0.1,seed=1` for `beta: 0.1, seed: 1`."""
    label = re.sub(r"(?i)^(group|name): ", "", label)
    return label.replace(": ", "=").replace(", ", ",") if re.match(r"[\w.]+: ", label) else label


def _add(found: Found, place: Place, step: int, key: str, value: float) -> bool:
    """Add a logged number as a held-out score or to the training log. Return whether it replaced one."""
    if not key[:1].islower():  # a header in capitals, or in title case
        key = plain_name(key)
    match = next(filter(None, (pattern.fullmatch(key) for pattern in _HELD_OUT)), None)
    if match:
        key = match["metric"]
        if _NO_SCORE.fullmatch(key) or not found.is_score(key):
            return False
        if match.re is _COMPONENT and key not in _DPO_REWARDS and not may_be_unwanted(key):
            found.directions[key] = "higher"
        dataset = match.groupdict().get("dataset") or place.dataset
        record = found.cell(replace(place, step=step, dataset=dataset)).metrics
    else:
        key = key.removeprefix("train/")
        is_component = re.fullmatch(r"rewards/[^/]+", key)
        key = f"{key}/mean" if is_component else _OUR_NAMES.get(key.lower().replace(" ", "_"), key)
        record = found.run(place).training.setdefault(step, {})
    overwrote = key in record
    record[key] = value
    return overwrote
