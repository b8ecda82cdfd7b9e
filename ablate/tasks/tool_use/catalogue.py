"""The papers that the tools work on: invented ones, or the user's."""

import random
import re
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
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
    for place, row in read_rows(path):
        try:
            paper_id, title, categories = (row[column(row, name)] for name in ("id", "title", "categories"))
            published = date.fromisoformat(str(row["published"])[:10]) if row.get("published") else None
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        except ValueError:
            raise UserError(f"{place}: write published as YYYY-MM-DD, not {row['published']}") from None
        names = re.findall(r"[\w.-]+", str(categories).upper())
        found.append((str(paper_id), str(title), frozenset(n.removeprefix("CS.") for n in names), published))
    if not found:
        raise UserError(f"{path} has no papers")
    newest = max((published for *_, published in found if published), default=date.min)
    papers = [
        Paper(id_, title, aspects, (newest - (day or newest)).days) for id_, title, aspects, day in found
    ]
    return sorted(papers, key=lambda paper: paper.age)
