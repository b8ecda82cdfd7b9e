"""One evaluation's scores as JSON: an object of numbers, or the `results` of lm-eval and lighteval."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.report.importers import File, Found, NotScores, Place, tables
from ablate.report.units import listed
from ablate.scores.vocabulary import bookkeeping, direction_of, split_of, words
from ablate.spec.errors import UserError
from ablate.spec.reader import read_json
from ablate.spec.reader.cells import number

FALLBACK = True
_LIGHTEVAL_TASK = re.compile(r"(?:[^|]+\|)?(?P<name>[^|]+)\|(?P<shots>\d+)")  # suite|task|few-shot examples


def claims(file: File) -> bool:
    """Whether it is JSON that the user picked. Any other JSON may hold numbers too."""
    return file.named and file.path.suffix.lower() == ".json"


def read(found: Found, file: File) -> None:
    path, place = file.path, file.place
    content = read_json(path)
    if not isinstance(content, dict):
        return tables.read(found, file)
    by_task = _section(content, "results")
    if by_task and all(isinstance(scores, dict) for scores in by_task.values()):
        return _read_tasks(found, path, place, content)
    split = content.get("split")
    if isinstance(split, str):
        place = replace(place, dataset=tables.with_split(place.dataset, split))
    content = _flat(_section(content, "metrics") or content)
    nested = [key for key, value in content.items() if isinstance(value, dict | list)]
    unread = f"what is nested under {listed(nested)} is not read"
    numbers = _numbers(content)
    if nested and all(bookkeeping(name) and name not in found.wanted for name in numbers):
        raise NotScores(f"{path}: holds no score at its top level, and {unread}")
    scores = {name: value for name, value in numbers.items() if found.is_score(name)}
    if not scores:
        raise NotScores(f"{path}: holds no scores")
    if nested:
        found.skipped.append(f"{path}: {unread}")
    for name, value in scores.items():
        found.add_score(place, name, number(value, str(path)), str(path))
    found.cell(place).settings |= tables.conditions(content)
    return None


def _flat(content: dict[str, Any]) -> dict[str, Any]:
    """Turn `{"test": {"acc": 1}}` into `test_acc`, and scores that are written as text into numbers."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and len(words(key)) == 1 and split_of(key):
            flat |= {f"{key}_{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    for key, value in flat.items():
        if isinstance(value, str) and direction_of(key):
            with suppress(UserError):  # such as the precision `bf16`
                flat[key] = number(value, key)
    return flat


def _read_tasks(found: Found, path: Path, place: Place, content: dict[str, Any]) -> None:
    """Read each task as a benchmark. A group with its own score, such as `mmlu`, stands for its tasks."""
    results = {task: _numbers(scores) for task, scores in content["results"].items()}
    groups = [tasks for group, tasks in _section(content, "group_subtasks").items() if results.get(group)]
    members = {str(task) for tasks in groups if isinstance(tasks, list) for task in tasks}
    has_score = False
    for task, scores in results.items():
        is_average = len(results) > 1 and (task == "all" or ":_average" in task)
        if is_average or task in members:
            why = "an average" if is_average else "counted in its group"
            found.skipped.append(f"{path}: {task} is {why}")
            continue
        lighteval = _LIGHTEVAL_TASK.fullmatch(task)
        dataset = lighteval["name"] if lighteval else task
        at = replace(place, dataset=(len(results) == 1 and place.dataset) or dataset)
        for key, value in scores.items():
            metric, _, chosen = key.partition(",")  # lm-eval writes `METRIC,FILTER`
            name = metric if chosen in ("", "none") else f"{metric} ({chosen})"
            if not found.is_score(metric):
                continue
            has_score = True
            found.add_score(at, name, number(value, str(path)), str(path))
            higher = _section(content, "higher_is_better", task).get(metric)
            if isinstance(higher, bool):
                found.directions[name] = "higher" if higher else "lower"
            shots = int(lighteval["shots"]) if lighteval else _numbers(_section(content, "n-shot")).get(task)
            size = _section(content, "n-samples", task).get("effective")
            found.cell(at).settings = {} if shots is None else {"num_fewshot": shots}
            found.cell(at).questions = size if type(size) is int else None
    if not has_score:
        raise NotScores(f"{path}: its results hold no score of the form results.TASK.METRIC")


def _section(content: Any, *keys: str) -> dict[str, Any]:
    """Return the object below `keys`, or an empty one."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def _numbers(content: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in content.items() if type(value) in (int, float)}
