"""The folder of one training run or warm start."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.spec.plan import State
from ablate.store.checkpoints import Checkpoint
from ablate.store.files import json_line, try_json, whole_lines, write_json, write_text
from ablate.store.jobs import JobFolder
from ablate.store.trajectories import Trajectories


class RunFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "training.log")
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.final = path / "final"  # appears last, and at once
        self.trajectories = Trajectories(path / "trajectories")
        self.staging = path / ".staging"
        self.script_output = path / "output"  # where a `train.command` writes
        self._provenance = path / "provenance.json"

    @property
    def done(self) -> bool:
        return self.final.is_dir()

    def state(self) -> State:
        return "done" if self.done else self.unfinished_state()

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step_{step}", step)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        steps = (int(path.name.removeprefix("step_")) for path in self.path.glob("checkpoints/step_*"))
        return [self.checkpoint(step) for step in sorted(steps)]

    def pin(self, step: int) -> None:
        """Have the run save at this step, and keep the optimizer's state there, since a fork waits for it."""
        (self.path / f".pinned_{step}").touch()

    def is_pinned(self, step: int) -> bool:
        return (self.path / f".pinned_{step}").exists()

    def last_saved_step(self) -> int:
        saved = [*self.path.glob("checkpoints/step_*"), *self.script_output.glob("checkpoint-*")]
        return max((int(m[1]) for path in saved if (m := re.search(r"[_-](\d+)$", path.name))), default=0)

    def read_metrics(self) -> list[dict[str, Any]]:
        """One record a step. A damaged line is left out."""
        records = []
        for line in whole_lines(self.metrics):
            with suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        return records

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self.metrics.open("ab") as lines:
            lines.write(_metrics_line(record))

    def write_metrics(self, records: list[dict[str, Any]]) -> None:
        write_text(self.metrics, b"".join(map(_metrics_line, records)).decode())

    def provenance(self) -> dict[str, Any]:
        """How the run was made: `start` (its start policy's id), `numerics` and `numerics_changed`.

        `numerics` holds `hardware`, `versions`, `backend`, `precision`, `threads`, `processes` and
        `micro_batch`. `numerics_changed` lists `{"step", "keys"}` for each resume that could not keep them.
        """
        content = try_json(self._provenance)
        return content if isinstance(content, dict) else {}

    def add_provenance(self, **entries: Any) -> None:
        write_json(self._provenance, self.provenance() | entries)


def _metrics_line(record: dict[str, Any]) -> bytes:
    """JSON has no NaN, so what is not a number is null."""
    return json_line(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    )
