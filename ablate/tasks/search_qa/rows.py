"""Questions and predictions, as they stand in users' files."""

import re
import unicodedata
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_text, plain_text, unpacked, with_plain_names

# Without the others, a file of answers under another name would pass for a test set.
ANSWER_COLUMNS = ("golden_answers", "golden_answer", "gold_answers", "answers", "answer")
_QUOTED_LIST = re.compile(r"""\[\s*(?:["'].*["']\s*)?]""", re.DOTALL)


def checked_row(row: Row) -> Row:
    columns, row = ", ".join(row), with_plain_names(row)
    question, prompt = row.get("question"), _messages(row.get("prompt"))
    if not (prompt or (isinstance(question, str) and question.strip())):
        raise UserError(f"a row needs text under `question`; this one has {columns}")
    question = plain_text(question) if isinstance(question, str) else ""
    return row | {"question": question, "prompt": prompt, "golden_answers": golden_answers(row)}


def golden_answers(row: Row) -> list[str]:
    """Empty for a row of a test set."""
    value = next((row[name] for name in ANSWER_COLUMNS if name in row), None)
    if value is None and isinstance(
        graded := unpacked(row.get("reward_model")), dict
    ):  # verl's parquet files
        truth = graded.get("ground_truth")
        value = truth.get("target") if isinstance(truth, dict) else truth
    if isinstance(value, str):
        value = _list_in_cell(value.strip())
    answers = value if isinstance(value, list) else [] if value is None else [value]
    # Composed, as the passages are and as a model writes.
    return [unicodedata.normalize("NFC", as_text(answer, "golden_answers")) for answer in answers]


def _list_in_cell(cell: str) -> list[Any]:
    """A CSV cell holds one answer, or a list as JSON or as Python prints it."""
    if not _QUOTED_LIST.fullmatch(cell):
        return [cell] if cell else []
    if isinstance(answers := unpacked(cell), list):
        return answers
    raise UserError(f"golden_answers={cell[:40]} is no valid list; write it as JSON")


def _messages(prompt: Any) -> list[dict[str, Any]] | None:
    prompt = unpacked(prompt)
    if prompt is None or prompt in ("", []):
        return None
    if isinstance(prompt, list) and all(
        isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt
    ):
        return prompt
    raise UserError("`prompt` must be a list of messages with role and content; or leave it out")
