"""What all tasks do with rows: find a column or a row, and split a file by `task.hold_out`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ablate.spec.config import StrictTaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_id, is_missing, plain_name, with_plain_names
from ablate.spec.reader.json_files import composed
from ablate.spec.schema import Number
from ablate.tasks.data_cache import once
from ablate.tasks.episode import Prompt, RowNumber

NO_HELD_OUT_PART = (
    "task.data has no held-out part; set task.eval_data=FILE, or split it with task.hold_out=0.2"
)


class SplittingConfig(StrictTaskConfig):
    """The keys of a task that can hold out a share of `task.data`."""

    # The share of `task.data` that is kept out of training and used for evaluation.
    hold_out: Annotated[Number, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _has_data_to_split(self) -> Self:
        if self.hold_out and not self.data:
            raise ValueError("task.hold_out splits a file of yours; set task.data=FILE")
        return self


def as_task_row(row: Row, number: int) -> Row:
    """Return a file's row with `answer` beside `Answer`, None for NaN, and `number` if it has no id."""
    row = with_plain_names({name: None if is_missing(value) else value for name, value in row.items()})
    own = row.get("id")
    if own in (None, ""):
        return row | {"id": RowNumber(number)}
    return row if type(own) in (int, RowNumber) else row | {"id": as_id(own)}


def column(row: Row, name: str, key: str | None = None) -> str:
    """Return the row's own spelling of the column `name`. `key` is the setting that asked for it."""
    if name in row:
        return name
    for known in row:
        if plain_name(known) == plain_name(name):
            return known
    as_written = {plain_name(known): known for known in reversed(row) if known != "id"}
    hint = suggest(name, (known for known in row if known in as_written.values()))
    raise UserError(f"no column {name}; set {key}: {hint}" if key else f"no column {name}; {hint}")


def find_row(trace: Row, key: str, rows: Mapping[str, Row]) -> Row:
    """Return the row whose id is in the trace's column `key`."""
    name = str(trace[column(trace, key)])
    if name not in rows:
        raise UserError(f"no row has the id {name}; give the rows that were played as task.data=FILE")
    return rows[name]


def one_side(
    rows: Sequence[Row], question_of: Callable[[Row], Any], share: float, source: str, held_out: bool
) -> list[Row]:
    """Return the rows that are held out, or those that are left for training.

    A row's question decides its side, so copies of it stay together, and new rows move no old one.
    """
    questions = [question_of(row) for row in rows]
    # Composed, since two spellings of an accent are one question.
    draws = once(("hold out", questions), lambda: [derive_seed("hold out", composed(q)) for q in questions])
    side = [row for row, draw in zip(rows, draws, strict=True) if (draw < share * 2**32) == held_out]
    if not side:
        fate = "held out" if held_out else "left for training"
        raise UserError(f"with task.hold_out={share:g}, no question of {source} is {fate}; change it")
    return side


def count_system_messages(prompt: Prompt) -> int:
    return 0 if isinstance(prompt, str) else sum(message["role"] == "system" for message in prompt)
