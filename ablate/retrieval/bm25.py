"""Lexical retrieval, by bm25s."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from ablate.retrieval.config import Passage
from ablate.retrieval.indexes import StoredPassages
from ablate.spec.errors import UserError

CHUNK = 10_000


class Bm25:
    def __init__(self, folder: Path, passages: StoredPassages) -> None:
        self._index = bm25s.BM25.load(str(folder), mmap=True, show_progress=False)
        self._passages = passages

    @staticmethod
    def build(chunks: Iterable[list[str]], folder: Path) -> None:
        vocabulary: dict[str, int] = {}
        documents = [
            [vocabulary.setdefault(word, len(vocabulary)) for word in words]
            for texts in chunks
            for words in _words(texts)
        ]
        if not vocabulary:
            raise UserError("the corpus has no searchable words; check its `contents`")
        index = bm25s.BM25()
        index.index((documents, vocabulary), show_progress=False)
        index.save(str(folder), show_progress=False)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        results = []
        for words in _words(queries):
            scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(words))
            results.append([self._passages.at(number, scores[number]) for number in _best(scores, top_k)])
        return results


def _words(texts: Sequence[str]) -> list[list[str]]:
    # Single characters count, as in "World War I" and "Malcolm X".
    options = {"token_pattern": r"\w+", "stopwords": "en", "return_ids": False, "show_progress": False}
    return list(bm25s.tokenize(list(texts), **options))


def _best(scores: Any, top_k: int) -> list[int]:
    """Return the places of the best scores. Ties go to the earlier one; a partial sort varies by CPU."""
    top_k = min(top_k, len(scores))
    cut = np.partition(scores, -top_k)[-top_k]
    numbers = [*np.flatnonzero(scores > cut), *np.flatnonzero(scores == cut)[:top_k]]
    return sorted(map(int, numbers), key=lambda number: (-scores[number], number))[:top_k]
