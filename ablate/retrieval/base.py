"""What every retriever offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

MAX_TOP_K = 100
MAX_QUERY_CHARACTERS = 2000
IDENTITY_PATH = "/identity"  # where `ablate retriever` says what it holds
IDENTITY_FIELD = "ablate_retriever"

Report = Callable[[str], None]  # takes a line about the progress of a long build


@dataclass(frozen=True)
class Passage:
    id: str
    contents: str  # the title, a line break, and the text
    score: float = 0.0


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """The best passages for each query, the best first."""
        ...
