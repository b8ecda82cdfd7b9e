"""Joins what several sources hold, under the names that the user gives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ablate.report.importers import Found, FoundCell, FoundRun
from ablate.report.results import grouped
from ablate.report.units import listed
from ablate.spec.errors import UserError, suggest
from ablate.store.cells import QuestionScores

Value = TypeVar("Value")
Names = Mapping[str, str]  # each new name, by the old one


def joined(sources: dict[str, Found], names: Names) -> Found:
    """Return the results of all sources as one's. Runs with the same arm and seed are one run."""
    known = dict.fromkeys(name for found in sources.values() for name in _names_in(found))
    for old in names:
        if old not in known:
            raise UserError(f"--rename {old}: no such arm, benchmark or metric; {suggest(old, known)}")
    first = next(iter(sources.values()))
    whole = Found(first.wanted, first.metric, first.arms_by)
    metrics: list[set[str]] = []  # of each source
    for label, found in sources.items():
        found.runs = _renamed_runs(found.runs, names, label)
        _require_common_score(whole, found, label)
        metrics.append({name for _, name, _ in found.scores()})
        for key, run in found.runs.items():
            _add_run(whole, key, run, label)
        whole.skipped += found.skipped
        whole.damage += found.damage
        whole.notes += [note for note in found.notes if note not in whole.notes]
        whole.warnings += found.warnings
        whole.directions |= {names.get(name, name): way for name, way in found.directions.items()}
        whole.not_scores |= found.not_scores
        whole.means |= {names.get(arm, arm) for arm in found.means}
        whole.has_table_of_runs |= found.has_table_of_runs
        if found.used_for_choosing is not None:
            whole.used_for_choosing = [names.get(name, name) for name in found.used_for_choosing]
    scored = list(filter(None, metrics))
    whole.partial_metrics = set().union(*scored) - set.intersection(*scored) if scored else set()
    _note_origins(whole, sources)
    return whole


def _names_in(found: Found) -> list[str]:
    return [*(arm for arm, _ in found.runs), *(name for score in found.scores() for name in score[:2])]


def _renamed_runs(
    runs: dict[tuple[str, int], FoundRun], names: Names, label: str
) -> dict[tuple[str, int], FoundRun]:
    if not names:
        return runs
    for run in runs.values():
        cells = {
            (step, names.get(dataset, dataset), repeat): _renamed_cell(cell, names, label)
            for (step, dataset, repeat), cell in run.cells.items()
        }
        _require_apart(len(cells), len(run.cells), "benchmarks", label)
        run.cells = cells
    renamed = {(names.get(arm, arm), seed): run for (arm, seed), run in runs.items()}
    _require_apart(len(renamed), len(runs), "runs with one seed", label)
    return renamed


def _renamed_cell(cell: FoundCell, names: Names, label: str) -> FoundCell:
    def renamed(values: dict[str, Value]) -> dict[str, Value]:
        return {names.get(name, name): value for name, value in values.items()}

    def read_traces() -> list[dict[str, Any]]:
        return [trace | {"metrics": renamed(trace.get("metrics") or {})} for trace in cell.read_traces()]

    def read_scores() -> QuestionScores | None:
        scores = cell.read_scores() if cell.read_scores else None
        return scores and QuestionScores(ids=scores.ids, metrics=renamed(scores.metrics))

    _require_apart(len(renamed(cell.metrics)), len(cell.metrics), "metrics", label)
    stored = read_scores if cell.read_scores else None
    return replace(cell, metrics=renamed(cell.metrics), read_traces=read_traces, read_scores=stored)


def _require_apart(after: int, before: int, kind: str, label: str) -> None:
    if after < before:
        raise UserError(f"--rename gives two {kind} of {label} the same name; rename the other one too")


def _require_common_score(whole: Found, found: Found, label: str) -> None:
    """Refuse other arms that have no score in common with those before. No table could compare them."""
    earlier, added = ({score[:2]: None for score in side.scores()} for side in (whole, found))
    shares_runs = whole.runs.keys() & found.runs.keys()
    if earlier and added and not (shares_runs or earlier.keys() & added.keys()):
        ours, theirs = (listed(f"{name} on {dataset}" for dataset, name in side) for side in (added, earlier))
        raise UserError(
            f"{label} has {ours}, but the sources before it have {theirs}; "
            "give one metric and one benchmark the same name with --rename OLD NEW"
        )


def _add_run(whole: Found, key: tuple[str, int], run: FoundRun, label: str) -> None:
    earlier = whole.runs.setdefault(key, run)
    if earlier is run:
        return
    for place, cell in run.cells.items():
        old = earlier.cells.get(place, FoundCell())
        for name in old.metrics.keys() & cell.metrics.keys():
            if old.metrics[name] != cell.metrics[name]:
                raise UserError(
                    f"{label}: {name} of {key[0]}/seed{key[1]} on {place[1]} at step {place[0]} is "
                    f"{cell.metrics[name]:g}, but {old.metrics[name]:g} in an earlier source; "
                    "give the runs different arms or seeds"
                )
        if cell.metrics or place not in earlier.cells:
            has_more = old.metrics and (old.questions or not cell.questions)
            earlier.cells[place] = replace(old if has_more else cell, metrics=old.metrics | cell.metrics)
    for step, record in run.training.items():
        earlier.training.setdefault(step, {}).update(record)
    earlier.cut_short |= run.cut_short
    if run.reached_end is not None:
        earlier.reached_end = earlier.reached_end or run.reached_end
    if earlier.state == "done":  # scores from elsewhere do not finish a run that failed
        earlier.state = run.state


def _note_origins(whole: Found, sources: dict[str, Found]) -> None:
    pairs = dict.fromkeys((arm, label) for label, found in sources.items() for arm, _ in found.runs)
    shared = [arm for arm, labels in grouped(pairs).items() if len(labels) > 1]
    if shared:
        whole.notes.append(f"The runs of {listed(shared)} come from several sources.")
    trained = [label for label, found in sources.items() if found.is_trained]
    if trained:
        cause = f"The scores from {listed(trained)} are compared with others by their names alone"
        advice = "Check that the questions, the decoding and the scoring are the same."
        whole.warnings.append(("different_evaluation", f"{cause}. {advice}"))
