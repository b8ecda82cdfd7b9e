"""The shape of task rows and traces in users' files."""

import json
from typing import Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from ablate.spec.reader import Row
from ablate.spec.schema import Count, validate


class _SetupCall(BaseModel):
    name: str
    args: dict[str, Any] | None = None


class _TaskRow(BaseModel):
    task: str = Field(min_length=1)
    expected_tools: list[str]
    expected_tool_args: list[dict[str, Any] | None] | None = None
    setup: list[_SetupCall] | None = None
    max_iterations: Count | None = None

    @field_validator("expected_tools", "expected_tool_args", "setup", "max_iterations", mode="before")
    @classmethod
    def _from_cell(cls, value: Any) -> Any:
        """A CSV cell holds a list as JSON, one tool as its name, and nothing as blank."""
        if not isinstance(value, str):
            return value
        text = value.strip()
        return [text] if text.isidentifier() and text != "null" else json.loads(text or "null")

    @model_validator(mode="after")
    def _parallel(self) -> Self:
        if self.expected_tool_args is not None and len(self.expected_tool_args) != len(self.expected_tools):
            raise ValueError("expected_tool_args needs an entry for each of expected_tools; null skips one")
        return self


class HistoryStep(BaseModel):
    thought: str = ""
    action: str = ""
    observation: str = ""

    @field_validator("*", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else ""
            if value is None
            else json.dumps(value, ensure_ascii=False)
        )


class _Trace(BaseModel):
    history: list[HistoryStep]


def checked_row(row: Row) -> Row:
    known = {key.casefold(): value for key, value in row.items()}
    return known | validate(_TaskRow, known).model_dump()


def checked_history(trace: Row) -> list[HistoryStep]:
    return validate(_Trace, trace).history
