"""One evaluation's scores as JSON: an object of numbers."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ablate.report.importers import File, Found, NotScores, tables
from ablate.report.importers.core.evaluations import section
from ablate.report.units import listed
from ablate.scores.vocabulary import bookkeeping, direction_of, split_of, words
from ablate.spec.errors import UserError
from ablate.spec.reader.cells import number

FALLBACK = True


def claims(file: File) -> bool:
    """Whether it is JSON that the user picked. Any other JSON may hold numbers too."""
    return file.named and file.path.suffix.lower() == ".json"


def read(found: Found, file: File) -> None:
    path, place = file.path, file.place
    content = file.json
    if not isinstance(content, dict):
        return tables.read(found, file)
    split = content.get("split")
    if isinstance(split, str):
        place = replace(place, dataset=tables.with_split(place.dataset, split))
    content = _flat(section(content, "metrics") or content)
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


def _numbers(content: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in content.items() if type(value) in (int, float)}
