"""`<root>/.store`: every result, by id, shared by the studies beside it."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.version import FORMAT, require_known_format
from ablate.store.cells import CellFolder
from ablate.store.claims import Claim, Claims
from ablate.store.files import link, remove, scratch_beside, try_json, write_json
from ablate.store.jobs import CheckFolder, JobFolder
from ablate.store.runs import RunFolder

INDEX_FORMAT = 1  # raise it when what an index holds changes


def roots_above(path: Path) -> Iterator[Path]:
    """Yield the folders above `path` that hold a store, nearest first."""
    return (folder for folder in path.parents if (folder / ".store").is_dir())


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


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.path = self.root / ".store"
        self.runs = self.path / "runs"
        self.starts = self.path / "starts"
        self.evals = self.path / "evals"
        self.launches = self.path / "launches"  # the frozen plan and the logs of its slots, for each command
        self.datasets = self.path / "datasets"  # hub data sets as they were first fetched
        self.indexes = self.path / "indexes"  # for retrieval, by the content of the corpus
        self.checks = self.path / "checks"  # the samples of `ablate check`, by rollout setting
        self._marker = self.path / "format.json"
        require_known_format(self._marker, try_json(self._marker))
        # A folder holds nothing but paths, and building those is most of what `status` would do.
        self.run = cache(lambda run_id: RunFolder(self.runs / run_id))
        self.start = cache(lambda start_id: RunFolder(self.starts / start_id))
        self.cell = cache(lambda policy_id, step, cell_id: CellFolder(self._step(policy_id, step) / cell_id))

    def create(self, for_studies: bool = True) -> None:
        """Make the store if need be, or raise `UserError` if the root cannot hold what it is for."""
        if for_studies:  # their folders are made of links, and the first may be due only after a job
            with suppress(OSError):  # a root that is only to be read needs none
                trial = scratch_beside(self.root / "link")
                link(trial, self.path)
                remove(trial)
        try:
            if not self._marker.exists():
                write_json(self._marker, {"format": FORMAT})
        except OSError as error:
            raise UserError(f"root={self.root}: {error.strerror}; choose a folder you can write to") from None

    def evaluation(self, policy_id: str, step: int) -> JobFolder:
        """Return the folder of the job that evaluates one checkpoint on all of its benchmarks."""
        return JobFolder(self._step(policy_id, step), "eval.log")

    def _step(self, policy_id: str, step: int) -> Path:
        return self.evals.joinpath(policy_id, f"step_{step}")

    def index(self, index_id: str) -> IndexFolder:
        return IndexFolder(self.indexes / index_id)

    def check(self, samples_id: str) -> CheckFolder:
        return CheckFolder(self.checks / samples_id)

    def verdicts(self, cache_id: str) -> Path:
        """Return the folder of a cached component's values."""
        return self.path / "memo" / "verdicts" / cache_id

    def recall(self, topic: str, key: str) -> Any:
        """Return a remembered value, such as a pinned revision, or None if there is none."""
        return try_json(self.path / "memo" / topic / f"{key}.json")

    def recall_all(self, topic: str) -> dict[str, Any]:
        return {path.stem: try_json(path) for path in (self.path / "memo" / topic).glob("*.json")}

    def remember(self, topic: str, key: str, value: Any) -> None:
        write_json(self.path / "memo" / topic / f"{key}.json", value)
