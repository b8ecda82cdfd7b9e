"""The questions of `task=search_qa`: read from the user's files, or generated from the built-in corpus."""

import random
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ablate.retrieval.corpus import HOME, RELATIONS, TIES, Fact, facts_of
from ablate.spec.errors import UserError
from ablate.spec.reader import Row
from ablate.spec.reader.cells import as_text, plain_text, unpacked, with_plain_names
from ablate.tasks.episode import is_chat

HELD_OUT_TWO_HOPS = 240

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
    """Return the row's right answers. A row of a test set has none."""
    value = next((row[name] for name in ANSWER_COLUMNS if name in row), None)
    graded = unpacked(row.get("reward_model")) if value is None else None
    if isinstance(graded, dict):  # verl's parquet files
        truth = graded.get("ground_truth")
        value = truth.get("target") if isinstance(truth, dict) else truth
    if isinstance(value, str):
        value = _list_in_cell(value.strip())
    if value is None:
        return []
    answers = value if isinstance(value, list) else [value]
    # Composed, as the passages are and as a model writes.
    return [unicodedata.normalize("NFC", as_text(answer, "golden_answers")) for answer in answers]


def generate_questions(split: str) -> list[Row]:
    """Return questions of one or two hops. Each split asks about a circle of its own."""
    facts = facts_of(split)
    chains = [
        (first, facts[first.value, relation])
        for first in facts.values()
        if first.relation in TIES
        for relation in RELATIONS
    ]
    # A question that leads back to its subject would name its own answer.
    chains = [chain for chain in chains if chain[0].subject not in chain[1].value]
    if split != "train":
        chains = random.Random(f"questions {split}").sample(chains, HELD_OUT_TWO_HOPS)
    return [*(question_row([fact]) for fact in facts.values()), *map(question_row, chains)]


def question_row(chain: Sequence[Fact]) -> Row:
    """Return the row of the question that following `chain` answers."""
    path = [fact.relation for fact in chain]
    steps = "".join(f"'s {relation}" for relation in path)
    return {
        "id": "-".join([chain[0].subject, *path]),
        "question": f"{'Where' if path[-1] == HOME else 'Who'} is {chain[0].subject}{steps}?",
        "golden_answers": [chain[-1].value],
        "hops": len(chain),
        "difficulty": "easy" if len(chain) == 1 else "hard",
        "path": path,
    }


def _list_in_cell(cell: str) -> list[Any]:
    """Return the answers in a CSV cell: one, or a list as JSON or as Python prints it."""
    if not _QUOTED_LIST.fullmatch(cell):
        return [cell] if cell else []
    answers = unpacked(cell)
    if isinstance(answers, list):
        return answers
    raise UserError(f"golden_answers={cell[:40]} is not a valid list; write it as JSON")


def _messages(prompt: Any) -> list[dict[str, Any]] | None:
    prompt = unpacked(prompt)
    if prompt is None or prompt in ("", []):
        return None
    if is_chat(prompt):
        return list(prompt)
    raise UserError("`prompt` must be a list of messages with role and content; or leave it out")
