"""The folder of one evaluation: a checkpoint on a benchmark."""

import gzip
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, FiniteFloat, ValidationError

from ablate.spec.version import FORMAT, require_known_format
from ablate.store import files

Point = tuple[FiniteFloat, FiniteFloat]


class Chart(BaseModel):
    """A task's plot of one evaluation. The report draws all arms' in one figure, as means over seeds."""

    title: str
    x: str  # the axes' labels
    y: str
    points: list[Point]  # the policy's own: one point, or a line
    references: dict[str, list[Point]] = {}  # points or lines that no policy changes, by name


class CellSummary(BaseModel):
    """`summary.json`. It is written last, so a cell that has it is complete."""

    format: int = FORMAT
    n: int | None = None  # questions
    metrics: dict[str, float | None]
    tables: dict[str, list[dict[str, Any]]] = {}  # the task's own, as rows under a title
    references: dict[str, dict[str, FiniteFloat | None]] = {}  # the metrics of methods that are no model
    charts: dict[str, Chart] = {}
    settings: dict[str, Any] = {}  # decoding
    environment: dict[str, Any] = {}  # `backend`, `hardware`, `versions`, `precision`


class QuestionScores(BaseModel):
    """`scores.json`: each metric for each question, averaged over its samples. Ids are unique."""

    ids: list[str]
    metrics: dict[str, list[float | None]]


class CellFolder:
    """An evaluation's summary, scores and traces.

    A trace has `id`, `sample`, `prompt` (text or messages), `turns` (each a `text` and an `observation`),
    `ending`, `components`, `metrics`, its row's other `columns`, and whatever its task adds. Older and
    imported traces have no `columns`, and a task may use that key for something else.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary_file = path / "summary.json"
        self.scores_file = path / "scores.json"
        self._plain = path / "traces.jsonl"
        self._compressed = path / "traces.jsonl.gz"
        self._partial = path / ".traces.partial"
        self._by_vllm = path / ".traces.vllm"

    def summary(self) -> CellSummary | None:
        """Return the summary, or None if the evaluation is unfinished or the file is damaged."""
        content = files.try_json(self.summary_file)
        require_known_format(self.summary_file, content)
        try:
            return CellSummary.model_validate(content)
        except ValidationError:
            return None

    def scores(self) -> QuestionScores | None:
        return files.intact_model(QuestionScores, self.scores_file)

    @property
    def traces_file(self) -> Path:
        return self._compressed if self._compressed.exists() else self._plain

    def traces(self) -> Iterator[dict[str, Any]]:
        return files.read_records(self.traces_file)

    def resume(self, multiple_of: int) -> int:
        """Cut an interrupted evaluation back to whole batches, and return how many traces it keeps."""
        self.path.mkdir(parents=True, exist_ok=True)
        kept = size = offset = 0
        for count, line in enumerate(files.whole_lines(self._partial), 1):
            offset += len(line)
            if count % multiple_of == 0:
                kept, size = count, offset
        with self._partial.open("ab") as partial:
            partial.truncate(size)
        return kept

    def began_with(self) -> str | None:
        """Return the generator of an interrupted evaluation's traces, if there are any."""
        if not self.appended_bytes():
            return None
        return "vllm" if self._by_vllm.exists() else "transformers"

    def begin(self, generator: str) -> None:
        """Note the generator of the traces to come. Those of another are dropped, so that none are mixed."""
        if self.began_with() != generator:
            self._partial.unlink(missing_ok=True)
            self._by_vllm.unlink(missing_ok=True)
        if generator == "vllm":
            self.path.mkdir(parents=True, exist_ok=True)
            self._by_vllm.touch()

    def append(self, traces: list[dict[str, Any]]) -> None:
        with self._partial.open("ab") as partial:
            partial.write(b"".join(map(files.json_line, traces)))

    def appended_bytes(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def appended(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, files.whole_lines(self._partial))

    def close_traces(self, compress: bool) -> None:
        self._compressed.unlink(missing_ok=True)
        if not compress:
            self._partial.replace(self._plain)
            return
        with (
            files.replacing(self._compressed) as scratch,
            gzip.open(scratch, "wb") as packed,
            self._partial.open("rb") as partial,
        ):
            shutil.copyfileobj(partial, packed)
        self._partial.unlink()

    def copy_traces(self, source: "CellFolder") -> None:
        """Take over another cell's traces, compressed."""
        if source.traces_file == source._compressed:
            shutil.copyfile(source.traces_file, self._compressed)
        else:
            shutil.copyfile(source.traces_file, self._partial)
            self.close_traces(compress=True)

    def finish(self, summary: CellSummary, scores: QuestionScores | None, config: dict[str, Any]) -> None:
        if scores:
            files.write_text(self.scores_file, scores.model_dump_json())
        settings = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files.write_text(self.path / "config.yaml", settings)
        lines = [f"{name}: {value}\n" for name, value in summary.metrics.items() if value is not None]
        files.write_text(self.path / "metric_score.txt", "".join(lines))
        self._by_vllm.unlink(missing_ok=True)
        files.write_json(self.summary_file, summary.model_dump())
