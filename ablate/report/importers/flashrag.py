"""FlashRAG's result folders: `metric_score.txt`, `config.yaml` and `intermediate_data.json`."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.report.importers.endings import ADVICE, seems_cut
from ablate.report.importers.found import Found, FoundCell
from ablate.report.importers.names import STEP_FOLDER, Place, run_place
from ablate.spec.errors import UserError
from ablate.spec.reader import read_json, read_text, read_yaml
from ablate.spec.reader.numbers import Ambiguous, number

SCORES, CONFIG, PREDICTIONS = FILES = ("metric_score.txt", "config.yaml", "intermediate_data.json")

_STAMPED = re.compile(r"(?:(?P<dataset>.+)_)?(?P<time>\d{4}(?:_\d\d){4})(?:_(?P<note>.+))?")
_NOTE_FIELD = re.compile(r"(?:^|_)(step|seed)_?(\d+)(?=_|$)")
_DEFAULT_NOTE = "experiment"  # FlashRAG's own, which names no arm
_MERE_FOLDERS = {"output", "outputs", "results"}
_SETTINGS = (
    "generation_params", "generator_max_input_len",
    "retrieval_method", "retrieval_topk", "split", "test_sample_num",
)  # fmt: skip


def is_result_folder(folder: Path) -> bool:
    """An evaluation writes its config when it starts, so a folder may be one and have no score."""
    if (folder / SCORES).exists():
        return True
    named = _STAMPED.fullmatch(folder.name) or STEP_FOLDER.fullmatch(folder.parent.name)
    return (folder / CONFIG).exists() and bool(named or "dataset_name" in _config(folder))


def folder_place(folder: Path, source: Path) -> Place:
    parts = list(folder.relative_to(source).parts)
    if stamped := _STAMPED.fullmatch(folder.name):
        note = stamped["note"] or ""
        fields = {name: int(value) for name, value in _NOTE_FIELD.findall(note)}
        dataset = stamped["dataset"] or str(_config(folder).get("dataset_name") or folder.parent.name)
        label, above = _NOTE_FIELD.sub("", note).strip("_"), parts[:-1]
        if above and dataset.lower().startswith(above[-1].lower()):  # the benchmark's own folder
            dataset = stamped["dataset"] or above[-1]
            above.pop()
        elif above and above[-1].lower() in _MERE_FOLDERS:
            above.pop()
        elif label == _DEFAULT_NOTE and run_place(above, "").arm:
            label = ""
        run = run_place([*above, *filter(None, [label])], source.name)
        # The note's seed labels an evaluation of the same weights, not a training run.
        return Place(None, None, fields.get("step"), dataset, fields.get("seed")).over(run)
    whole_run = run_place(parts, source.name)
    if len(parts) == 1 or (parts and run_place(parts[-1:], "").arm != parts[-1]):
        dataset = _config(folder).get("dataset_name")
        if parts != [dataset]:  # the folder is named for the run, not for a benchmark
            return Place(dataset=dataset and str(dataset)).over(whole_run)
    return Place(dataset=folder.name).over(run_place(parts[:-1], source.name))


def read_folders(found: Found, places: dict[Path, Place]) -> None:
    tries = defaultdict(list)
    for folder, place in places.items():
        tries[place].append(folder)
    cut = seems_cut(folder / SCORES for folder in places)
    cells = {folder: _read_folder(found, folder, cut=folder / SCORES in cut) for folder in places}
    for place, folders in tries.items():
        folders.sort(key=_time)
        scored = [folder for folder in folders if cells[folder].metrics]
        if len(scored) > 1 and not all(map(_time, scored)):
            raise Ambiguous(f"{scored[0]} and {scored[1]} are the same cell; tell them apart with --pattern")
        kept = (scored or folders)[-1]
        found.put(place, cells[kept])
        found.skipped += [f"{folder}: a retry; {kept.name} counts" for folder in folders if folder != kept]


def read_predictions(path: Path) -> list[dict[str, Any]]:
    """`intermediate_data.json` as traces."""
    traces = []
    content = read_json(path)
    for item in content if isinstance(content, list) else [content]:
        match item:
            case {"id": question_id, "output": {"metric_score": dict(scores)} as output}:
                text = str(output.get("final_response") or output.get("pred") or "")
                traces.append(
                    {
                        "id": str(question_id),
                        "sample": 0,
                        "prompt": str(item.get("question", "")),
                        "turns": [{"text": text, "observation": None}],
                        "metrics": {name: number(value, str(path)) for name, value in scores.items()},
                        "pred": str(output.get("pred") or ""),
                        "golden_answers": _plain(item.get("golden_answers")),
                    }
                )
            case _:
                raise UserError(f"{path}: expected a list of items with an id and output.metric_score")
    if len({trace["id"] for trace in traces}) < len(traces):
        raise UserError(f"{path}: its ids are not unique, so questions cannot be paired")
    return traces


def _time(folder: Path) -> str:
    return stamped["time"] if (stamped := _STAMPED.fullmatch(folder.name)) else ""


def _read_folder(found: Found, folder: Path, cut: bool) -> FoundCell:
    if not (folder / SCORES).exists():
        found.skipped.append(f"{folder}: has no {SCORES}")
        return FoundCell()
    try:
        metrics = {
            name: value
            for name, value in _read_scores(folder / SCORES).items()
            if found.is_score(name) and found.is_possible(name, value, str(folder / SCORES))
        }
        if cut:
            raise UserError(f"{folder / SCORES}: {ADVICE}")
    except UserError as error:
        found.skipped.append(str(error))
        return FoundCell(damaged=True)
    config = _config(folder)
    return FoundCell(
        metrics=metrics,
        settings=_plain({key: config[key] for key in _SETTINGS if key in config}),
        environment=_plain({"backend": config["framework"]}) if "framework" in config else {},
        predictions=folder / PREDICTIONS if (folder / PREDICTIONS).exists() else None,
    )


def _read_scores(path: Path) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for count, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        name, _, text = (part.strip() for part in line.rpartition(":"))
        if not name or not text or text.endswith("."):
            raise UserError(f"{path}:{count}: expected `name: number`; the file may be cut short")
        if (value := number(text, f"{path}:{count}")) is not None and metrics.setdefault(
            name, value
        ) != value:
            raise UserError(f"{path}:{count}: {name} appears twice, with different values")
    if not metrics:
        raise UserError(f"{path}: holds no score")
    return metrics


def _config(folder: Path) -> dict[str, Any]:
    """The config only adds warnings, so a score does not depend on its being readable."""
    with suppress(UserError):
        return read_yaml(folder / CONFIG, foreign=True)
    return {}


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=str)
