"""The built-in corpus: invented people, and a passage for each fact about them.

The people fall into three circles, and no fact links two circles. So what a model learns of one circle says
nothing of another.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ablate.retrieval.base import Passage

CIRCLES = ("train", "dev", "test")
TIES = ("mentor", "rival", "neighbour")  # these lead to a person
HOME = "home"  # this leads to a place, whose two words let F1 differ from EM
RELATIONS = (*TIES, HOME)
LANDMARKS = ("Bay", "Hill", "Ford", "Moor")

_HEADS = ("Bal", "Cor", "Dun", "Fen", "Gal", "Jor", "Kel", "Lum", "Nar", "Pel", "Sov", "Tir")
_TAILS = ("ak", "eth", "ia", "ix", "ona", "orn", "uk", "una", "yr", "ez")
NAMES = tuple(head + tail for head in _HEADS for tail in _TAILS)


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


def corpus() -> list[Passage]:
    return [fact.passage for circle in CIRCLES for fact in facts_of(circle).values()]


@cache
def facts_of(circle: str) -> dict[tuple[str, str], Fact]:
    everyone = random.Random("circles").sample(NAMES, len(NAMES))
    people, rng = everyone[CIRCLES.index(circle) :: len(CIRCLES)], random.Random(f"facts {circle}")
    return {
        (name, relation): Fact.invent(name, relation, people, rng)
        for name in people
        for relation in RELATIONS
    }
