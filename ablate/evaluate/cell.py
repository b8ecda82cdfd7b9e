"""Evaluates one checkpoint on one benchmark, a batch of rows at a time."""

import os
import pickle
import random
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

from transformers import set_seed

from ablate.evaluate.traces import GENERATION_METRICS, make_trace, means, question_scores
from ablate.rewards.weights import Scores
from ablate.rollout.backends.base import Backend, Ranker
from ablate.rollout.backends.selection import local_backend
from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.config import EvalConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.version import library_versions
from ablate.store.cells import CellFolder, CellSummary
from ablate.store.files import write_json
from ablate.tasks.base import Task
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.scorer import Scorer


class Backends:
    """The backends of one checkpoint, which is loaded in this process at most once, or held by a server."""

    def __init__(self, names: list[str]) -> None:
        """`names` are what a server may call it besides its folder, such as its name on the hub."""
        self._names = names
        self._model: Any = None

    def open(
        self, task: Task, policy: Policy, codec: Codec, settings: EvalConfig, machine: Machine
    ) -> tuple[Backend | Ranker, dict[str, Any]]:
        """Return the backend, and the record of it that is kept with each score."""
        if settings.server.url:
            from ablate.rollout.backends.openai import ModelServer, ServedBackend

            server = ModelServer(settings.server, [str(policy.adapter or policy.base), *self._names])
            served = ServedBackend(server, codec, settings)
            # A server's hardware and precision cannot be seen from here.
            return served, {"backend": f"server ({served.dialect})", "versions": library_versions()}
        if self._model is None:
            self._model = policy.load_model(machine.dtype).to(machine.device)
            machine.prepare(self._model)
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k"})
        backend = local_backend(task, "test", self._model, codec, sampling, settings.batch_size, machine.fast)
        return backend, machine.describe()


@dataclass
class CellEvaluation:
    """The work on one cell: `generate` its traces, and then `finish` it."""

    folder: CellFolder
    rows: Sequence[Row]
    scorer: Scorer
    settings: EvalConfig
    context: Context = field(default_factory=Context)

    def generate(self, backend: Backend | Ranker, codec: Codec, on_progress: Callable[[int], None]) -> None:
        """Append a trace for each question and sample, going on from where an earlier attempt stopped."""
        settings = self.settings
        samples, questions = settings.samples, max(1, settings.batch_size // settings.samples)
        context = replace(self.context, tokenizer=codec.tokenizer)
        for first in range(self.folder.resume(questions * samples) // samples, len(self.rows), questions):
            batch = self.rows[first : first + questions]
            set_seed(derive_seed("eval", settings.seed, first))
            seeds = [derive_seed("question", settings.seed, first + n) for n in range(len(batch))]
            episodes = play(self.scorer.task, batch, samples, backend, codec, seeds)
            scored = zip(episodes, self.scorer.score(episodes, samples, context), strict=True)
            self.folder.append([make_trace(self.scorer, episode, scores) for episode, scores in scored])
            on_progress(first + len(batch))

    def finish(self, environment: dict[str, Any], labels: dict[str, Any], compress: bool) -> None:
        """Write the scores and the summary of the traces. Then the cell is done."""
        task, folder = self.scorer.task, self.folder
        directions = self.scorer.directions | GENERATION_METRICS
        scores = question_scores(folder.appended(), directions, self.settings.samples)
        decoding = self.settings.model_dump(include={"samples", "temperature", "top_p", "top_k"})
        decoding |= task.config.model_dump(include={"max_completion_length", "max_turn_length", "max_turns"})
        decoding |= task.eval_settings()
        summary = CellSummary(
            n=len(scores.ids),
            metrics=means(scores),
            tables=task.tables(folder.appended()),
            references=self._references(directions),
            charts=task.charts(folder.appended(), self.rows),
            settings=decoding,
            environment=environment,
        )
        for name, content in task.documents(folder.appended()).items():
            write_json(folder.path / name, content)
        folder.close_traces(compress)
        folder.finish(summary, scores, labels | decoding | {"seed": self.settings.seed})

    def _references(self, metrics: Collection[str]) -> dict[str, Scores]:
        references = self.scorer.task.references(self.rows)
        for name, scores in references.items():
            for metric in scores:
                if metric not in metrics:
                    hint = suggest(metric, metrics)
                    raise UserError(f"the reference {name} has {metric}, which is no metric; {hint}")
        return references


class SpooledRows(Sequence[Row]):
    """Rows kept in a temporary file in `folder`, so that a large benchmark takes little memory.

    The file has no name, so nothing else can write to it, and it goes with the process.
    """

    def __init__(self, rows: Iterable[Row], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._in_memory: dict[int, Row] = {}  # rows with a task's own objects that cannot be pickled
        self.columns: dict[str, None] = {}  # of all rows, in order
        for number, row in enumerate(rows):
            self.columns |= dict.fromkeys(column_names([row]))
            try:
                content = pickle.dumps(row)
            except (pickle.PicklingError, TypeError, AttributeError):
                content, self._in_memory[number] = b"", row
            self._offsets.append(self._offsets[-1] + self._file.write(content))
        self._file.flush()
        self._shown: Sequence[int] = range(len(self._offsets) - 1)

    def keep(self, numbers: Sequence[int]) -> None:
        self._shown = numbers

    def __len__(self) -> int:
        return len(self._shown)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(self._read, self._shown[index]))
        return self._read(self._shown[index])

    def _read(self, number: int) -> Row:
        start, end = self._offsets[number : number + 2]
        if start == end:
            return self._in_memory[number]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row


def subsample(count: int, limit: int | None) -> Sequence[int]:
    """Return sorted row numbers, the same for every arm and seed. A smaller limit picks a subset."""
    if limit is None:
        return range(count)
    numbers = array("q", range(count))
    random.Random(0).shuffle(numbers)
    return sorted(numbers[:limit])


def benchmark_rows(task: Task, source: str | None, limit: int | None, folder: Path) -> SpooledRows:
    """Return the rows to evaluate, which are kept on disk in `folder`."""
    rows = SpooledRows(task.iter_rows(source, "test"), folder)
    rows.keep(subsample(len(rows), limit))
    return rows
