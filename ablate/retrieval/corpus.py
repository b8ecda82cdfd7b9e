"""The passages to search: those of the user's file, or the built-in ones about invented people.

The people fall into three circles, and no fact links two circles. So what a model learns of one circle says
nothing of another.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ablate.retrieval.config import Passage
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.spec.reader.cells import as_id, is_missing, with_plain_names

CIRCLES = ("train", "dev", "test")
TIES = ("mentor", "rival", "neighbour")  # these lead to a person
HOME = "home"  # this leads to a place, whose two words let F1 differ from EM
RELATIONS = (*TIES, HOME)
LANDMARKS = ("Bay", "Hill", "Ford", "Moor")

_HEADS = ("Bal", "Cor", "Dun", "Fen", "Gal", "Jor", "Kel", "Lum", "Nar", "Pel", "Sov", "Tir")
_TAILS = ("ak", "eth", "ia", "ix", "ona", "orn", "uk", "una", "yr", "ez")
NAMES = tuple(head + tail for head in _HEADS for tail in _TAILS)


def read_corpus(path: Path) -> Iterator[Passage]:
    """Yield a passage for each row of `contents`, or of `text` and perhaps `title`. `id` is optional."""
    number = -1
    for number, (place, row) in enumerate(read_rows(path, header_has=("id", "title", "contents", "text"))):
        known = {name: value for name, value in with_plain_names(row).items() if not is_missing(value)}
        text = known.get("contents", known.get("text"))
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"{place}: a passage needs text under `contents`; the row has {', '.join(row)}")
        if "contents" not in known:
            text = f'"{known.get("title") or ""}"\n{text}'
        yield Passage(as_id(known.get("id", "")) or str(number), text.replace("\r\n", "\n").strip())
    if number < 0:
        raise UserError(f"{path} has no passages")


@dataclass(frozen=True)
class Fact:
    subject: str
    relation: str
    value: str

    @classmethod
    def invent(cls, subject: str, relation: str, people: Sequence[str], rng: random.Random) -> "Fact":
        other = rng.choice([name for name in people if name != subject])
        landmark = LANDMARKS[NAMES.index(other) % len(LANDMARKS)]
        return cls(subject, relation, f"{other} {landmark}" if relation == HOME else other)

    @property
    def passage(self) -> Passage:
        text = f'"{self.subject}"\n{self.subject}\'s {self.relation} is {self.value}.'
        return Passage(f"{self.subject}-{self.relation}", text)


def invented_corpus() -> list[Passage]:
    return [fact.passage for circle in CIRCLES for fact in facts_of(circle).values()]


@cache
def facts_of(circle: str) -> dict[tuple[str, str], Fact]:
    """Return the facts about one circle of people, by subject and relation."""
    everyone = random.Random("circles").sample(NAMES, len(NAMES))
    people, rng = everyone[CIRCLES.index(circle) :: len(CIRCLES)], random.Random(f"facts {circle}")
    return {
        (name, relation): Fact.invent(name, relation, people, rng)
        for name in people
        for relation in RELATIONS
    }
