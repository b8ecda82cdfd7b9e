"""The folder of one training run or warm start, with its checkpoints and trajectories."""

import gzip
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ablate.spec.plan import State
from ablate.store import files
from ablate.store.jobs import JobFolder

MANIFEST = "manifest.json"
# What only resuming needs: the optimizer, DeepSpeed's shards and a synced reference model.
_TRAINING_STATE = ("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "global_step*", "reference*")
# What the trainer adds that no loader of the weights needs.
_TRAINER_FILES = (
    *_TRAINING_STATE,
    *(MANIFEST, "trainer_state.json", "training_args.bin", "entropy_ctrl_state.json", "ref/*"),
    *("latest", "zero_to_fp32.py"),
)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int

    def seal(self, staged: Path, resumable: bool) -> None:
        """Turn a fully written folder into this checkpoint."""
        paths = {str(p.relative_to(staged)): p for p in sorted(staged.rglob("*")) if p.is_file()}
        for path in paths.values():
            files.sync(path)
        sums = {name: files.checksum(path) for name, path in paths.items()}
        files.write_json(staged / MANIFEST, {"resumable": resumable, "files": sums})
        files.sync(staged / MANIFEST)
        files.remove(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(self.path)

    @property
    def resumable(self) -> bool:
        """Whether it was saved with all that training needs. `damage` tells whether that is still there."""
        return bool((files.try_json(self.path / MANIFEST) or {}).get("resumable"))

    def damage(self, weights_only: bool = False) -> str | None:
        """Return the name of the first file that is not as it was saved, or None."""
        manifest = files.try_json(self.path / MANIFEST)
        if not manifest:
            return MANIFEST
        for name, expected in manifest["files"].items():
            if weights_only and _matches(name, _TRAINER_FILES):
                continue
            if not (self.path / name).is_file() or files.checksum(self.path / name) != expected:
                return str(name)
        return None

    def drop_training_state(self) -> None:
        manifest = files.try_json(self.path / MANIFEST) or {"files": {}}
        kept = {name: sums for name, sums in manifest["files"].items() if not _matches(name, _TRAINING_STATE)}
        files.write_json(self.path / MANIFEST, {"resumable": False, "files": kept})
        for path in list(self.path.iterdir()):
            if _matches(path.name, _TRAINING_STATE):
                files.remove(path)

    def copy_to(self, other: "Checkpoint") -> None:
        with files.replacing(other.path) as scratch:
            scratch.mkdir()
            for path in sorted(self.path.rglob("*")):  # `copytree` fails where folders have no modes
                target = scratch / path.relative_to(self.path)
                if path.is_dir():
                    target.mkdir()
                else:
                    files.share(path, target)

    def export_weights(self, target: Path) -> None:
        """Make `target` a folder that plain `transformers` or `peft` loads."""
        with files.replacing(target) as scratch:
            for name in files.try_json(self.path / MANIFEST)["files"]:
                if not _matches(name, _TRAINER_FILES):
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    files.share(self.path / name, scratch / name)


_NAME = re.compile(r"step_(\d+)\.jsonl\.gz")


class Trajectories:
    """A run's rollouts, in one file for each step. A file never changes, so forks can share it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, step: int) -> Path:
        return self.path / f"step_{step}.jsonl.gz"

    def steps(self) -> list[int]:
        return sorted(int(found[1]) for path in self.path.glob("*") if (found := _NAME.fullmatch(path.name)))

    def read(self, step: int) -> Iterator[dict[str, Any]]:
        return files.read_records(self.file(step))

    def write(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        lines = b"".join(map(files.json_line, records))
        with files.replacing(self.file(step)) as scratch:
            scratch.write_bytes(gzip.compress(lines, compresslevel=6, mtime=0))
            files.sync(scratch)  # a checkpoint must never be ahead of it

    def drop_after(self, step: int) -> None:
        """Delete the steps after `step`, and whatever an interrupted write left."""
        kept = {self.file(earlier) for earlier in self.steps() if earlier <= step}
        for path in set(self.path.glob("*")) - kept:
            files.remove(path)

    def share_from(self, source: "Trajectories", last_step: int) -> None:
        for step in source.steps():
            if step <= last_step:
                with files.replacing(self.file(step)) as scratch:
                    files.share(source.file(step), scratch)


class RunFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "training.log")
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.final = path / "final"  # appears last, and at once
        self.trajectories = Trajectories(path / "trajectories")
        self.staging = path / ".staging"
        self.script_output = path / "output"  # where a `train.command` writes
        self.offers = path / ".offers"  # beginnings that other runs have trained for this one
        self.origin = path / ".origin.json"  # what is known of its steps, while other runs may take them
        self._alone = path / ".alone"
        self._provenance = path / "provenance.json"

    @property
    def done(self) -> bool:
        return self.final.is_dir()

    def state(self) -> State:
        return "done" if self.done else self.unfinished_state()

    def reopen(self) -> None:
        super().reopen()
        if self.is_alone and not (self.last_saved_step() or self.claims.holder()):
            files.remove(self._alone)  # the cause, such as too little memory, may be gone

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step_{step}", step)

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first."""
        steps = (int(path.name.removeprefix("step_")) for path in self.path.glob("checkpoints/step_*"))
        return [self.checkpoint(step) for step in sorted(steps)]

    def pin(self, step: int) -> None:
        """Have the run save at this step, and keep the optimizer's state there, since a fork waits for it."""
        (self.path / f".pinned_{step}").touch()

    def is_pinned(self, step: int) -> bool:
        return (self.path / f".pinned_{step}").exists()

    def offer(self, step: int) -> "RunFolder":
        """Return the place for another run's files up to `step`. They appear at once."""
        return RunFolder(self.offers / f"step_{step}")

    def offered_steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step_")) for path in self.offers.glob("step_*"))

    @property
    def is_alone(self) -> bool:
        """Whether it has been found to share no step with another run."""
        return self._alone.exists()

    def set_alone(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._alone.touch()

    def set_passing(self, step: int, is_passing: bool) -> None:
        """Say whether the checkpoint of `step` is only there because runs part at it."""
        if is_passing:
            (self.path / f".passing_{step}").touch()
        else:
            files.remove(self.path / f".passing_{step}")

    def passing_steps(self) -> list[int]:
        return [int(path.name.removeprefix(".passing_")) for path in self.path.glob(".passing_*")]

    def drop_passing(self, before: int, is_wanted: Callable[[int], bool]) -> None:
        """Delete the passing checkpoints before a step, unless a fork or the config now asks for them."""
        for step in (step for step in self.passing_steps() if step < before):
            if self.checkpoint(step).path.exists() and not (is_wanted(step) or self.is_pinned(step)):
                files.discard(self.checkpoint(step).path)
            self.set_passing(step, False)

    def last_saved_step(self) -> int:
        saved = [*self.path.glob("checkpoints/step_*"), *self.script_output.glob("checkpoint-*")]
        return max((int(m[1]) for path in saved if (m := re.search(r"[_-](\d+)$", path.name))), default=0)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return one record for each step. A damaged line is left out."""
        records = []
        for line in files.whole_lines(self.metrics):
            with suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        return records

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self.metrics.open("ab") as lines:
            lines.write(_metrics_line(record))

    def write_metrics(self, records: list[dict[str, Any]]) -> None:
        files.write_text(self.metrics, b"".join(map(_metrics_line, records)).decode())

    def provenance(self) -> dict[str, Any]:
        """Return how the run was made: `start` (its start policy's id), `numerics`, `numerics_changed`.

        `numerics` holds `hardware`, `versions`, `backend`, `precision`, `threads`, `processes` and the
        `batches.Sizes`. `numerics_changed` lists `{"step", "keys"}` for each resume that could not keep them.
        `shared` has the `run` that trained its beginning, and the last `step` of that.
        """
        content = files.try_json(self._provenance)
        return content if isinstance(content, dict) else {}

    def add_provenance(self, **entries: Any) -> None:
        files.write_json(self._provenance, self.provenance() | entries)


def _metrics_line(record: dict[str, Any]) -> bytes:
    """Return a record as a line, with null for NaN and infinity, which JSON lacks."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return files.json_line(finite)
