"""Finds evaluation rows that also occur in training."""

import json
from collections.abc import Sequence
from typing import Any

from ablate.spec.reader import Row
from ablate.tasks.base import Task


def leaked_rows(task: Task, train_rows: Sequence[Row], eval_rows: Sequence[Row]) -> list[Row]:
    """Rows are the same if their prompts are, but for letter case and spacing, unless the task knows better.

    Where most training rows share their prompts, as in a game, all of a row but its id has to agree.
    """
    if train_rows and task.sameness(train_rows[0]) is not None:
        seen = {_plain(task.sameness(row)) for row in train_rows}
        return [row for row in eval_rows if _plain(task.sameness(row)) in seen]
    seen = {_plain(task.prompt(row)) for row in train_rows}
    if 2 * len(seen) > len(train_rows):
        return [row for row in eval_rows if _plain(task.prompt(row)) in seen]
    seen = set(map(_content, train_rows))
    return [row for row in eval_rows if _content(row) in seen]


def _content(row: Row) -> str:
    return _plain({name: value for name, value in row.items() if name.casefold() != "id"})


def _plain(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = " ".join(str(message.get("content")) for message in value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return " ".join(text.casefold().split())
