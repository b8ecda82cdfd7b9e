"""What the evaluation harnesses have in common: dated files, retries, and a score for each question."""

import math
import pickle
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from ablate.report.importers import File, Found, Place
from ablate.report.importers.core.names import run_place
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.spec.errors import UserError

Trace = dict[str, Any]

TIME = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"
_MERE_NAMES = {"results", "details", "logs", "", ".", ".."}
_ROUNDING = 1e-4


@dataclass
class Evaluation:
    """One model on one task, as one file tells it."""

    file: File
    task: str
    model: str = ""
    label: str = ""  # what a dated file's name says of the run
    scores: dict[str, float | None] = field(default_factory=dict)
    questions: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    launch: Any = None  # what else a retry has the same, though arms may differ in it
    read_traces: Callable[[], list[Trace]] | None = None
    is_only_task: bool = True  # then the path may name the benchmark
    fault: str | None = None  # why it is not whole


def time_of(file: File) -> str:
    """Return the time in a file's name, or "" if it has none."""
    match = re.search(TIME, file.path.name)
    return match[0] if match else ""


def section(content: Any, *keys: str) -> dict[str, Any]:
    """Return the JSON object below `keys`, or an empty one."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def objects(value: Any) -> list[dict[str, Any]]:
    """Return the JSON objects in a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def trace(question: Any, prompt: Any, text: Any, target: Any, scores: dict[str, float | None]) -> Trace:
    turns = [{"text": str(text), "observation": None}]
    return {
        "id": str(question),
        "sample": 0,
        "prompt": str(prompt),
        "turns": turns,
        "metrics": scores,
        "target": target,
    }


def means(traces: list[Trace]) -> dict[str, float]:
    """Return each metric's mean over the questions that have it."""
    pairs = (item for each in traces for item in each["metrics"].items() if item[1] is not None)
    return {name: fmean(values) for name, values in grouped(pairs).items()}


def packed(traces: list[Trace]) -> Callable[[], list[Trace]]:
    """Return what gives `traces` back. They wait compressed, so that their file is parsed only once."""
    content = zlib.compress(pickle.dumps(traces), level=1)
    return lambda: pickle.loads(zlib.decompress(content))


def place_of(file: File, label: str = "", model: str = "") -> Place:
    """Return the run of a file. A dated name tells none, so its folders, `label` and `model` do."""
    if not time_of(file):
        return file.place
    folders = file.path.relative_to(file.root).parts[:-1]
    # lm-eval names a folder for the model's path, with `__` for each slash.
    parts = re.split("__|/", "/".join([*folders, label, model]))
    return file.given.over(run_place([part for part in parts if part not in _MERE_NAMES], file.root.name))


def add_unreadable(found: Found, file: File, error: UserError) -> None:
    found.add_damage(place_of(file), str(error))


def add_evaluations(found: Found, evaluations: list[Evaluation]) -> None:
    """Add their scores. Of retries in one folder the largest counts, and of those the latest."""
    models = grouped(dict.fromkeys(((e.file.path.parent, e.label), e.model) for e in evaluations if e.model))
    tries: dict[tuple[Place, str], list[Evaluation]] = {}
    for each in evaluations:
        folder = each.file.path.parent
        is_unnamed = folder == each.file.root and not each.label
        needs_model = is_unnamed or len(models.get((folder, each.label), ())) > 1
        place = place_of(each.file, each.label, each.model if needs_model else "")
        place = replace(place, dataset=(each.is_only_task and place.dataset) or each.task)
        # Only a dated name shows a file to be a retry. Other files with two scores for one cell are refused.
        origin = folder if time_of(each.file) else each.file.path
        tries.setdefault(
            (place, repr([origin, each.task, each.model, each.settings, each.launch])), []
        ).append(each)
    for (place, _), retries in tries.items():
        kept = max(retries, key=lambda e: (bool(e.scores), e.questions or 0, time_of(e.file)))
        for other in retries:
            if other is not kept:
                found.skipped.append(
                    f"{other.file.path}: a retry of {kept.task}; {kept.file.path.name} counts"
                )
        _add(found, place, kept)


def _add(found: Found, place: Place, evaluation: Evaluation) -> None:
    origin, cell = str(evaluation.file.path), found.cell(place)
    for name, value in evaluation.scores.items():
        found.add_score(place, name, value, origin)
    if evaluation.fault:
        found.add_damage(Place(), f"{origin}: {evaluation.fault}")
    if not evaluation.scores:
        return
    cell.settings, cell.questions = evaluation.settings, evaluation.questions
    if evaluation.read_traces:
        try:
            traces = evaluation.read_traces()
            paired = _paired_metrics(found, evaluation, traces)
        except UserError as error:
            found.add_damage(Place(), f"{error}; {evaluation.task} has no score for each question")
            return
        if paired:
            cell.read_traces = packed(_with_only(traces, paired))


def _paired_metrics(found: Found, evaluation: Evaluation, traces: list[Trace]) -> list[str]:
    """Return the metrics that are the mean over the questions. An interval for any other would be wrong."""
    path, task = evaluation.file.path, evaluation.task
    if traces and evaluation.questions not in (None, len(traces)):
        raise UserError(f"{path}: counts {evaluation.questions:,} questions, but {len(traces):,} are logged")
    averages = means(traces)
    paired = [name for name, value in evaluation.scores.items() if is_mean(value, averages.get(name))]
    others = [name for name in evaluation.scores if name not in paired]
    if others:
        cause = "since the questions have no scores with that mean"
        found.skipped.append(f"{path}: on {task}, the paired interval of {listed(others)}, {cause}")
    return paired


def is_mean(score: float | None, mean: float | None) -> bool:
    """Whether a score is the `mean` over its questions, up to rounding."""
    return score is not None and mean is not None and math.isclose(score, mean, abs_tol=_ROUNDING)


def _with_only(traces: list[Trace], names: list[str]) -> list[Trace]:
    return [each | {"metrics": {name: each["metrics"].get(name) for name in names}} for each in traces]
