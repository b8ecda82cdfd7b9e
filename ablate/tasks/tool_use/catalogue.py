"""The papers that the tools work on: invented ones, or the user's."""

import random
import re
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.reader import Row, read_rows
from ablate.spec.reader.cells import as_text, is_missing, with_plain_names
from ablate.tasks.base import column

TOPICS = {
    "AI": ("Planning", "Reasoning", "Agents"),
    "LG": ("Optimization", "Distillation", "Bandits"),
    "CL": ("Parsing", "Retrieval", "Summarization"),
    "CV": ("Segmentation", "Tracking", "Restoration"),
    "RO": ("Grasping", "Navigation", "Locomotion"),
    "CR": ("Fuzzing", "Watermarking", "Encryption"),
}
QUALITIES = ("Sparse", "Robust", "Causal", "Scalable", "Private", "Adaptive", "Modular", "Efficient")
_COLUMNS = ("id", "title", "categories")
DAYS = 30
PAPERS_A_DAY = 4  # for each aspect


@dataclass(frozen=True)
class Paper:
    id: str
    title: str
    aspects: frozenset[str]
    age: int  # days before the newest paper, so that results never depend on today's date


@cache
def invented_papers() -> list[Paper]:
    rng = random.Random(0)
    days = [(age, aspect) for age in range(DAYS) for _ in range(PAPERS_A_DAY) for aspect in TOPICS]
    return [
        Paper(
            id=f"2608.{14999 - number}v1",
            title=f"{rng.choice(QUALITIES)} {rng.choice(TOPICS[aspect])}",
            aspects=frozenset({aspect}),
            age=age,
        )
        for number, (age, aspect) in enumerate(days)
    ]


def read_papers(path: Path) -> list[Paper]:
    """Rows with `id`, `title`, `categories` and optionally `published`. The newest come first."""
    found = []
    for place, row in read_rows(path, _COLUMNS):
        try:
            found.append(_entry(with_plain_names(row)))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    if not found:
        raise UserError(f"{path} has no papers")
    newest = max((published for *_, published in found if published), default=date.min)
    papers = [
        Paper(id_, title, aspects, (newest - (day or newest)).days) for id_, title, aspects, day in found
    ]
    return sorted(papers, key=lambda paper: paper.age)


def _entry(row: Row) -> tuple[str, str, frozenset[str], date | None]:
    paper_id, title, categories = cells = [row[column(row, name)] for name in _COLUMNS]
    for name, cell in zip(_COLUMNS, cells, strict=True):
        if is_missing(cell) or cell in ("", []):
            raise UserError(f"the paper has no {name}; fill it in, or drop the row")
    if isinstance(paper_id, float):  # 2608.10000 would be 2608.1
        raise UserError(f"id={paper_id} is a number, which loses its zeros; write it in quotes")
    day = "" if is_missing(row.get("published")) else str(row["published"])
    try:
        published = date.fromisoformat(day[:10].replace("/", "-")) if day else None
    except ValueError:
        raise UserError(f"write published as YYYY-MM-DD, not {day}") from None
    names = frozenset(name.removeprefix("CS.") for name in re.findall(r"[\w.-]+", str(categories).upper()))
    return str(paper_id), as_text(title, "title").strip(), names, published
