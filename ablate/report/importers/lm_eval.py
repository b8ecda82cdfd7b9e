"""lm-eval's results and samples, and lighteval's results and details, which have much the same form."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ablate.report.importers import DEFAULT_DATASET, File, Found, NotScores
from ablate.report.importers.core.evaluations import (
    TIME,
    Evaluation,
    Trace,
    add_evaluations,
    add_unreadable,
    means,
    objects,
    packed,
    section,
    time_of,
)
from ablate.report.importers.core.samples import metric_name, read_samples
from ablate.report.units import counted
from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.spec.reader.cells import number

_RESULTS = re.compile(rf"(?P<label>.+)_{TIME}\.json")
_SAMPLES = re.compile(rf"(samples|details)_(?P<task>.+)_{TIME}\.(jsonl|jsonl\.gz|parquet)")
_LIGHTEVAL_TASK = re.compile(r"(?:[^|]+\|)?(?P<name>[^|]+)\|(?P<shots>\d+)")  # suite|task|few-shot examples
_OF_A_LAUNCH = ("model_args", "random_seed", "numpy_seed", "torch_seed", "fewshot_seed")

Samples = dict[tuple[str, str], File]  # by launch and task


def claims(file: File) -> bool:
    if _is_samples(file):
        return True
    dated = _RESULTS.fullmatch(file.path.name)
    if dated and dated["label"] == "results" and not file.named:
        return True
    if dated or (file.named and file.path.suffix.lower() == ".json"):
        try:
            return _has_tasks(file.json)
        except UserError:
            return bool(dated)  # to be named as damaged, under the right run
    return False


def read_together(found: Found, files: list[File]) -> None:
    """Read results with the samples that were written beside them, and then samples that stand alone."""
    samples: Samples = {}
    results = []
    for file in files:
        if _is_samples(file):
            dated = _SAMPLES.fullmatch(file.path.name)
            samples[_launch(file), dated["task"] if dated else file.path.name] = file
        else:
            results.append(file)
    evaluations = []
    for file in results:
        try:
            evaluations += _read_results(found, file, samples)
        except NotScores as error:
            found.skipped.append(str(error))
        except UserError as error:
            add_unreadable(found, file, error)
    for file in samples.values():
        if file.path.suffix == ".parquet":
            found.skipped.append(f"{file.path}: lighteval's details are read only with their results")
            continue
        try:
            evaluations.append(_from_samples(found, file))
        except UserError as error:
            add_unreadable(found, file, error)
    add_evaluations(found, evaluations)


def _launch(file: File) -> str:
    """Return what the files of one launch share. lighteval puts them in `results/` and `details/`."""
    time = time_of(file)
    return "/".join(
        [*(part for part in file.path.parent.parts if part not in ("results", "details", time)), time]
    )


def _is_samples(file: File) -> bool:
    if _SAMPLES.fullmatch(file.path.name):
        return True
    if file.named and file.path.suffix.lower() == ".jsonl":
        with suppress(UserError, StopIteration):
            row = next(read_rows(file.path))[1]
            return "doc_id" in row and bool(row.keys() & {"filter", "filtered_resps"})
    return False


def _has_tasks(content: Any) -> bool:
    by_task = section(content, "results")
    return bool(by_task) and all(isinstance(scores, dict) for scores in by_task.values())


def _read_results(found: Found, file: File, samples: Samples) -> list[Evaluation]:
    """Read each task as a benchmark, and take the samples that belong to it out of `samples`."""
    path, content = file.path, file.json
    tasks = section(content, "results") if _has_tasks(content) else {}
    scores = {task: _scores(found, content, task, path) for task in tasks}
    if not any(scores.values()):
        raise NotScores(f"{path}: its results hold no score of the form results.TASK.METRIC")
    # A group with its own score, such as `mmlu`, stands for its tasks.
    members = {task: _members(content, task) for task in tasks if scores[task]}
    dated = _RESULTS.fullmatch(path.name)
    model = content.get("model_name") or section(content, "config_general").get("model_name") or ""
    evaluations = []
    for task in members:
        if len(tasks) > 1 and (task == "all" or ":_average" in task):
            found.skipped.append(f"{path}: {task} is an average")
        elif any(task in parts for parts in members.values()):
            found.skipped.append(f"{path}: {task} is counted in its group")
        else:
            lighteval = _LIGHTEVAL_TASK.fullmatch(task)
            shots = int(lighteval["shots"]) if lighteval else section(content, "n-shot").get(task)
            parts = [task, *members[task]]
            sizes = [section(content, "n-samples", part).get("effective") for part in parts]
            sizes.append(section(content, "config_tasks", task).get("effective_num_docs"))  # lighteval's
            logged = {part: samples.pop((_launch(file), part), None) for part in parts}
            paths = {part: each.path for part, each in logged.items() if each}
            evaluation = Evaluation(
                file,
                task=lighteval["name"] if lighteval else task,
                model=str(model),
                label=dated["label"] if dated and dated["label"] != "results" else "",
                scores=scores[task],
                questions=sum(size for size in sizes if type(size) is int and size > 0) or None,
                settings=_decoding(content) | ({"num_fewshot": shots} if type(shots) is int else {}),
                launch=[section(content, "config").get(key) for key in _OF_A_LAUNCH],
                read_traces=partial(_read_group, paths) if paths else None,
                is_only_task=len(tasks) == 1,
            )
            evaluations.append(evaluation)
    return evaluations


def _scores(found: Found, content: dict[str, Any], task: str, path: Path) -> dict[str, float | None]:
    """Return a task's scores, and note the directions that the file states."""
    entries = section(content, "results", task)
    has_filters = any("," in key for key in entries)  # then a key without one is a name or a count
    scores = {}
    for key, value in entries.items():
        metric, comma, filter_name = key.partition(",")
        is_metric = bool(comma) if has_filters else type(value) in (int, float)
        if not is_metric or isinstance(value, list | dict) or not found.is_score(metric):
            continue
        name = metric_name(metric, filter_name)
        scores[name] = number(value, f"{path}: {key} of {task}")
        higher = _stated_directions(content, task).get(metric)
        if isinstance(higher, bool):
            found.directions[name] = "higher" if higher else "lower"
    return scores


def _decoding(content: dict[str, Any]) -> dict[str, Any]:
    """Return how the answers were generated. The report warns where arms differ in it."""
    settings = dict(
        section(content, "config_general", "model_config", "generation_parameters")
    )  # lighteval's
    if "gen_kwargs" in section(content, "config"):
        settings["gen_kwargs"] = str(content["config"]["gen_kwargs"] or "none")
    if "chat_template" in content:
        settings["apply_chat_template"] = bool(content["chat_template"])
    return settings


def _stated_directions(content: dict[str, Any], task: str) -> dict[str, Any]:
    """Return for each metric whether higher is better."""
    stated = dict(section(content, "higher_is_better", task))
    for metric in objects(section(content, "config_tasks", task).get("metrics")):  # lighteval's
        higher = metric.get("higher_is_better")
        stated |= higher if isinstance(higher, dict) else {str(metric.get("metric_name")): higher}
    return stated


def _members(content: dict[str, Any], group: str) -> list[str]:
    """Return the tasks and groups within a group, at any depth."""
    found = [group]
    for name in found:  # it grows as groups are opened
        parts = section(content, "group_subtasks").get(name)
        if isinstance(parts, list):
            found += [str(part) for part in parts if str(part) not in found]
    return found[1:]


def _read_group(paths: dict[str, Path]) -> list[Trace]:
    """Return the questions of one task or several. Each task counts its own from 0."""
    if len(paths) == 1:
        return read_samples(*paths.values())
    pairs = ((task, each) for task, path in paths.items() for each in read_samples(path))
    return [each | {"id": f"{task}/{each['id']}"} for task, each in pairs]


def _from_samples(found: Found, file: File) -> Evaluation:
    traces = read_samples(file.path)
    scores = {name: mean for name, mean in means(traces).items() if found.is_score(name)}
    if not scores:
        raise UserError(f"{file.path}: no score is one number for each question; import its results file")
    note = "Samples without their results file are scored by the mean over their questions."
    if note not in found.notes:
        found.notes.append(note)
    dated = _SAMPLES.fullmatch(file.path.name)
    lacking = sum(any(each["metrics"].get(name) is None for name in scores) for each in traces)
    return Evaluation(
        file,
        task=dated["task"] if dated else DEFAULT_DATASET,
        scores={**scores},
        questions=len(traces),
        read_traces=packed(traces),
        fault=f"the means leave out {counted(lacking, 'question')} without a score" if lacking else None,
    )
