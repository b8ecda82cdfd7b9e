"""The lines that the doctor prints: one for each check."""

from collections.abc import Callable, Iterable
from typing import Literal

from pydantic import BaseModel

from ablate.spec.errors import one_line

Status = Literal["skip", "ok", "warn", "FAIL"]
Verdict = tuple[Status, str]
NOT_REACHED = "not checked, since no job reached this stage"
_BY_WEIGHT: list[Status] = ["skip", "ok", "warn", "FAIL"]


class Line(BaseModel):
    name: str
    status: Status
    text: str  # what was found, and after a semicolon the fix
    host: str | None = None  # where a job found it


def line_of(name: str, check: Callable[[], Verdict], host: str | None = None) -> Line:
    """Run a check. One that raises has failed, and does not stop the others."""
    try:
        status, text = check()
    except Exception as error:
        status, text = "FAIL", one_line(error)
    return Line(name=name, status=status, text=text, host=host)


def worst(lines: Iterable[Line], name: str) -> Line:
    """Return the first of the worst lines of this name, with its host if it is a complaint."""
    found = [line for line in lines if line.name == name]
    if not found:
        return Line(name=name, status="skip", text=NOT_REACHED)
    line = max(found, key=lambda line: _BY_WEIGHT.index(line.status))
    if line.host and line.status in ("warn", "FAIL"):
        return line.model_copy(update={"text": f"on {line.host}: {line.text}"})
    return line
