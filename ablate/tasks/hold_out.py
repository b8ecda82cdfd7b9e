"""`task.hold_out`: one file serves for training and for evaluation."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import Field

from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.json_files import composed
from ablate.spec.schema import Number

Share = Annotated[Number, Field(ge=0, lt=1)]

NO_HELD_OUT_PART = (
    "task.data has no held-out part; set task.eval_data=FILE, or split it with task.hold_out=0.2"
)
NOTHING_TO_SPLIT = "task.hold_out splits a file of yours; set task.data=FILE"


def one_side(
    rows: Iterable[Row], question_of: Callable[[Row], Any], share: float, source: str, held_out: bool
) -> list[Row]:
    """A row's question decides its side, so copies of it stay together, and new rows move no old one."""
    side = [row for row in rows if _is_held_out(question_of(row), share) == held_out]
    if not side:
        fate = "held out" if held_out else "left for training"
        raise UserError(f"with task.hold_out={share:g}, no question of {source} is {fate}; change it")
    return side


def _is_held_out(question: Any, share: float) -> bool:
    """Two spellings of an accent are one question."""
    return derive_seed("hold out", composed(question)) < share * 2**32
