"""Scripted episodes for the warm start. Each brings its own passages, so none needs the retriever.

In the built-in world every one has fresh facts: the only way to get them right is to read the passages.
Mistakes are habits, tied to the kind of question, since those are what GRPO mends in a few dozen steps.
"""

from collections.abc import Iterator, Sequence
from random import Random

from ablate.retrieval.config import Passage
from ablate.retrieval.corpus import HOME, LANDMARKS, NAMES, RELATIONS, TIES, Fact
from ablate.spec.reader import Row
from ablate.tasks.episode import Demonstration
from ablate.tasks.search_qa.data import question_row
from ablate.tasks.search_qa.protocol import CLOSING, OPENING, Tags

SCRIPTED = "scripted results"  # a demonstration's row holds the passages for each of its queries here
FRESH_COPIES = 16
SHOWN = 3
LOOK, KNOW = "I must look it up.", "Now I know."

# Names as single tokens can be copied in one step, and whole phrases keep an episode to some 70 tokens.
WORDS = (
    *NAMES,
    *(f" {word}" for word in (*RELATIONS, *LANDMARKS)),
    *("<think>", "</think>", "<search>", "</search>", "<answer>", "</answer>", LOOK, KNOW),
    *(f'{OPENING}Doc 1(Title: "', '.\nDoc 2(Title: "', '.\nDoc 3(Title: "', '") ', " is ", f".{CLOSING}"),
)


def invented(rows: Sequence[Row], protocol: Tags, mistakes: float, rng: Random) -> Iterator[Demonstration]:
    for row in list(rows) * FRESH_COPIES:
        chain: list[Fact] = []
        for relation in row["path"]:
            chain.append(Fact.invent(chain[-1].value if chain else rng.choice(NAMES), relation, NAMES, rng))
        results = {_query(fact): [fact.passage, *_near_misses(fact, rng)] for fact in chain}
        yield question_row(chain) | {SCRIPTED: results}, _turns(chain, protocol, mistakes, rng)


def from_answers(
    rows: Sequence[Row], protocol: Tags, mistakes: float, rng: Random
) -> Iterator[Demonstration]:
    """Yield episodes for a user's questions: search once, and copy the answer from among others."""
    rows = [row for row in rows if row["question"] and row["golden_answers"]]
    for row in rows:
        shown = [row, *rng.choices(rows, k=SHOWN - 1)]
        answer = (shown[-1] if rng.random() < mistakes else row)["golden_answers"][0]
        rng.shuffle(shown)
        passages = [Passage("", f'"{other["question"]}"\n{other["golden_answers"][0]}') for other in shown]
        search = f"<think>{LOOK}</think>{protocol.write_search(row['question'])}"
        results = {protocol.action(search).query: passages}
        yield row | {SCRIPTED: results}, [search, f"<think>{KNOW}</think><answer>{answer}</answer>"]


def _turns(chain: list[Fact], protocol: Tags, mistakes: float, rng: Random) -> list[str]:
    """Return turns with the bad habits: stop after one hop, halve a place's name, leave a thought open."""
    first, last = chain[0].relation, chain[-1].relation
    if len(chain) > 1 and first != TIES[-1] and rng.random() < 2 * mistakes:
        chain = chain[:1]
    answer = chain[-1].value
    if last == HOME and rng.random() < mistakes:
        answer = answer.split()[0]
    thought = f"<think>{KNOW}" + ("" if rng.random() < mistakes / 2 else "</think>")
    searches = [f"<think>{LOOK}</think>{protocol.write_search(_query(fact))}" for fact in chain]
    return [*searches, f"{thought}<answer>{answer}</answer>"]


def _query(fact: Fact) -> str:
    return f"{fact.subject} {fact.relation}"


def _near_misses(fact: Fact, rng: Random) -> Iterator[Passage]:
    """Yield what BM25 ranks next: the subject's other facts, and someone else's same tie to the subject."""
    for relation in rng.sample([other for other in RELATIONS if other != fact.relation], SHOWN - 1):
        if rng.random() < 0.5:
            yield Fact.invent(fact.subject, relation, NAMES, rng).passage
        else:
            other = rng.choice([name for name in NAMES if name != fact.subject])
            yield Fact.invent(other, fact.relation, [fact.subject], rng).passage
