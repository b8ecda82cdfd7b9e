"""The retrieval indexes of one corpus, and who has a use for them."""

import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ablate.spec.ids import digest
from ablate.store.claims import Claim, Claims
from ablate.store.files import try_json, write_json

INDEX_FORMAT = 1  # raise it when what an index holds changes


def index_id(content: Any) -> str:
    """`content` is a corpus file's fingerprint, or the passages themselves."""
    return digest([INDEX_FORMAT, content])


class IndexFolder:
    """Each part is built once, under its own `claims/`, and appears as `whole/`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.passages = path / "passages"
        self.bm25 = path / "bm25"
        self._servers = path / "servers"
        self._requested = path / "requested.json"

    def dense(self, fingerprint: str, encoder: str) -> Path:
        """A plan knows a hub model by its commit, which is the name of its folder, so that is noted."""
        part = self.path / f"dense-{fingerprint}"
        write_json(part / "encoder.json", {"known_as": [fingerprint, Path(encoder).name]})
        return part

    def dense_parts_of_none(self, models: Collection[str]) -> list[Path]:
        """Those whose encoder is none of `models`, given by fingerprint or commit."""
        noted = {part: try_json(part / "encoder.json") for part in sorted(self.path.glob("dense-*"))}
        return [part for part, note in noted.items() if note and not set(note["known_as"]) & set(models)]

    @property
    def requested(self) -> bool:
        """Whether `ablate retriever` has used it, which no study need tell of."""
        return self._requested.exists()

    def serve(self) -> Claim:
        write_json(self._requested, {})
        claim = Claims(self._servers / uuid.uuid4().hex[:12]).take()
        assert claim, "the folder is new"
        return claim

    def in_use(self) -> bool:
        """Whether it is being built or served."""
        folders = (*self.path.glob("*/claims"), *self._servers.glob("*"))
        return any(Claims(folder).holder() for folder in folders)
