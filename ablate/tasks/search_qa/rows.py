"""Questions and predictions, as they stand in users' files."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader import Row

# Without the others, a file of answers under another name would pass for a test set.
_ANSWER_COLUMNS = ("golden_answers", "golden_answer", "gold_answers", "answers", "answer")
_QUOTED_LIST = re.compile(r"""\[\s*(?:["'].*["']\s*)?]""", re.DOTALL)


def with_plain_names(row: Row) -> Row:
    """The row, and its columns also under names such as `golden_answers` for `Golden Answers`."""
    return {re.sub(r"[\s-]+", "_", name.strip().casefold()): value for name, value in row.items()} | row


def checked_row(row: Row) -> Row:
    columns, row = ", ".join(row), with_plain_names(row)
    question, prompt = row.get("question"), _messages(row.get("prompt"))
    if not (prompt or (isinstance(question, str) and question.strip())):
        raise UserError(f"a row needs text under `question`; this one has {columns}")
    question = question.strip() if isinstance(question, str) else ""
    return row | {"question": question, "prompt": prompt, "golden_answers": golden_answers(row)}


def golden_answers(row: Row) -> list[str]:
    """Empty for a row of a test set."""
    value = next((row[name] for name in _ANSWER_COLUMNS if name in row), None)
    if value is None and isinstance(graded := row.get("reward_model"), dict):  # verl's parquet files
        truth = graded.get("ground_truth")
        value = truth.get("target") if isinstance(truth, dict) else truth
    if isinstance(value, str):
        value = _list_in_cell(value.strip())
    answers = value if isinstance(value, list) else [] if value is None else [value]
    return [as_text(answer, "golden_answers") for answer in answers]


def as_text(value: Any, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{column} holds {json.dumps(value, default=str)[:40]}; write it as text")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _list_in_cell(cell: str) -> list[Any]:
    """A CSV cell holds one answer, or a list as JSON or as Python prints it."""
    if not _QUOTED_LIST.fullmatch(cell):
        return [cell] if cell else []
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    # NumPy prints no commas, and Python would read its items as one string.
    separated = re.sub(r"""(?<=[^\\\[ ]["'])\s+(?=["'])""", ", ", cell)
    with suppress(ValueError, SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
        return list(ast.literal_eval(separated))
    raise UserError(f"golden_answers={cell[:40]} is no valid list; write it as JSON")


def _messages(prompt: Any) -> list[dict[str, Any]] | None:
    if isinstance(prompt, str) and prompt.lstrip().startswith("[{"):
        with suppress(ValueError, RecursionError):
            prompt = json.loads(prompt)
    if prompt is None or prompt in ("", []):
        return None
    if isinstance(prompt, list) and all(
        isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt
    ):
        return prompt
    raise UserError("`prompt` must be a list of messages with role and content; or leave it out")
