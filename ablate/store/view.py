"""The links through which a study's folder shows results that lie in the store."""

from collections.abc import Iterable
from statistics import fmean

from ablate.spec.plan import Plan, Run, escape
from ablate.spec.version import FORMAT
from ablate.store import files
from ablate.store.study import START, Study


def write_configs(study: Study, runs: Iterable[Run]) -> None:
    """Write each run's `config.json`. An arm's text is made once, since its runs differ in one line."""
    texts: dict[int, str] = {}
    for run in runs:
        if (key := id(study.plan.setup_of(run))) not in texts:
            texts[key] = files.json_text(study.plan.settings_of(run) | {"seed": None})
        text = texts[key].replace('\n  "seed": null', f'\n  "seed": {run.seed}')
        files.write_text(study.path / run.path / "config.json", text)


def link_run(study: Study, run: Run, expected: bool = False) -> None:
    """Link what exists. With `expected`, also the log and metrics to come, so that `tail -F` can wait."""
    view, folder = study.path / run.path, study.run_folder(run)
    if study.plan.is_adaptive and not (view / "config.json").exists():  # it was not needed at planning
        write_configs(study, [run])
    checkpoints = folder.checkpoint(0).path.parent
    for target in (folder.log, folder.metrics, folder.final, folder.trajectories.path, checkpoints):
        path = view / target.name
        if target.exists() or (expected and run.steps and target in (folder.log, folder.metrics)):
            files.link(path, target)
        elif path.is_symlink():
            path.unlink(missing_ok=True)
    for cell in (*run.start_cells, *run.cells):
        if (stored := study.cell_folder(run, cell)).summary_file.exists():
            files.link(study.cell_view(run, cell), stored.path)
    _link_final_evaluation(study, run)


def unlink_replaced(study: Study, before: Plan) -> None:
    """Take out of the folder what an earlier plan showed and this one does not. The store keeps it all."""
    now = {run.path: run for run in study.plan.runs}
    for old in before.runs:
        new, view = now.get(old.path), study.path / old.path
        if new and (new.id, new.cells) == (old.id, old.cells):
            continue
        ours = [*view.glob("step_*"), *(view / name for name in ("eval", "config.json"))]
        for path in [*ours, *(path for path in view.glob("*") if path.is_symlink())]:
            files.remove(path)
        files.remove_empty(view, study.path)  # whatever the user put there stays
    wanted = {cell.id for run in study.plan.runs for cell in run.start_cells}
    for path in (study.path / START).glob("*"):
        if path.is_symlink() and path.name not in wanted:
            path.unlink(missing_ok=True)


def _link_final_evaluation(study: Study, run: Run) -> None:
    """Link `eval/` to the last checkpoint's cell, or combine its cells if there are several benchmarks."""
    view, last = study.path / run.path / "eval", max(cell.step for cell in run.cells)
    apart = next((block.harness for block in study.plan.blocks if block.label == run.block), {})
    own = [cell for cell in run.cells if cell.step == last and cell.dataset not in apart]  # not lm-eval's
    cells = {cell.dataset: study.cell_folder(run, cell) for cell in own}
    summaries = {name: summary for name, folder in cells.items() if (summary := folder.summary())}
    if len(summaries) < len(cells):
        return
    if len(cells) == 1:
        files.link(view, next(iter(cells.values())).path)
        return
    if files.try_json(view / "summary.json"):
        return
    metrics = {f"{name}_{m}": value for name, s in summaries.items() for m, value in s.metrics.items()}
    for metric in next(iter(summaries.values())).metrics:
        values = [v for summary in summaries.values() if (v := summary.metrics.get(metric)) is not None]
        metrics[f"avg_{metric}"] = fmean(values) if len(values) == len(summaries) else None
    with files.replacing(view / "traces.jsonl") as scratch, scratch.open("wb") as traces:
        for name, folder in cells.items():
            files.link(view / escape(name), folder.path)
            traces.writelines(files.json_line({"dataset": name, **trace}) for trace in folder.traces())
    questions = sum(summary.n or 0 for summary in summaries.values())
    files.write_json(view / "summary.json", {"format": FORMAT, "n": questions, "metrics": metrics})
