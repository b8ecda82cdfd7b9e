"""The fingerprint of the user's code changes when the code remembers something, and only then."""

import pytest

from ablate.spec import usercode
from ablate.tasks.components.held_state import Opaque, fingerprint

IMPORTS = """
import abc, collections, dataclasses, enum, functools, itertools, logging, re, threading, typing
from pathlib import Path
from random import Random, random
import numpy
"""
REMEMBER = {
    "counter": "n = 0\ndef call():\n    global n\n    n += 1",
    "closure": "def make():\n    seen = []\n    return lambda: seen.append(1)\ncall = make()",
    "default": "def call(seen={}): seen[len(seen)] = 1",
    "attribute": "def call(): call.n = 1",
    "instance": "class Mean:\n    def __call__(self): self.mean = 0.5\ncall = Mean()",
    "slots": "class Mean:\n    __slots__ = ['n']\n    def go(self): self.n = 1\ncall = Mean().go",
    "class": "class Tally:\n    n = 0\ndef call(): Tally.n += 1",
    "own chance": "chance = Random(1)\ndef call(): chance.random()",
    "numpy's chance": "chance = numpy.random.default_rng(1)\ndef call(): chance.random()",
    "array": "sums = numpy.zeros(3)\ndef call(): sums[1] += 1",
    "window": "last = collections.deque([1], maxlen=1)\ndef call(): last.append(2)",
    "partial": "call = functools.partial(lambda seen: seen.add(1), set())",
    "cached object": "@functools.cache\ndef one(): return [0]\none()\ndef call(): one()[0] += 1",
}
FORGET = """
WORDS, PATTERN, HOME = {"a": [1.5, b"x"]}, re.compile("a+"), Path("a/b")
log, lock, Scores = logging.getLogger("reward"), threading.Lock(), typing.Optional[list[float]]

class Level(enum.Enum):
    EASY = 1

@dataclasses.dataclass
class Judge(abc.ABC):
    weight: float = 2

    @property
    def half(self): return self.weight / 2

    @staticmethod
    def noise(): return random() + numpy.random.rand()

judge, OUT = Judge(), open("/dev/null", "w")

def call():
    with lock:
        log.info("%s", PATTERN.match(f"{HOME}{hash(HOME)}{HOME.parts}"))
        print(judge.half, judge.noise(), Level(1), isinstance(1, Judge), file=OUT)
"""


def changes(project, source):
    call = usercode.load(f"{project.write('held.py', IMPORTS + source)}:call")
    before = fingerprint([call])
    call()
    return fingerprint([call]) != before


@pytest.mark.parametrize("source", REMEMBER.values(), ids=REMEMBER)
def test_state_shows(project, source):
    assert changes(project, source)


def test_constants_logs_and_seeded_chance_are_no_state(project):
    assert not changes(project, FORGET)


def test_what_cannot_be_looked_into_is_named(project):
    with pytest.raises(Opaque, match="a generator"):
        changes(project, "turns = (n for n in range(9))\ndef call(): next(turns)")
