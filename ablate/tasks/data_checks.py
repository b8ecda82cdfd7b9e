"""What planning learns from a task's data: warnings for the user, and traits that enter ids."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Notice, Stage, Trait
from ablate.spec.reader import Reading, Row
from ablate.spec.reader.cells import plain_name
from ablate.spec.reader.json_files import composed
from ablate.tasks.base import Task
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


def data_warnings(task: Task, sources: Mapping[str, Sequence[Row]]) -> list[Notice]:
    """Return what is suspect about the files that `task` has read, and about the prompts of `sources`."""
    config = task.config
    # An evaluation alone does not read the training data, which may be what has the column.
    if not config.data or any(path == Path(config.data) for path, _ in task._readings):
        _require_typed_columns(config.column_types, task._readings)
    warnings = list(_dropped_rows(task._readings))
    functions = any(not options.model for options in config.components.values())
    if config.rewards or functions or not type(task).__module__.startswith("ablate.tasks."):
        # A built-in task reads its own columns rightly; the user's code may take them for numbers.
        warnings += _numbers_as_text(task._readings, getattr(config, "prompt_field", "prompt"))
    for source, rows in sources.items():
        warnings += _suspect_prompts(task, source, rows)
    return list({warning.message: warning for warning in warnings}.values())


def traits_of(task: Task, sources: Mapping[str, Sequence[Row]]) -> list[Trait]:
    """Return what decides this task's rows and scores beyond its config. `sources` holds each file's rows."""
    traits = []
    for name, reason in _REASONS.items():
        for split, stages in _STAGES.items():
            if any(getattr(reading, name) for (_, own), reading in task._readings.items() if own == split):
                traits.append(Trait(name=f"{name}_in_{split}_data", stages=stages, reason=reason))
    trained = sources.get(task.config.data or "", [])
    # Rows that are not held out are not evaluated, but one file may serve as both.
    only_trained = task.config.data if (Path(task.config.data or ""), "test") not in task._readings else None
    evaluated = [row for source, rows in sources.items() if source != only_trained for row in rows]
    return traits + task._scoring_traits(trained, ["train"]) + task._scoring_traits(evaluated, ["evaluate"])


def _require_typed_columns(types: Mapping[str, str], readings: Readings) -> None:
    """Raise `UserError` for an entry of `task.column_types` that would do nothing."""
    columns = sorted({name for reading in readings.values() for name in reading.columns})
    only_csv = all(path.suffix.lower() in (".csv", ".tsv") for path, _ in readings)
    for name, kind in types.items():
        if kind == "text" and columns and only_csv:  # as every cell is anyway, so the starter fits any CSV
            continue
        if plain_name(composed(name)) not in columns:
            hint = suggest(name, columns) if columns else "it is for files, and this task reads none"
            raise UserError(f"task.column_types.{name}: the data has no such column; {hint}")


def _dropped_rows(readings: Readings) -> Iterator[Notice]:
    for (path, _), reading in readings.items():
        lines = [place.rpartition(":")[2] for place in reading.repeated_headers]
        if lines:
            more = f" (and {len(lines) - 1:,} more like it)" if len(lines) > 1 else ""
            yield Notice(
                code="dropped_rows",
                message=f"{path.name}:{lines[0]}: this row equals the header, and is left out{more}; "
                "delete it, or save the file as JSONL if it is data",
            )


def _numbers_as_text(readings: Readings, prompt_field: str) -> Iterator[Notice]:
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


def _suspect_prompts(task: Task, source: str, rows: Sequence[Row]) -> Iterator[Notice]:
    """Yield a warning where the model would see the answer, or would not see part of the question."""
    file = Path(source).name
    answered = [row["id"] for row in rows if _ends_in_answer(task.prompt(row))]
    if answered:
        yield Notice(
            code="answer_in_prompt",
            message=f"{file}: {len(answered):,} of {len(rows):,} prompts end in an assistant's message (the "
            f"first has the id {answered[0]}), so the model sees that answer; move it to a column of its own",
        )
    for name in _MEDIA_COLUMNS:
        if any(_is_filled(row[name]) for row in rows if name in row):
            yield Notice(
                code="media_not_shown",
                message=f"{file}: the model is given only text, and never sees the column {name}; remove or "
                "rename it if the prompts do not need it",
            )


def _ends_in_answer(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and any(message.get("role") == "assistant" for message in prompt[-1:])


def _is_filled(value: object) -> bool:
    return len(value) > 0 if isinstance(value, str | list) else value is not None
