"""The shape of task rows and traces in users' files."""

import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_count, plain_text, unpacked, with_plain_names
from ablate.spec.schema import Count, validate


class _SetupCall(BaseModel):
    name: str
    args: dict[str, Any] | None = None


class _TaskRow(BaseModel):
    task: Annotated[str, Field(min_length=1), AfterValidator(plain_text)]
    expected_tools: list[str]
    expected_tool_args: list[dict[str, Any] | None] | None = None
    setup: list[_SetupCall] | None = None
    max_iterations: Annotated[Count | None, BeforeValidator(as_count)] = None

    @field_validator("expected_tools", "expected_tool_args", "setup", mode="before")
    @classmethod
    def _from_cell(cls, value: Any) -> Any:
        """A CSV cell holds a list as text, one tool as its name, and nothing as blank."""
        if not isinstance(value, str):
            return value
        text = value.strip()
        if text in ("", "null"):
            return None
        return [text] if text.isidentifier() else unpacked(text)

    @model_validator(mode="after")
    def _parallel(self) -> Self:
        if self.expected_tool_args is not None and len(self.expected_tool_args) != len(self.expected_tools):
            raise ValueError("expected_tool_args needs an entry for each of expected_tools; null skips one")
        try:
            json.dumps(
                [self.expected_tool_args, [call.args for call in self.setup or ()]],
                allow_nan=False,
                default=str,
            )
        except ValueError:
            raise ValueError(
                "an argument is NaN or infinite, which no call can hold; write a number"
            ) from None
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
    history: Annotated[list[HistoryStep], BeforeValidator(unpacked)]


def checked_row(row: Row) -> Row:
    known = with_plain_names(row)
    return known | validate(_TaskRow, known).model_dump()


def checked_history(trace: Row) -> list[HistoryStep]:
    return validate(_Trace, trace).history
