"""A control: whatever score is left with this retriever does not come from retrieval."""

import random
from collections.abc import Sequence

from ablate.retrieval.base import Passage
from ablate.retrieval.corpus import StoredPassages
from ablate.spec.ids import derive_seed


class Unrelated:
    """Passages drawn at random, the same ones whenever a query is asked."""

    def __init__(self, passages: StoredPassages) -> None:
        self._passages = passages

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        numbers = range(len(self._passages))
        draws = (
            random.Random(derive_seed(query)).sample(numbers, min(top_k, len(numbers))) for query in queries
        )
        return [[self._passages.at(number) for number in drawn] for drawn in draws]
