"""`ablate import`: from a source to a study. `import_results` has the steps."""

import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from ablate.report.destination import check_destination, new_study
from ablate.report.importers import Found, FoundCell, FoundRun
from ablate.report.importers.core.joining import joined
from ablate.report.importers.core.names import Pattern
from ablate.report.importers.core.ranking import directions_of, main_metric
from ablate.report.importers.core.scan import scan
from ablate.report.importers.core.studies import read_study
from ablate.report.results import grouped
from ablate.report.units import counted, listed
from ablate.report.warnings import Warnings
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import digest
from ablate.spec.plan import MAX_CELLS, MAX_RUNS, Arm, Block, Cell, Notice, Plan, Run, run_path
from ablate.spec.reader.cells import Ambiguous
from ablate.spec.version import __version__
from ablate.store.cells import CellFolder, CellSummary, QuestionScores
from ablate.store.files import write_text
from ablate.store.study import META, Study

_MOST_FAULTS = 20
_TOLD_AT_ONCE = ("non_finite", "similar_names", "grouped_runs", "different_evaluation")


@dataclass(frozen=True)
class Choices:
    pattern: str | None = None
    metric: str | None = None
    baseline: str | None = None
    lower_is_better: Collection[str] = ()
    higher_is_better: Collection[str] = ()
    arms_by: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)


def import_results(
    source: Path | Sequence[Path], out: Path, choices: Choices
) -> tuple[Study, list[str], list[str]]:
    """Write the results in one source or several as a study. Return it, what was skipped, and notes."""
    given = [source] if isinstance(source, Path) else source
    sources = _checked_sources(given, out)
    found = joined({label: _read(path, choices) for path, label in sources.items()}, choices.rename)
    if choices.arms_by and not found.has_table_of_runs:
        raise UserError("--arms_by: there is no table of runs with a column Name; leave the option out")
    if found.not_scores:
        kinds = listed((f"{name} ({kind})" for name, kind in found.not_scores.items()), most=20)
        found.notes.append(f"Left out: {kinds}. If one is a score, name it with --metric.")

    def short(lines: list[str]) -> list[str]:
        for path in sources:
            folder = path if path.is_dir() and len(sources) == 1 else path.parent
            lines = [line.replace(f"{folder}/", "") for line in lines]
        return lines

    found.damage = short(found.damage)
    _require_room(found, listed(sources))
    non_finite = list(_non_finite(found))
    _tidy(list(found.runs.values()))
    _mark_unfinished(found)
    plan = _plan(found, list(sources), out, choices)
    plan.warnings = [Notice(code=code, message=text) for code, text in _warnings(plan, found, non_finite)]
    with new_study(out, plan) as study:
        for run in plan.runs:
            _write_run(study, run, found)
    doubts = [notice.message for notice in plan.warnings if notice.code in _TOLD_AT_ONCE]
    return Study.open(out), short(found.skipped), short(found.notes) + doubts


def _checked_sources(given: Sequence[Path], out: Path) -> dict[Path, str]:
    """Return each source's full path, with its name in messages."""
    for source in given:
        if not source.exists():
            raise UserError(f"{source}: no such file or folder; check the path")
    sources = {path.resolve() if path.is_dir() else path.absolute(): path for path in given}
    if len(sources) == 1 and (given[0] / META).exists():
        raise UserError(f"{given[0]} is a study already; run `ablate report {given[0]}`")
    for source in sources:
        check_destination(out, source)
    are_distinct = len({source.name for source in sources}) == len(sources)
    return {source: source.name if are_distinct else str(typed) for source, typed in sources.items()}


def _read(source: Path, choices: Choices) -> Found:
    wanted = [*filter(None, [choices.metric]), *choices.lower_is_better, *choices.higher_is_better]
    found = Found([*wanted, *choices.rename], choices.metric, choices.arms_by)
    if (source / META).exists():
        read_study(found, source)
        return found
    try:
        scan(found, source, Pattern(choices.pattern) if choices.pattern else None)
    except Ambiguous as question:
        raise UserError(str(question)) from None
    _require_results(found, source)
    return found


def _require_results(found: Found, source: Path) -> None:
    cells = [cell for run in found.runs.values() for cell in run.cells.values()]
    if any(run.training for run in found.runs.values()) or any(cell.metrics for cell in cells):
        return
    unread = found.damage + [line for line in found.skipped if line.endswith("is not a number")]
    if cells and unread and (found.damage or not found.not_scores):
        raise UserError(f"found no score with a value in {source}: {unread[0]}; write each as one number")
    if found.not_scores and not found.damage:
        kinds = listed(f"{name} is {kind}" for name, kind in found.not_scores.items())
        raise UserError(
            f"found no score with a value in {source}: {kinds}; if one is the score, name it with --metric"
        )
    if not cells:
        why = next(iter(found.damage + found.skipped), "the folder is empty")
        raise UserError(f"found no results in {source}: {why}; `ablate import --help` lists the layouts")


def _require_room(found: Found, source: str) -> None:
    """Refuse a study that is too large, before its grid of checkpoints and benchmarks is laid out."""
    datasets = {dataset for run in found.runs.values() for _, dataset, _ in run.cells}
    checkpoints = sum(len({(step, repeat) for step, _, repeat in run.cells}) for run in found.runs.values())
    runs, cells = len(found.runs), checkpoints * len(datasets)
    for noun, size, most in ("runs", runs, MAX_RUNS), ("cells", cells, MAX_CELLS):
        if size > most:
            raise UserError(
                f"{source} makes {size:,} {noun}, and a study holds at most {most:,}; "
                "check what names its arms, seeds, steps and datasets"
            )


def _non_finite(found: Found) -> Iterator[str]:
    """Tell of each run's NaN and infinity, and take them out of its scores. Its log keeps them as null."""
    for (arm, seed), run in found.runs.items():
        logged = [(step, *item) for step, record in run.training.items() for item in record.items()]
        for (step, _, _), cell in run.cells.items():
            logged += [(step, key, value) for key, value in cell.metrics.items()]
            cell.metrics = {key: value for key, value in cell.metrics.items() if not math.isnan(value)}
        bad = sorted((step, key) for step, key, value in logged if math.isnan(value))
        if bad:
            keys, steps = dict.fromkeys(key for _, key in bad), len({step for step, _ in bad})
            yield (
                f"{arm}/seed{seed} has NaN or infinity for {listed(keys)} at {counted(steps, 'step')}, "
                f"from step {bad[0][0]}. They count as missing; the run may have diverged."
            )


def _tidy(runs: list[FoundRun]) -> None:
    known = {(step, dataset) for run in runs for step, dataset, _ in run.cells}
    for run in runs:
        if len({repeat for _, _, repeat in run.cells}) == 1:  # one evaluation is no repeat
            run.cells = {(step, dataset, None): cell for (step, dataset, _), cell in run.cells.items()}
        if run.cut_short:  # at least the next checkpoint that other runs have is lost
            last = max((step for step, _, _ in run.cells), default=-1)
            lost = min((step for step, _ in known if step > last), default=None)
            run.cells |= {(step, name, None): FoundCell(damaged=True) for step, name in known if step == lost}


def _mark_unfinished(found: Found) -> None:
    """Mark the runs that stopped early. They would pull the table back, or stand in it untrained."""
    some_ended = any(run.reached_end for run in found.runs.values())
    last_steps = {
        key: max((step for (step, _, _), cell in run.cells.items() if cell.metrics), default=None)
        for key, run in found.runs.items()
    }
    trained_arms = {arm for (arm, _), step in last_steps.items() if step}
    for (arm, seed), run in found.runs.items():
        if run.state != "done":
            continue
        if some_ended and run.reached_end is False:
            run.state = "running"
            found.notes.append(f"{arm}/seed{seed} does not count: its log ends before its max_steps.")
        elif last_steps[arm, seed] == 0 and arm in trained_arms:
            run.state = "running"
            found.notes.append(f"{arm}/seed{seed} does not count: it has no score after step 0.")


def _plan(found: Found, sources: list[Path], out: Path, choices: Choices) -> Plan:
    arms = list(dict.fromkeys(arm for arm, _ in found.runs))
    if choices.baseline and choices.baseline not in arms:
        raise UserError(f"--baseline {choices.baseline}: no such arm; {suggest(choices.baseline, arms)}")
    cells = [item for run in found.runs.values() for item in run.cells.items()]
    datasets = list(dict.fromkeys(dataset for (_, dataset, _), _ in cells))
    metrics = list(dict.fromkeys(name for _, cell in cells for name in cell.metrics))
    directions = directions_of(found, metrics, choices.higher_is_better, choices.lower_is_better)
    block = Block(
        baseline=choices.baseline or arms[0],
        metric=main_metric(found, directions, datasets, choices.metric),
        directions=directions,
        columns=metrics,
        datasets=datasets,
        used_for_choosing=found.used_for_choosing,
    )
    keys = sorted(found.runs, key=lambda key: (arms.index(key[0]), key[1]))
    runs = [_run(arm, seed, found.runs[arm, seed], datasets) for arm, seed in keys]
    return Plan(
        name=out.resolve().name,
        command=["ablate", "import", *(source.name for source in sources)],
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"ablate": __version__},
        standalone=True,
        seeds=sorted({seed for _, seed in found.runs}),
        blocks=[block],
        arms=[Arm(name=arm) for arm in arms],
        runs=runs,
    )


def _run(arm: str, seed: int, found: FoundRun, datasets: list[str]) -> Run:
    """Plan a run with every checkpoint on every benchmark, so that the source's gaps show."""
    begun = sorted({(step, repeat) for step, _, repeat in found.cells}, key=lambda key: (key[0], key[1] or 0))
    keys = [(step, dataset, repeat) for step, repeat in begun for dataset in datasets]
    cells = [Cell(id=digest([arm, seed, *key]), step=key[0], dataset=key[1], repeat=key[2]) for key in keys]
    start = [cell for cell in cells if cell.step == 0 < cells[-1].step]
    own, path = cells[len(start) :], run_path("", arm, seed)
    return Run(arm=arm, seed=seed, id=digest([arm, seed]), path=path, cells=own, start_cells=start)


def _warnings(plan: Plan, found: Found, non_finite: list[str]) -> Warnings:
    damage = found.damage
    if len(damage) > _MOST_FAULTS + 1:
        rest = f"{len(damage) - _MOST_FAULTS:,} more faults, which the import command lists"
        damage = [*damage[:_MOST_FAULTS], rest]
    yield from (("unreadable", f"Not imported in full: {fault}.") for fault in damage)
    repeated = dict.fromkeys(run.arm for run in plan.runs if any(c.repeat is not None for c in run.cells))
    if repeated:
        cause = f"The seed labels in the folders of {listed(repeated)} mark evaluations of one model"
        effect = "Their scores are averaged, and they do not add to n."
        yield "repeated_evaluations", f"{cause}, not training runs. {effect}"
    yield from _look_alikes([arm.name for arm in plan.arms], plan.blocks[0].datasets, plan.blocks[0].columns)
    yield from (("non_finite", message) for message in non_finite)
    yield from found.warnings
    if found.means:
        cause = f"The scores of {listed(sorted(found.means))} are each the mean of a group, not one seed."
        yield "grouped_runs", f"{cause} For an interval, export the runs without grouping."


def _look_alikes(*kinds: list[str]) -> Warnings:
    for names in kinds:
        spellings = grouped((unicodedata.normalize("NFKC", n).casefold().rstrip("."), n) for n in names)
        for alike in spellings.values():
            if len(alike) > 1:
                yield (
                    "similar_names",
                    f"{listed(alike)} are kept apart; if they are the same, give them the same spelling.",
                )


def _write_run(study: Study, run: Run, found: Found) -> None:
    results, folder = found.runs[run.arm, run.seed], study.run_folder(run)
    folder.update(state=results.state)
    if results.training:
        folder.write_metrics([{"step": step, **results.training[step]} for step in sorted(results.training)])
    for cell in run.start_cells + run.cells:
        if result := results.cells.get((cell.step, cell.dataset, cell.repeat)):
            _write_cell(study.cell_folder(run, cell), result, found.skipped)


def _write_cell(folder: CellFolder, cell: FoundCell, skipped: list[str]) -> None:
    if cell.damaged:
        write_text(folder.summary_file, "")  # so that the report names it as unreadable
    if not cell.metrics:
        return
    traces, scores = [], None
    try:
        traces = cell.read_traces()
    except (UserError, Ambiguous) as error:
        skipped.append(str(error))
    if cell.read_scores:
        scores = cell.read_scores()
    elif traces:
        by_question = {name: [t["metrics"].get(name) for t in traces] for name in traces[0]["metrics"]}
        scores = QuestionScores(ids=[trace["id"] for trace in traces], metrics=by_question)
    if traces:
        folder.resume(multiple_of=1)
        folder.append(traces)
        folder.close_traces(compress=True)
    summary = CellSummary(
        n=len(scores.ids) if scores else cell.questions,
        metrics={**cell.metrics},
        settings=cell.settings,
        environment=cell.environment,
    )
    folder.finish(summary, scores, cell.settings)
