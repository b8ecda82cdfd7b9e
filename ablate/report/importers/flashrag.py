"""FlashRAG's result folders: `metric_score.txt`, `config.yaml` and `intermediate_data.json`."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ablate.report.importers import CUT_ADVICE, File, Found, FoundCell, Place
from ablate.report.importers.core.names import STEP_FOLDER, run_place
from ablate.report.importers.core.scan import seems_cut
from ablate.report.results import grouped
from ablate.spec.errors import UserError
from ablate.spec.reader import read_json, read_text, read_yaml
from ablate.spec.reader.cells import Ambiguous, number

SCORES, CONFIG, PREDICTIONS = FILES = ("metric_score.txt", "config.yaml", "intermediate_data.json")

_STAMPED = re.compile(r"(?:(?P<dataset>.+)_)?(?P<time>\d{4}(?:_\d\d){4})(?:_(?P<note>.+))?")
_NOTE_FIELD = re.compile(r"(?:^|_)(step|seed)_?(\d+)(?=_|$)")
_DEFAULT_NOTE = "experiment"  # FlashRAG's own, which names no arm
_MERE_FOLDERS = {"output", "outputs", "results"}
_SETTINGS = (
    "generation_params", "generator_max_input_len",
    "retrieval_method", "retrieval_topk", "split", "test_sample_num",
)  # fmt: skip


def claims(file: File) -> bool:
    """Whether it is a file of a result folder. One that has only begun has a config, and no score."""
    folder = file.path.parent
    if file.path.name not in FILES:
        return False
    if (folder / SCORES).exists():
        return True
    named = _STAMPED.fullmatch(folder.name) or STEP_FOLDER.fullmatch(folder.parent.name)
    return (folder / CONFIG).exists() and bool(named or "dataset_name" in _config(folder))


def read_together(found: Found, files: list[File]) -> None:
    """Read each folder once. Of the retries of one evaluation, the latest with a score counts."""
    places: dict[Path, Place] = {}
    for file in files:
        guess = _folder_place(file.path.parent, file.root)
        if file.folder_in_pattern:  # its name means something else
            guess = replace(guess, dataset=None, repeat=None)
        places.setdefault(file.path.parent, file.given.over(guess))
    cut = seems_cut(folder / SCORES for folder in places)
    cells = {folder: _read_folder(found, folder, cut=folder / SCORES in cut) for folder in places}
    for place, folders in grouped((place, folder) for folder, place in places.items()).items():
        folders.sort(key=_time)
        scored = [folder for folder in folders if cells[folder].metrics]
        if len(scored) > 1 and not all(map(_time, scored)):
            raise Ambiguous(f"{scored[0]} and {scored[1]} are the same cell; tell them apart with --pattern")
        kept = (scored or folders)[-1]
        found.put(place, cells[kept])
        found.skipped += [f"{folder}: a retry; {kept.name} counts" for folder in folders if folder != kept]


def _folder_place(folder: Path, source: Path) -> Place:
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


def _read_traces(path: Path) -> list[dict[str, Any]]:
    """Read `intermediate_data.json` as traces, if it is there."""
    traces = []
    content = read_json(path) if path.exists() else []
    for item in content if isinstance(content, list) else [content]:
        match item:
            case {"id": question_id, "output": {"metric_score": dict(scores)} as output}:
                text = str(output.get("final_response") or output.get("pred") or "")
                trace = {
                    "id": str(question_id),
                    "sample": 0,
                    "prompt": str(item.get("question", "")),
                    "turns": [{"text": text, "observation": None}],
                    "metrics": {name: number(value, str(path)) for name, value in scores.items()},
                    "pred": str(output.get("pred") or ""),
                    "golden_answers": _plain(item.get("golden_answers")),
                }
                traces.append(trace)
            case _:
                raise UserError(f"{path}: expected a list of items with an id and output.metric_score")
    if len({trace["id"] for trace in traces}) < len(traces):
        raise UserError(f"{path}: its ids are not unique, so questions cannot be paired")
    return traces


def _time(folder: Path) -> str:
    return stamped["time"] if (stamped := _STAMPED.fullmatch(folder.name)) else ""


def _read_folder(found: Found, folder: Path, cut: bool) -> FoundCell:
    path = folder / SCORES
    if not path.exists():
        found.skipped.append(f"{folder}: has no {SCORES}")
        return FoundCell()
    try:
        scores = _read_scores(path).items()
        metrics = {k: v for k, v in scores if found.is_score(k) and found.is_possible(k, v, str(path))}
        if cut:
            raise UserError(f"{path}: {CUT_ADVICE}")
    except UserError as error:
        found.skipped.append(str(error))
        return FoundCell(damaged=True)
    config = _config(folder)
    return FoundCell(
        metrics=metrics,
        settings=_plain({key: config[key] for key in _SETTINGS if key in config}),
        environment=_plain({"backend": config["framework"]}) if "framework" in config else {},
        read_traces=partial(_read_traces, folder / PREDICTIONS),
    )


def _read_scores(path: Path) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for count, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        name, _, text = (part.strip() for part in line.rpartition(":"))
        if not name or not text or text.endswith("."):
            raise UserError(f"{path}:{count}: expected `name: number`; the file may be cut short")
        value = number(text, f"{path}:{count}")
        if value is not None and metrics.setdefault(name, value) != value:
            raise UserError(f"{path}:{count}: {name} appears twice, with different values")
    if not metrics:
        raise UserError(f"{path}: holds no score")
    return metrics


def _config(folder: Path) -> dict[str, Any]:
    """Return a folder's config, or nothing if it is unreadable: it only adds warnings."""
    with suppress(UserError):
        return read_yaml(folder / CONFIG, foreign=True)
    return {}


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=str)
