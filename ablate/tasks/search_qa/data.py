"""Questions of one or two hops about the built-in corpus. Each split asks about a circle of its own."""

import random
from collections.abc import Sequence

from ablate.retrieval.invented import HOME, RELATIONS, TIES, Fact, facts_of
from ablate.spec.reader import Row

HELD_OUT_TWO_HOPS = 240


def question_row(chain: Sequence[Fact]) -> Row:
    """The question that following `chain` answers."""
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


def generate_questions(split: str) -> list[Row]:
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
