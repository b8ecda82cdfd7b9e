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
    """Return the id of a corpus's indexes, from its file's fingerprint or from its passages."""
    return digest([INDEX_FORMAT, content])


class IndexFolder:
    """The retrieval indexes of one corpus. Each is built under its `claims/`, and appears as `whole/`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.passages = path / "passages"
        self.bm25 = path / "bm25"
        self._servers = path / "servers"
        self._requested = path / "requested.json"

    def dense(self, fingerprint: str, encoder: str) -> Path:
        """Return the folder of a dense index. It notes a hub encoder's commit, by which plans know it."""
        part = self.path / f"dense-{fingerprint}"
        write_json(part / "encoder.json", {"known_as": [fingerprint, Path(encoder).name]})
        return part

    def dense_parts_of_none(self, models: Collection[str]) -> list[Path]:
        """Return the dense indexes whose encoder is not among `models`, given by fingerprint or commit."""
        noted = {part: try_json(part / "encoder.json") for part in sorted(self.path.glob("dense-*"))}
        return [part for part, note in noted.items() if note and not set(note["known_as"]) & set(models)]

    @property
    def requested(self) -> bool:
        """Whether `ablate retriever` has used it, which no study records."""
        return self._requested.exists()

    def serve(self) -> Claim:
        write_json(self._requested, {})
        claim = Claims(self._servers / uuid.uuid4().hex[:12]).take()
        assert claim, "the folder is new"
        return claim

    def in_use(self) -> bool:
        """Return whether an index is being built or served."""
        folders = (*self.path.glob("*/claims"), *self._servers.glob("*"))
        return any(Claims(folder).holder() for folder in folders)
