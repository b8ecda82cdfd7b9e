"""Checkpoints that are whole or absent, and say which of the two they are."""

import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from ablate.store.files import checksum, remove, replacing, share, sync, try_json, write_json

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
        files = {str(p.relative_to(staged)): p for p in sorted(staged.rglob("*")) if p.is_file()}
        for path in files.values():
            sync(path)
        sums = {name: checksum(path) for name, path in files.items()}
        write_json(staged / MANIFEST, {"resumable": resumable, "files": sums})
        sync(staged / MANIFEST)
        remove(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(self.path)

    @property
    def resumable(self) -> bool:
        """Whether it was saved with all that training needs. `damage` tells whether that is still there."""
        return bool((try_json(self.path / MANIFEST) or {}).get("resumable"))

    def damage(self, weights_only: bool = False) -> str | None:
        """The first file that is not as it was saved, if any."""
        manifest = try_json(self.path / MANIFEST)
        if not manifest:
            return MANIFEST
        for name, expected in manifest["files"].items():
            if weights_only and _matches(name, _TRAINER_FILES):
                continue
            if not (self.path / name).is_file() or checksum(self.path / name) != expected:
                return str(name)
        return None

    def training_state(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _matches(path.name, _TRAINING_STATE)]

    def drop_training_state(self) -> None:
        manifest = try_json(self.path / MANIFEST) or {"files": {}}
        kept = {name: sums for name, sums in manifest["files"].items() if not _matches(name, _TRAINING_STATE)}
        write_json(self.path / MANIFEST, {"resumable": False, "files": kept})
        for path in self.training_state():
            remove(path)

    def copy_to(self, other: "Checkpoint") -> None:
        with replacing(other.path) as scratch:
            shutil.copytree(self.path, scratch, copy_function=share)

    def export_weights(self, target: Path) -> None:
        """Make `target` a folder that plain `transformers` or `peft` loads."""
        with replacing(target) as scratch:
            for name in try_json(self.path / MANIFEST)["files"]:
                if not _matches(name, _TRAINER_FILES):
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    share(self.path / name, scratch / name)
