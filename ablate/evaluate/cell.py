"""Evaluates one checkpoint on one benchmark, a batch of rows at a time."""

import os
import pickle
import random
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

from transformers import set_seed

from ablate.evaluate.traces import GENERATION_METRICS, make_trace, means, question_scores
from ablate.rewards.weights import Scores
from ablate.rollout.backends.base import Backend, Gradual, Ranker, Stream
from ablate.rollout.codec import Codec
from ablate.rollout.loop import Batch, play_batches
from ablate.rollout.overlap import Overlap
from ablate.scores.counts import COUNTS
from ablate.spec.config import EvalConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.store.cells import CellFolder, CellSummary
from ablate.store.files import write_json
from ablate.tasks.base import Task
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.components.early import EarlyScores
from ablate.tasks.scorer import Scorer

BATCHES_AT_ONCE = 4  # of single turns, so that waiting ones can take the rows of those that have ended


@dataclass
class CellEvaluation:
    """The work on one cell: `generate` its traces, and then `finish` it."""

    folder: CellFolder
    rows: Sequence[Row]
    scorer: Scorer
    settings: EvalConfig
    context: Context = field(default_factory=Context)

    def generate(
        self,
        backend: Backend | Ranker | Stream,
        codec: Codec,
        on_progress: Callable[[int], None],
        overlap: Overlap | None = None,
    ) -> None:
        """Append a trace for each question and sample, going on from where an earlier attempt stopped."""
        settings = self.settings
        samples, questions = settings.samples, max(1, settings.batch_size // settings.samples)
        scored_together = questions * samples
        if isinstance(backend, Gradual) and self.scorer.task._has_one_turn:
            questions *= BATCHES_AT_ONCE
        context = replace(self.context, tokenizer=codec.tokenizer)
        done = self.folder.resume(questions * samples) // samples

        early: EarlyScores | None = None

        def batches() -> Iterator[Batch]:
            nonlocal early
            for first in range(done, len(self.rows), questions):
                rows = self.rows[first : first + questions]
                set_seed(derive_seed("eval", settings.seed, first))
                if overlap and isinstance(backend, Gradual):
                    seed = derive_seed("scores", settings.seed, first)
                    overlap.scoring = early = self.scorer.early_scores(context, seed)
                yield rows, [derive_seed("question", settings.seed, first + n) for n in range(len(rows))]

        reached = done
        for episodes in play_batches(self.scorer.task, batches(), samples, backend, codec, overlap):
            if isinstance(backend, Stream):  # later batches have drawn random numbers meanwhile
                set_seed(derive_seed("scores", settings.seed, reached))
            for first in range(0, len(episodes), scored_together):
                batch = episodes[first : first + scored_together]
                scored = zip(batch, self.scorer.score(batch, samples, context, early), strict=True)
                self.folder.append([make_trace(self.scorer, episode, scores) for episode, scores in scored])
            reached += len(episodes) // samples
            on_progress(reached)

    def finish(self, environment: dict[str, Any], labels: dict[str, Any], compress: bool) -> None:
        """Write the scores and the summary of the traces. Then the cell is done."""
        task, folder = self.scorer.task, self.folder
        directions = self.scorer.directions | GENERATION_METRICS
        directions |= {name: way for name, way in COUNTS.items() if name not in directions}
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
                    raise UserError(f"the reference {name} has {metric}, which is not a metric; {hint}")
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
