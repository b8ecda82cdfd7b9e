"""Warnings: the reasons to trust a table less than it looks."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_high
from typing import Any

import numpy as np

from ablate.report.comparability import ONE_SCALE, mixed_scales
from ablate.report.definitions import as_texts
from ablate.report.results import grouped
from ablate.report.table import Table
from ablate.report.units import counted, listed
from ablate.report.weights import twins
from ablate.scores.metrics import averaged
from ablate.scores.vocabulary import is_share
from ablate.spec.plan import Cell, Notice, Run
from ablate.store.study import Study

UNREADABLE = "unreadable"
_CONDITIONS = ("hardware", "backend", "versions", "precision")  # each has the code `different_...`
_LOST = ("failed", "diverged", "cancelled")
_EVALUATION_DATA = ("task.eval_data", "eval.benchmarks.")


Warnings = Iterator[tuple[str, str]]  # code and message


def table_warnings(study: Study, table: Table) -> list[Notice]:
    """Return a table's warnings. `docs/reading-the-table.md` lists the codes."""
    checks = [
        _metric(table),
        _coverage_of_metric(table),
        _obstacles(table),
        _runs(table),
        _decision(table),
        _imported_starts(table),
        _weights(table),
        _files(study, table),
        _trajectories(study, table),
        _selection(table),
        _question_sets(table),
        _conditions(table),
    ]
    return [Notice(code=code, message=message) for check in checks for code, message in check]


def shown_path(study: Study, run: Run, cell: Cell) -> str:
    """Return where the user finds a cell, below the study's folder."""
    return study.cell_view(run, cell).relative_to(study.path).as_posix()


def _metric(table: Table) -> Warnings:
    metric = table.metric
    chosen_on = [
        name for name in metric.datasets if name not in (*averaged(table.block), *table.block.harness)
    ]
    if metric.on_training_data:
        yield "not_held_out", f"{metric.name} was measured on training data, so no arm is ranked on it."
    elif metric.datasets and metric.direction is None:
        name = shlex.quote(metric.name if metric.by_harness else metric.base)
        cause = f"No arm is ranked, since it is not known which way is better for {metric.name}."
        fix = f"Give --higher_is_better {name} or --lower_is_better {name}, or choose another --metric."
        yield "unknown_direction", f"{cause} {fix}"
    elif chosen_on and table.view.select_on is None:
        yield (
            "not_held_out",
            f"{listed(chosen_on)} is used for choosing, so scores on it may look better than they are.",
        )


def _coverage_of_metric(table: Table) -> Warnings:
    """Say so if the table's metric is None for some questions, as a reward for one kind of row is."""
    cells = (c.evaluations[name][0] for c in table.baseline.checkpoints[:1] for name in table.metric.datasets)
    sheets = [sheet for sheet in map(table.questions.sheets.of, cells) if sheet]
    columns = [sheet.columns[table.metric.base] for sheet in sheets if table.metric.base in sheet.columns]
    scored, asked = sum(int(np.isfinite(column).sum()) for column in columns), sum(map(len, columns))
    if 0 < scored < asked:
        cause = f"{table.metric.name} applies to only {scored:,} of the {asked:,} questions"
        yield "partial_metric", f"{cause}, so the other questions do not affect the ranking."


def _obstacles(table: Table) -> Warnings:
    metric, baseline = table.metric, table.baseline
    obstacles = grouped((table.obstacle(row, baseline), row.name) for row in table.scored_rows)
    for obstacle, names in obstacles.items():
        pairs = f"{listed(names)} cannot be compared with {baseline.name}"
        yield obstacle.code, f"{pairs}, since {obstacle.cause}. {obstacle.fix}"
    if not (obstacles or baseline.arm.setup):
        mixture = mixed_scales(table.runs, metric.base, metric.datasets)
        if mixture:
            yield "different_scales", f"{metric.name} {mixture}. {ONE_SCALE}"


def _imported_starts(table: Table) -> Warnings:
    """Compare the scores at step 0, since imported runs do not say which policy they began from."""
    metric, baseline = table.metric, table.baseline
    scores = {}
    for row in table.rows:
        scores[row] = metric.each((r, r.start) for r in row.runs if not r.run.start).values()
    own = scores[baseline]
    others = [row for row, s in scores.items() if own and s and (min(s) > max(own) or max(s) < min(own))]
    if others:
        began = listed(f"{r.name} at {table.units.score(r.start[metric.name])}" for r in [baseline, *others])
        cause = f"The arms began with different scores: {began}. The start row is that of {baseline.name}"
        yield "different_start", f"{cause}, and a difference at the end may not come from training."


def _weights(table: Table) -> Warnings:
    for arms, seeds in twins(table.runs).items():
        cause = f"{listed(arms)} end with the same weights at {_seeds(seeds)}"
        yield "identical_weights", f"{cause}: what differs between them did not change training."


def _runs(table: Table) -> Warnings:
    lost = [f"{r.run.label} ({r.state})" for r in table.runs if r.state in _LOST]
    if lost:
        some_remain = any(row.n and any(r.state in _LOST for r in row.runs) for row in table.rows)
        bias = " The remaining runs may make their arm look better than it is." if some_remain else ""
        yield "lost_runs", f"Not counted: {listed(lost)}.{bias}"
    waiting = [r.run.label for r in table.runs if r.state in ("pending", "running")]
    if waiting:
        yield "unfinished_runs", f"Not finished, and so not counted: {listed(waiting)}."
    for change, labels in grouped((r.run.reused or None, r.run.label) for r in table.runs).items():
        yield "reused", f"--reuse kept {listed(labels)} from before this change: {change}"
    starts = {results.run.start for results in table.baseline.runs}
    others = [row.name for row in table.rows if {r.run.start for r in row.runs} - starts - {None}]
    if others:
        which = f"The start row is that of {table.baseline.name}"
        yield "different_start", f"{which}. {listed(others)} began from another policy."
    swaps = [f"{flip.leader} and {flip.other} swap places at {_seeds(flip.seeds)}" for flip in table.flips]
    if len(swaps) > 4:
        swaps[3:] = [f"so do {counted(len(swaps) - 3, 'more pair')}"]
    if swaps:
        yield "rank_flip", f"{'; '.join(swaps)}."


def _decision(table: Table) -> Warnings:
    for row in table.rows:
        if row.tuning and row.tuning.is_made and not row.tuning.chosen:
            yield "lost_runs", f"No tuning run of {row.name} has a score; `ablate status` says why."
    edges = (
        (f"{key}={r.tuning.chosen[key]}", r.name) for r in table.rows if r.tuning for key in r.tuning.at_edge
    )
    for value, names in grouped(edges).items():
        cause = f"{value}, the best for {listed(names)}, is at the edge of the grid."
        yield "edge_of_grid", f"{cause} A value beyond it may be better still; add one."
    if table.margin and table.margin >= 1 and table.units.rate and table.scored_rows:
        cause = f"The margin, {table.margin:g}, is larger than any possible gap in {table.metric.name}"
        yield (
            "wide_margin",
            f"{cause}, so `equivalent` says nothing. For points, give {table.margin / 100:g}.",
        )
    means = [table.score(row).mean for row in table.scored_rows]
    if table.margin and table.margin < 0.1 and is_share(table.metric.base) and max(means, default=0) > 1:
        cause = f"{table.metric.name} is in percent, so the margin is {table.margin:g} points."
        yield "narrow_margin", f"{cause} You may have meant {100 * table.margin:g}."


def _seeds(seeds: list[int]) -> str:
    return f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {listed(seeds)}"


def _files(study: Study, table: Table) -> Warnings:
    missing, planned = table.coverage.missing, table.coverage.planned
    if missing:
        names = listed((cell.path for cell in missing), most=8)
        yield "missing_cells", f"No score in {len(missing):,} of {planned:,} cells: {names}."
    damaged = [cell.path for cell in missing if cell.reason == UNREADABLE]
    if damaged:
        yield "unreadable", f"Unreadable, and counted as missing: summary.json in {listed(damaged)}."
    unreadable = table.questions.unreadable
    if unreadable:
        cells = ((r.run, e) for r in table.runs for e in r.evaluations if e.folder.scores_file in unreadable)
        names = listed(shown_path(study, run, evaluation.cell) for run, evaluation in cells)
        yield "unreadable", f"Unreadable: scores.json in {names}. Their intervals cover seed noise only."
    logged = (r for r in table.runs if r.state == "done" and r.folder.metrics.is_file())
    lines = ((r, r.folder.metrics.read_bytes().splitlines()) for r in logged)
    damaged = [r.run.path for r, found in lines if sum(map(bool, found)) > len(r.training)]
    if damaged:
        yield "unreadable", f"Unreadable, and left out: lines of metrics.jsonl in {listed(damaged)}."


def _trajectories(study: Study, table: Table) -> Warnings:
    """Name the runs that lack trajectories. Asking for them changes no id, so nothing is trained again."""
    lacking = []
    for results in table.runs if not study.plan.standalone else ():
        run, train = results.run, study.plan.setup_of(results.run).config.get("train", {})
        if train.get("keep_trajectories") and results.state == "done":
            batches = range(1, (run.steps or 0) + 1, train["trl"].get("num_iterations", 1))
            absent = set(batches) - set(results.folder.trajectories.steps())
            if absent:
                lacking.append(f"{run.label} ({len(absent)} of {len(batches)} batches)")
    if lacking:
        cause = f"Trained without keeping the trajectories: {listed(lacking, most=3)}."
        yield "trajectories_not_kept", f"{cause} To get them, run the command under another root."


def _selection(table: Table) -> Warnings:
    view, reached = table.view, table.selection.reached
    for runs in [row.runs for row in table.rows] if table.selection.own_ends else [table.runs]:
        steps = {results.run.label: reached[results] for results in runs if results in reached}
        longest = max(steps.values(), default=0)
        short = [f"{label} ({step})" for label, step in steps.items() if step < longest]
        if short:
            yield "unequal_budget", f"Some runs are taken up to step {longest}, but not {listed(short)}."
    yield from _early_horizon(table)
    if view.select == "best" and reached and view.select_on in (None, *table.metric.datasets):
        cause = (
            "Checkpoints are picked on the data they are scored on, so the scores may look better than they "
            "are."
        )
        yield "selected_on_test", f"{cause} Pick on another benchmark with --select_on."


def _early_horizon(table: Table) -> Warnings:
    """Name the runs that stopped early, and so pull the whole table back to their step."""
    horizon = table.selection.horizon
    if horizon is None or table.view.horizon is not None or not table.selection.reached:
        return
    ends = {r.run.label: max(table.metric.curve(r.checkpoints)) for r in table.selection.reached}
    usual = median_high(ends.values())
    if 2 * horizon <= usual:
        short = [label for label, end in ends.items() if 2 * end <= usual]
        cause = (
            f"there is no later score of {listed(short)}"
            if short
            else "no later step has a score for all runs"
        )
        advice = f"Most runs reach step {usual}, where the order may differ; see --horizon {usual}."
        yield "early_horizon", f"The table is at step {horizon}, since {cause}. {advice}"


def _compared_on(table: Table) -> list[str]:
    """Return the benchmarks of the verdict, and those of lm-eval, which have settings of their own."""
    return list(dict.fromkeys([*table.metric.datasets, *table.block.harness]))


def _question_sets(table: Table) -> Warnings:
    for dataset in _compared_on(table):
        sizes = defaultdict(list)
        for row in table.rows:
            for results, chosen in row.counted.items():
                reached = table.selection.reached.get(results, 0)
                rivals = [c for c in results.checkpoints if table.view.select == "best" and c.step <= reached]
                for checkpoint in filter(None, [results.start, chosen, *rivals]):
                    for evaluation in checkpoint.evaluations.get(dataset, []):
                        name = "the start policy" if checkpoint is results.start else row.name
                        sizes[evaluation.summary.n or evaluation.cell.limit].append(name)
        sizes.pop(None, None)
        if len(sizes) > 1:
            parts = "; ".join(f"{size:,} for {listed(dict.fromkeys(names))}" for size, names in sizes.items())
            message = f"Scores on {dataset} are based on different numbers of questions: {parts}."
            yield "different_questions", message
        elif dataset in table.questions.unpaired:
            yield "different_questions", f"The arms answered different questions of {dataset}."
    keys = [key for key in table.differences if key.startswith(_EVALUATION_DATA)]
    if keys:
        yield "different_questions", f"The arms differ in {listed(keys)}; compare them in blocks, with `by`."


def _conditions(table: Table) -> Warnings:
    counted_runs = [(row.name, r, c) for row in table.rows for r, c in row.counted.items()]
    evaluated = [(name, e) for name, _, c in counted_runs for e in table.metric.evaluations(c)]
    stages = {
        "Training": [(name, r.provenance.get("numerics") or {}) for name, r, _ in counted_runs],
        "Evaluation": [(name, e.summary.environment) for name, e in evaluated],
    }
    for stage, records in stages.items():
        for key in _CONDITIONS:
            clashes = _clashes((name, {key: record.get(key)}) for name, record in records)
            if clashes:
                yield f"different_{key}", f"{stage} differs in {'; '.join(clashes)}."
    clashes = []
    for dataset in _compared_on(table):  # benchmarks may each have their own settings, but arms may not
        cells = ((name, e) for name, _, c in counted_runs for e in c.evaluations.get(dataset, []))
        clashes += _clashes((name, evaluation.summary.settings) for name, evaluation in cells)
    if clashes:
        yield "different_evaluation", f"Evaluation differs in {'; '.join(dict.fromkeys(clashes))}."


def _clashes(records: Iterable[tuple[str, dict[str, Any]]]) -> list[str]:
    """Describe each key that has several values, with the arms that have each value."""
    arms: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for arm, record in records:
        for key, value in as_texts(record).items():
            arms[key][value][arm] = None
    return [
        f"{key}: " + " against ".join(f"{value} ({listed(names)})" for value, names in values.items())
        for key, values in arms.items()
        if len(values) > 1
    ]
