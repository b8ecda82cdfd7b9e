"""Writes what was found as a study."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ablate.report.importers.flashrag import read_predictions
from ablate.report.importers.found import Found, FoundCell, FoundRun
from ablate.report.importers.names import Pattern
from ablate.report.importers.scan import scan
from ablate.report.standalone import check_destination, writing
from ablate.report.units import counted, listed
from ablate.spec import limits
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Block, Cell, Direction, Notice, Plan, Run, run_path
from ablate.spec.reader.numbers import Ambiguous
from ablate.spec.version import __version__
from ablate.store.cells import CellFolder, CellSummary, QuestionScores
from ablate.store.files import write_text
from ablate.store.study import META, Study

_LOWER = {"loss", "error", "errors", "perplexity", "ppl", "wer", "cer", "mae", "mse", "rmse", "nll"}
_NEITHER = {"length", "len", "tokens", "turns", "time", "seconds", "std", "entropy", "kl"}


@dataclass(frozen=True)
class Choices:
    pattern: str | None = None
    metric: str | None = None
    baseline: str | None = None
    lower_is_better: Collection[str] = ()


def import_results(source: Path, out: Path, choices: Choices) -> tuple[Study, list[str], list[str]]:
    """The new study, what was skipped, and notes on what was read."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder; check the path")
    if (source / META).exists():
        raise UserError(f"{source} is a study already; run `ablate report {source}`")
    source = source.resolve() if source.is_dir() else source.absolute()
    check_destination(out, source)
    try:
        found = scan(source, Pattern(choices.pattern) if choices.pattern else None)
    except Ambiguous as question:
        raise UserError(str(question)) from None
    if not any(run.training or run.cells for run in found.runs.values()):
        why = next(iter(found.damage + found.skipped), "the folder is empty")
        raise UserError(f"found no results in {source}: {why}; `ablate import --help` lists the layouts")

    def short(lines: list[str]) -> list[str]:
        return [line.replace(f"{source if source.is_dir() else source.parent}/", "") for line in lines]

    found.damage = short(found.damage)
    _require_room(found, source)
    non_finite = list(_non_finite(found))
    _tidy(list(found.runs.values()))
    plan = _plan(found, source, out, choices)
    plan.warnings += [Notice(code="non_finite", message=message) for message in non_finite]
    with writing(out, plan) as study:
        for run in plan.runs:
            _write_run(study, run, found)
    doubts = [notice.message for notice in plan.warnings if notice.code in ("non_finite", "similar_names")]
    return Study.open(out), short(found.skipped), short(found.notes) + doubts


def _require_room(found: Found, source: Path) -> None:
    """Before the grid of checkpoints and benchmarks is laid out, which may be far larger than the source."""
    datasets = {dataset for run in found.runs.values() for _, dataset, _ in run.cells}
    checkpoints = sum(len({(step, repeat) for step, _, repeat in run.cells}) for run in found.runs.values())
    sizes = (
        ("runs", len(found.runs), limits.MAX_RUNS),
        ("cells", checkpoints * len(datasets), limits.MAX_CELLS),
    )
    for noun, size, most in sizes:
        if size > most:
            raise UserError(
                f"{source} makes {size:,} {noun}, and a study holds at most {most:,}; "
                "check what names its arms, seeds, steps and datasets"
            )


def _non_finite(found: Found) -> Iterator[str]:
    """Tell of each run's NaN and infinity, and take them out of its scores. Its log keeps them as null."""
    for (arm, seed), run in found.runs.items():
        logged = [
            (step, key, value) for step, record in run.training.items() for key, value in record.items()
        ]
        for (step, _, _), cell in run.cells.items():
            logged += [(step, key, value) for key, value in cell.metrics.items()]
            cell.metrics = {key: value for key, value in cell.metrics.items() if not math.isnan(value)}
        if bad := sorted((step, key) for step, key, value in logged if math.isnan(value)):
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


def _plan(found: Found, source: Path, out: Path, choices: Choices) -> Plan:
    arms = list(dict.fromkeys(arm for arm, _ in found.runs))
    if choices.baseline and choices.baseline not in arms:
        raise UserError(f"--baseline {choices.baseline}: no such arm; {suggest(choices.baseline, arms)}")
    cells = [item for run in found.runs.values() for item in run.cells.items()]
    datasets = list(dict.fromkeys(dataset for (_, dataset, _), _ in cells))
    metrics = list(dict.fromkeys(name for _, cell in cells for name in cell.metrics))
    lower = [_as_spelled(name, metrics) for name in choices.lower_is_better]
    for name in lower:
        if name not in metrics:
            raise UserError(f"--lower_is_better {name}: no such metric; {suggest(name, metrics)}")
    directions = {name: "lower" if name in lower else _direction(name) for name in metrics}
    block = Block(
        baseline=choices.baseline or arms[0],
        metric=_main_metric(directions, datasets, choices.metric),
        directions=directions,
        columns=metrics,
        datasets=datasets,
    )
    keys = sorted(found.runs, key=lambda key: (arms.index(key[0]), key[1]))
    runs = [_run(arm, seed, found.runs[arm, seed], datasets) for arm, seed in keys]
    return Plan(
        name=out.resolve().name,
        command=["ablate", "import", source.name],
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"ablate": __version__},
        standalone=True,
        seeds=sorted({seed for _, seed in found.runs}),
        blocks=[block],
        arms=[Arm(name=arm) for arm in arms],
        runs=runs,
        warnings=_warnings(runs, found.damage) + _look_alikes(arms, datasets, metrics),
    )


def _as_spelled(name: str, known: list[str]) -> str:
    """A header's capitals may not have been kept."""
    return name.lower() if name not in known and name.lower() in known else name


def _direction(metric: str) -> Direction | None:
    words = set(re.split(r"[\W_]+", metric.lower()))
    if words & _NEITHER or metric.lower() in ("reward", "reward_mean"):  # on each arm's own scale
        return None
    return "lower" if words & _LOWER else "higher"


def _main_metric(directions: dict[str, Direction | None], datasets: list[str], wanted: str | None) -> str:
    average = "avg_" if len(datasets) > 1 else ""
    if wanted is None:
        default = next((name for name, way in directions.items() if way), next(iter(directions), None))
        return average + default if default else ""
    prefixes = [average, *(f"{dataset}_" for dataset in datasets if average)]
    names = [prefix + name for prefix in prefixes for name in directions]
    wanted = _as_spelled(wanted, [*directions, *names])
    if wanted not in directions and wanted not in names:
        raise UserError(f"--metric {wanted}: no such metric; {suggest(wanted, names)}")
    return wanted if wanted in names else average + wanted


def _run(arm: str, seed: int, found: FoundRun, datasets: list[str]) -> Run:
    """Every checkpoint is expected on every benchmark, so that the source's gaps show."""
    begun = sorted({(step, repeat) for step, _, repeat in found.cells}, key=lambda key: (key[0], key[1] or 0))
    keys = [(step, dataset, repeat) for step, repeat in begun for dataset in datasets]
    cells = [Cell(id=digest([arm, seed, *key]), step=key[0], dataset=key[1], repeat=key[2]) for key in keys]
    start = [cell for cell in cells if cell.step == 0 < cells[-1].step]
    path = run_path("", arm, seed)
    return Run(
        arm=arm, seed=seed, id=digest([arm, seed]), path=path, cells=cells[len(start) :], start_cells=start
    )


def _warnings(runs: list[Run], damage: list[str]) -> list[Notice]:
    warnings = [Notice(code="unreadable", message=f"Not imported in full: {fault}.") for fault in damage]
    if arms := dict.fromkeys(run.arm for run in runs if any(cell.repeat is not None for cell in run.cells)):
        message = (
            f"The seed labels in the folders of {listed(arms)} mark evaluations of one model, "
            "not training runs. Their scores are averaged, and they do not add to n."
        )
        warnings.append(Notice(code="repeated_evaluations", message=message))
    return warnings


def _look_alikes(*kinds: list[str]) -> list[Notice]:
    spellings = defaultdict(list)
    for kind, names in enumerate(kinds):
        for name in names:
            spellings[kind, unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    return [
        Notice(
            code="similar_names",
            message=f"{listed(names)} are kept apart; if they are one, spell them alike.",
        )
        for names in spellings.values()
        if len(names) > 1
    ]


def _write_run(study: Study, run: Run, found: Found) -> None:
    results, folder = found.runs[run.arm, run.seed], study.run_folder(run)
    folder.update(state="done")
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
        traces = read_predictions(cell.predictions) if cell.predictions else []
    except (UserError, Ambiguous) as error:
        skipped.append(str(error))
    if traces:
        by_question = {
            name: [trace["metrics"].get(name) for trace in traces] for name in traces[0]["metrics"]
        }
        scores = QuestionScores(ids=[trace["id"] for trace in traces], metrics=by_question)
        folder.resume(multiple_of=1)
        folder.append(traces)
        folder.close_traces(compress=True)
    summary = CellSummary(
        n=len(traces) or None, metrics={**cell.metrics}, settings=cell.settings, environment=cell.environment
    )
    folder.finish(summary, scores, cell.settings)
