"""What the preflight says about any task's data: warnings, and the traits that enter ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Notice, Stage, Trait
from ablate.spec.reader import Reading, Row
from ablate.spec.reader.cells import plain_name
from ablate.spec.reader.json_files import composed
from ablate.tasks.episode import Prompt

Readings = dict[tuple[Path, str], Reading]  # by file, and the split that it was read for

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio")
_STAGES: dict[str, list[Stage]] = {"train": ["warm_start", "train"], "test": ["evaluate"]}
# By the field of `Reading` that tells whether a file has it.
_REASONS = {
    "decomposed": "text that is not in Unicode's NFC is kept as it is",
    "quoted_spaces": "a quoted CSV cell keeps its spaces",
    "arrow_json": "a column of Arrow's JSON type is decoded",
}


def reading_traits(readings: Readings) -> Iterator[Trait]:
    """Yield a trait for each rule of the reader that these files meet, for the stages that read them."""
    for name, reason in _REASONS.items():
        for split, stages in _STAGES.items():
            if any(getattr(reading, name) for (_, own), reading in readings.items() if own == split):
                yield Trait(name=f"{name}_in_{split}_data", stages=stages, reason=reason)


def require_typed_columns(types: Mapping[str, str], readings: Readings) -> None:
    """Raise `UserError` for an entry of `task.column_types` that would do nothing."""
    columns = sorted({name for reading in readings.values() for name in reading.columns})
    only_csv = all(path.suffix.lower() in (".csv", ".tsv") for path, _ in readings)
    for name, kind in types.items():
        if kind == "text" and columns and only_csv:  # as every cell is anyway, so the starter fits any CSV
            continue
        if plain_name(composed(name)) not in columns:
            hint = suggest(name, columns) if columns else "it is for files, and this task reads none"
            raise UserError(f"task.column_types.{name}: the data has no such column; {hint}")


def dropped_rows(readings: Readings) -> Iterator[Notice]:
    for (path, _), reading in readings.items():
        if lines := [place.rpartition(":")[2] for place in reading.repeated_headers]:
            more = f" (and {len(lines) - 1:,} more like it)" if len(lines) > 1 else ""
            yield Notice(
                code="dropped_rows",
                message=f"{path.name}:{lines[0]}: this row equals the header, and is left out{more}; "
                "delete it, or save the file as JSONL if it is data",
            )


def numbers_as_text(readings: Readings, prompt_field: str) -> Iterator[Notice]:
    """Yield a warning for each CSV column of numbers, once for all files that have it."""
    files: dict[str, dict[str, None]] = {}
    for (path, _), reading in readings.items():
        for name, all_numbers in reading.all_numbers.items():
            if all_numbers and plain_name(name) not in ("id", "completion", plain_name(prompt_field)):
                files.setdefault(plain_name(name), {})[path.name] = None
    for name, found_in in files.items():
        yield Notice(
            code="numbers_as_text",
            message=f"{', '.join(found_in)}: the column {name} is all numbers, and arrives as text; "
            f"set task.column_types.{name}=number, or =text if your code expects text",
        )


def suspect_prompts(source: str, rows: Sequence[Row], prompt_of: Callable[[Row], Prompt]) -> Iterator[Notice]:
    """Yield a warning where the model would see the answer, or would not see part of the question."""
    file = Path(source).name
    answered = [row["id"] for row in rows if _ends_in_answer(prompt_of(row))]
    if answered:
        yield Notice(
            code="answer_in_prompt",
            message=f"{file}: {len(answered):,} of {len(rows):,} prompts end in an assistant's message (the "
            f"first has the id {answered[0]}), so the model sees that answer; move it to a column of its own",
        )
    for name in _MEDIA_COLUMNS:
        if any(_is_filled(row.get(name)) for row in rows):
            yield Notice(
                code="media_not_shown",
                message=f"{file}: the model is given text alone, and never sees the column {name}; "
                "remove or rename it if the prompts do not need it",
            )


def count_system_messages(prompt: Prompt) -> int:
    return 0 if isinstance(prompt, str) else sum(message["role"] == "system" for message in prompt)


def _ends_in_answer(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and any(message.get("role") == "assistant" for message in prompt[-1:])


def _is_filled(value: object) -> bool:
    return len(value) > 0 if isinstance(value, str | list) else value is not None
