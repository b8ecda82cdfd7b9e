"""Inspect's logs: one JSON object, or an `.eval` archive that holds its parts."""

import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ablate.report.importers import File, Found
from ablate.report.importers.core.evaluations import (
    TIME,
    Evaluation,
    Trace,
    add_evaluations,
    add_unreadable,
    objects,
    section,
    trace,
)
from ablate.spec.errors import UserError
from ablate.spec.reader.cells import number
from ablate.spec.reader.text import MAX_JSON_CHARACTERS

_OWN_NAME = re.compile(rf"{TIME}.*_[A-Za-z0-9]{{22}}\.json")  # it ends in the task's id
_ZSTANDARD = 93  # the number of this compression in a zip archive
_OF_A_TRACE = {"id", "epoch", "input", "output", "target"}
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


def claims(file: File) -> bool:
    suffix = file.path.suffix.lower()
    if suffix == ".eval" or _OWN_NAME.fullmatch(file.path.name):
        return True
    try:
        return file.named and suffix == ".json" and _is_log(file.json)
    except UserError:  # the importer that claims it names the fault
        return False


def read_together(found: Found, files: list[File]) -> None:
    evaluations = []
    for file in files:
        try:
            evaluations.append(_evaluation(found, file))
        except UserError as error:
            add_unreadable(found, file, error)
    add_evaluations(found, evaluations)


def _is_log(content: Any) -> bool:
    return all(isinstance(section(content, "eval").get(key), str) for key in ("task", "model"))


def _evaluation(found: Found, file: File) -> Evaluation:
    log = _read_log(file)
    if not _is_log(log):
        raise UserError(f"{file.path}: does not name a task and a model, so it is not an Inspect log")
    spec, results = log["eval"], section(log, "results")
    settings = {key: spec[key] for key in ("task_args", "model_generate_config") if spec.get(key)}
    if scorers := objects(spec.get("scorers")):
        settings["scorers"] = [scorer.get("name") for scorer in scorers]
    evaluation = Evaluation(file, spec["task"].rpartition("/")[2], spec["model"], settings=settings)
    if log.get("status") != "success":
        evaluation.fault = f"the evaluation did not finish; its status is {log.get('status', 'started')}"
        return evaluation
    evaluation.scores = {
        name: number(value, f"{file.path}: {name}")
        for name, metric, _, value in _metrics(log)
        if found.is_score(metric)
    }
    total, completed = results.get("total_samples"), results.get("completed_samples")
    if not evaluation.scores:
        evaluation.fault = "holds no score; run `inspect score` on it"
    elif type(total) is int and type(completed) is int and completed < total:
        evaluation.fault = (
            f"its scores are based on {completed:,} of {total:,} samples, since the others failed"
        )
    reductions = objects(log.get("reductions"))
    if reductions:
        evaluation.questions = len({each["sample_id"] for r in reductions for each in _reduced(r)})
        evaluation.read_traces = partial(_read_traces, file.path, log)
    elif type(total) is int:
        epochs = section(spec, "config").get("epochs")
        evaluation.questions = total // epochs if type(epochs) is int and epochs > 0 else total
    return evaluation


def _metrics(log: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], Any]]:
    """Yield each metric's name in the study, its own name, the entry of its scorer, and its value."""
    entries = objects(section(log, "results").get("scores"))
    names = {str(entry.get("name")) for entry in entries}
    for entry in entries:
        for metric in section(entry, "metrics"):
            scorer, reducer = str(entry.get("name")), entry.get("reducer")
            marks = [scorer] if len(names) > 1 and metric != "mean" else []
            if reducer not in (None, "mean"):
                marks.append(str(reducer))
            name = scorer if metric == "mean" else metric  # the mean of `f1` is the F1
            value = section(entry, "metrics", metric).get("value")
            yield f"{name} ({', '.join(marks)})" if marks else name, metric, entry, value


def _read_traces(path: Path, log: dict[str, Any]) -> list[Trace]:
    """Return each question with its first epoch's text, and its scores over all epochs."""
    scores: dict[str, dict[str, float | None]] = {}
    for name, _, entry, _ in _metrics(log):
        for reduction in objects(log.get("reductions")):
            if all(reduction.get(key) == entry.get(key) for key in ("scorer", "reducer")):
                for each in _reduced(reduction):
                    value = each.get("value")
                    value = value.get(entry.get("name")) if isinstance(value, dict) else value
                    scores.setdefault(each["sample_id"], {})[name] = _score(value)
    traces = {question: trace(question, "", "", None, values) for question, values in scores.items()}
    for sample in _samples(path, log):
        question = str(sample.get("id"))
        if question in scores and sample.get("epoch") == 1:
            prompt, text = _prompt(sample.get("input")), section(sample, "output").get("completion", "")
            traces[question] = trace(question, prompt, text, sample.get("target"), scores[question])
    return list(traces.values())


def _reduced(reduction: dict[str, Any]) -> list[dict[str, Any]]:
    return [each | {"sample_id": str(each.get("sample_id"))} for each in objects(reduction.get("samples"))]


def _score(value: Any) -> float | None:
    if isinstance(value, str):
        return _GRADES.get(value)
    return number(value, "a score") if isinstance(value, int | float) else None


def _prompt(given: Any) -> str:
    if isinstance(given, str):
        return given
    return "\n\n".join(str(message.get("content")) for message in objects(given))


def _read_log(file: File) -> Any:
    """Return a log. That of an archive comes without its samples."""
    path = file.path
    if path.suffix.lower() != ".eval":
        for sample in objects(section(file.json).get("samples")):
            for key in sample.keys() - _OF_A_TRACE:  # its events are most of a log, and would stay in memory
                del sample[key]
        return file.json
    with _opened(path) as archive:
        names = archive.namelist()
        # The header is written when the evaluation ends.
        log = section(
            _member(path, archive, "header.json" if "header.json" in names else "_journal/start.json")
        )
        if "reductions.json" in names:
            log["reductions"] = _member(path, archive, "reductions.json")
        return log


def _samples(path: Path, log: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() != ".eval":
        yield from objects(log.get("samples"))
        return
    with _opened(path) as archive:
        for name in archive.namelist():
            if name.startswith("samples/") and name.endswith("_epoch_1.json"):
                yield section(_member(path, archive, name))


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    faults = (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        OSError,
        EOFError,
        KeyError,
        ValueError,
        RuntimeError,
    )
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except faults:
        raise UserError(
            f"{path}: not a complete Inspect log; it may be cut short, so copy it again"
        ) from None


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> Any:
    """Return the JSON in one file of an archive. Before Python 3.14, `zipfile` cannot unpack Zstandard."""
    import pyarrow

    entry = archive.getinfo(name)
    if entry.file_size > MAX_JSON_CHARACTERS:
        raise UserError(f"{path}: {name} has over {MAX_JSON_CHARACTERS:,} bytes, the limit")
    if entry.compress_type != _ZSTANDARD:
        return json.loads(archive.read(entry))
    with path.open("rb") as raw:
        raw.seek(entry.header_offset + 26)  # to the lengths of its name and its extra field
        raw.seek(sum(struct.unpack("<HH", raw.read(4))), 1)
        content = pyarrow.decompress(raw.read(entry.compress_size), entry.file_size, "zstd", asbytes=True)
    if zlib.crc32(content) != entry.CRC:
        raise zipfile.BadZipFile(name)
    return json.loads(content)
