"""Turns and tool calls of the cells that were stored without them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ablate.report.results import TRACE_FAULTS
from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.counts import COUNTS, counts_of
from ablate.scores.sheets import Sheets

LENGTH = "completion_tokens"  # it marks ablate's own evaluations; imported traces have no real turns


class TraceCounts:
    """Counts them in each cell's traces, at most once."""

    def __init__(self, sheets: Sheets) -> None:
        self._sheets = sheets
        self._means: dict[str, dict[str, float]] = {}

    def checkpoints(self, stored: Iterable[Checkpoint]) -> list[Checkpoint]:
        return [
            Checkpoint(c.step, {name: list(map(self._whole, found)) for name, found in c.evaluations.items()})
            for c in stored
        ]

    def _whole(self, evaluation: Evaluation) -> Evaluation:
        metrics, path = evaluation.summary.metrics, str(evaluation.folder.path)
        if LENGTH not in metrics or COUNTS.keys() <= metrics.keys():
            return evaluation
        if path not in self._means:
            self._means[path] = self._count(evaluation)
        summary = evaluation.summary.model_copy(update={"metrics": self._means[path] | metrics})
        return replace(evaluation, summary=summary)

    def _count(self, evaluation: Evaluation) -> dict[str, float]:
        """Add the counts to the cell's sheet, and return their means. Without whole traces there are none."""
        sheet, samples = self._sheets.of(evaluation), evaluation.summary.settings.get("samples", 1)
        try:
            counts = [counts_of(trace) for trace in evaluation.folder.traces()]
        except (*TRACE_FAULTS, AttributeError):
            return {}
        if not (sheet and counts and isinstance(samples, int)) or len(counts) != len(sheet.ids) * samples:
            return {}
        names = [name for name in COUNTS if name not in evaluation.summary.metrics]
        for name in names:
            sheet.add(name, np.reshape([found[name] for found in counts], (-1, samples)).mean(axis=1))
        return {name: float(sheet.columns[name].mean()) for name in names}
