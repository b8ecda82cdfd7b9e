"""The five tools, run offline on a catalogue of papers: invented ones, or the user's."""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, errors_at
from ablate.spec.reader import Row, read_rows
from ablate.spec.reader.cells import as_text, is_missing, with_plain_names
from ablate.tasks.data import column
from ablate.tasks.tool_use.protocol import FAILED, Call

RECENT = "get_recently_submitted_cs_papers"
SEARCH = "search_arxiv_papers"
DOWNLOAD = "download_arxiv_pdf"
TRANSLATE = "translate_arxiv_pdf"
CACHE = "get_paper_cache_status"
TOOLS = (RECENT, SEARCH, DOWNLOAD, TRANSLATE, CACHE)

TITLES_SHOWN = 3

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

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Paper:
    id: str
    title: str
    aspects: frozenset[str]
    age: int  # days before the newest paper, so that results never depend on today's date


class ToolFailure(Exception):
    """The call was understood, and could not be carried out."""


class Session:
    """One episode's view of the catalogue. Arguments that a tool does not know are ignored."""

    def __init__(self, papers: Sequence[Paper]) -> None:
        self._papers = papers
        self.listing: list[Paper] = []
        self._last_used: Paper | None = None
        self._downloaded: set[str] = set()
        self._translated: set[str] = set()

    def call(self, call: Call) -> str:
        """Carry out a call, and return what the model is told."""
        handlers = (self._recent, self._search, self._download, self._translate, self._cache_status)
        tools: dict[str, Callable[[Arguments], str]] = dict(zip(TOOLS, handlers, strict=True))
        try:
            if call.name not in tools:
                raise ToolFailure("there is no such tool")
            if not isinstance(call.args, dict):
                raise ToolFailure("args must be an object")
            return tools[call.name]({name: value for name, value in call.args.items() if value is not None})
        except ToolFailure as failure:
            return f"{FAILED} {failure}"

    def _recent(self, args: Arguments) -> str:
        aspect = str(args.get("aspect", "*")).strip().upper().removeprefix("CS.")
        if aspect not in (*TOPICS, "*"):
            raise ToolFailure(f"aspect must be one of {', '.join(TOPICS)}, *")
        return self._list((p for p in self._papers if aspect == "*" or aspect in p.aspects), args, days=7)

    def _search(self, args: Arguments) -> str:
        words = re.findall(r"\w+", re.sub(r"\b(all|ti|abs):", " ", str(args.get("query", ""))).casefold())
        if not words:
            raise ToolFailure("query is empty")
        matching = (paper for paper in self._papers if any(word in paper.title.casefold() for word in words))
        return self._list(matching, args, DAYS)

    def _list(self, papers: Iterable[Paper], args: Arguments, days: int) -> str:
        days, most = _whole(args, "days", days, DAYS), _whole(args, "max_results", 10, 100)
        self.listing = list(islice((paper for paper in papers if paper.age < days), most))
        titles = "; ".join(paper.title for paper in self.listing[:TITLES_SHOWN])
        more = "; ..." if len(self.listing) > TITLES_SHOWN else ""
        return f"Found {len(self.listing)} papers: {titles}{more}" if self.listing else "Found no papers."

    def _download(self, args: Arguments) -> str:
        paper = self._resolve(args)
        fresh = paper.id not in self._downloaded or _is_on(args, "force")
        self._downloaded.add(paper.id)
        return f"{'Downloaded' if fresh else 'Already downloaded'}: {paper.title}"

    def _translate(self, args: Arguments) -> str:
        _whole(args, "threads", 4, 32)
        paper = self._resolve(args)
        fresh = paper.id not in self._translated or _is_on(args, "force")
        self._downloaded.add(paper.id)
        self._translated.add(paper.id)
        return f"{'Translated' if fresh else 'Already translated'}: {paper.title}"

    def _cache_status(self, args: Arguments) -> str:
        paper = self._resolve(args)
        if paper.id in self._translated:
            return f"Cached and translated: {paper.title}"
        return f"{'Cached' if paper.id in self._downloaded else 'Not cached'}: {paper.title}"

    def _resolve(self, args: Arguments) -> Paper:
        paper = self._find(str(args["ref"]).strip().casefold()) if "ref" in args else self._last_used
        if paper is None:
            raise ToolFailure("ref matches no paper")
        self._last_used = paper
        return paper

    def _find(self, ref: str) -> Paper | None:
        if re.fullmatch(r"-?[0-9]{1,6}", ref):
            return self.listing[int(ref) - 1] if 1 <= int(ref) <= len(self.listing) else None
        for paper in (*self.listing, *self._papers):
            if ref and (ref in (paper.id, re.sub(r"v\d+$", "", paper.id)) or ref in paper.title.casefold()):
                return paper
        return None


def can_be_served(calls: Iterable[Call], papers: Sequence[Paper]) -> bool:
    """Return whether all of `calls` succeed, one after another."""
    session = Session(papers)
    return not any(session.call(call).startswith(FAILED) for call in calls)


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
    """Return a file's papers, newest first. Rows have `id`, `title`, `categories` and maybe `published`."""
    found = []
    for place, row in read_rows(path, _COLUMNS):
        with errors_at(place):
            found.append(_entry(with_plain_names(row)))
    if not found:
        raise UserError(f"{path} has no papers")
    newest = max((published for *_, published in found if published), default=date.min)
    papers = [
        Paper(id_, title, aspects, (newest - (day or newest)).days) for id_, title, aspects, day in found
    ]
    return sorted(papers, key=lambda paper: paper.age)


def _whole(args: Arguments, name: str, default: int, most: int) -> int:
    text = str(args.get(name, default)).strip().removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,3}", text) or not 1 <= int(text) <= most:
        raise ToolFailure(f"{name} must be between 1 and {most}")
    return int(text)


def _is_on(args: Arguments, name: str) -> bool:
    return str(args.get(name)).strip().casefold() == "true"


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
