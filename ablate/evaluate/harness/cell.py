"""Evaluates one checkpoint on one benchmark of lm-eval, and stores the result as any other cell."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED

from ablate.evaluate.columns import kept_columns
from ablate.evaluate.harness.model import Answers, HarnessModel
from ablate.evaluate.harness.tasks import Benchmark, scores_of
from ablate.report.importers.core.evaluations import Trace, is_mean, means, trace
from ablate.report.importers.core.samples import response_of
from ablate.rollout.policy import Policy
from ablate.spec.plan import HarnessFacts
from ablate.spec.secrets import values_to_hide
from ablate.store.cells import CellFolder, CellSummary, QuestionScores


@dataclass
class HarnessEvaluation:
    """The work on one cell: `run` the harness, and then `finish` with its results."""

    folder: CellFolder
    benchmark: Benchmark
    facts: HarnessFacts
    limit: int | None

    def __post_init__(self) -> None:
        self._answers_file = self.folder.path / ".answers.partial"

    def run(self, model: Any, policy: Policy, on_progress: Callable[[float], None]) -> dict[str, Any]:
        """Return the harness's results. `on_progress` gets the share of the work that is done."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        # All samples come from one random stream, so a benchmark that samples starts again.
        answers = Answers(None if self.facts.samples else self._answers_file, on_progress)
        settings = self.benchmark.settings
        wrapped = HarnessModel(model, policy.load_codec(), policy.config.model, settings, answers)
        torch.manual_seed(DEFAULT_OTHER_SEED)
        return self.benchmark.run(wrapped, self.limit)

    def finish(
        self, results: dict[str, Any], environment: dict[str, Any], labels: dict[str, Any], compress: bool
    ) -> None:
        """Write the traces, the scores and the summary. Then the cell is done."""
        parts, traces = self.benchmark.parts(), self._traces(results)
        metrics = {
            part.metric(metric, filter_name): _number(value)
            for part in parts
            for metric, filter_name, value in scores_of(results, part)
        }
        # For BLEU or a perplexity, a question holds only what the score of the corpus is made from.
        averages = means(traces)
        paired = [name for name, value in metrics.items() if is_mean(value, averages.get(name))]
        for each in traces:
            each["metrics"] = {name: value for name, value in each["metrics"].items() if name in paired}
        scores = QuestionScores(
            ids=[each["id"] for each in traces],
            metrics={name: [each["metrics"].get(name) for each in traces] for name in paired},
        )
        unused = {"file", "limit", "batch_size", "confirm_run_unsafe_code"}
        settings = self.benchmark.settings.model_dump(exclude=unused)
        shots = {task.config.num_fewshot for task in self.benchmark.tasks.values()}
        if len(shots) == 1:
            settings["num_fewshot"] = shots.pop()
        versions = environment["versions"] | {"lm_eval": self.facts.version}
        environment = environment | {"versions": versions}
        summary = CellSummary(n=len(traces), metrics=metrics, settings=settings, environment=environment)
        self.folder.resume(multiple_of=len(traces) + 1)  # drops the traces of an attempt that ended here
        self.folder.append(traces)
        self.folder.close_traces(compress)
        self.folder.finish(summary, scores, labels | settings)
        self._answers_file.unlink(missing_ok=True)

    def _traces(self, results: dict[str, Any]) -> list[Trace]:
        """Return a trace for each question, with its scores under all filters."""
        traces: dict[str, Trace] = {}
        has_several = len(self.benchmark.tasks) > 1  # each task counts its questions from 0
        keys = values_to_hide()
        for part in self.benchmark.parts():
            for task in part.tasks:
                for row in results["samples"][task]:
                    question = f"{task}/{row['doc_id']}" if has_several else str(row["doc_id"])
                    if question not in traces:
                        own = trace(question, row["arguments"][0][0], response_of(row), row["target"], {})
                        columns = kept_columns(row["doc"], (), keys)
                        traces[question] = own | {"ending": "answered", "components": {}, "columns": columns}
                    for metric in row["metrics"]:
                        traces[question]["metrics"][part.metric(metric, row["filter"])] = _number(row[metric])
        return list(traces.values())


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real | np.bool_) and math.isfinite(value) else None
