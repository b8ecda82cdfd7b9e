"""Warnings: the reasons to trust a table less than it looks."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_high
from typing import Any

from ablate.report.comparability import mixed_scales
from ablate.report.coverage import UNREADABLE, shown_path
from ablate.report.differences import config_differences, flatten
from ablate.report.metrics import averaged
from ablate.report.model import Row, Table
from ablate.report.units import counted, listed
from ablate.report.weights import twins
from ablate.spec.plan import Notice
from ablate.store.study import Study

Warnings = Iterator[tuple[str, str]]

_ENVIRONMENT_CODES = {
    "hardware": "different_hardware",
    "backend": "different_backend",
    "versions": "different_versions",
    "precision": "different_precision",
}
_EVALUATION_DATA = ("task.eval_data", "eval.benchmarks.")


def caveats(study: Study, table: Table) -> list[Notice]:
    checks = [
        _metric(table),
        _obstacles(table),
        _runs(table),
        _imported_starts(table),
        _weights(table),
        _cells(study, table),
        _logs(study, table),
        _trajectories(study, table),
        _selection(table),
        _question_sets(table),
        _conditions(table),
    ]
    return [Notice(code=code, message=message) for check in checks for code, message in check]


def _metric(table: Table) -> Warnings:
    metric = table.metric
    chosen_on = [name for name in metric.datasets if name not in averaged(table.block)]
    if metric.on_training_data:
        yield "not_held_out", f"{metric.name} was measured on training data, so no arm is ranked on it."
    elif metric.datasets and metric.direction is None:
        name = shlex.quote(metric.base)
        yield (
            "unknown_direction",
            f"No arm is ranked, since it is not known which way is better for {metric.name}. "
            f"Give --higher_is_better {name} or --lower_is_better {name}, or choose another --metric.",
        )
    elif chosen_on and table.view.select_on is None:
        yield "not_held_out", f"{listed(chosen_on)} is used for choosing, so scores on it may flatter."


def _obstacles(table: Table) -> Warnings:
    metric, baseline = table.metric, table.baseline
    obstacles = defaultdict(list)
    for row in table.scored_rows:
        if obstacle := table.obstacle(row, baseline):
            obstacles[obstacle].append(row.name)
    for obstacle, names in obstacles.items():
        pairs = f"{listed(names)} cannot be compared with {baseline.name}"
        yield obstacle.code, f"{pairs}, since {obstacle.cause}. {obstacle.fix}"
    if not (obstacles or baseline.arm.setup) and (scales := mixed_scales(table.runs, metric)):
        yield (
            "different_scales",
            f"{metric.name} seems to mix fractions ({scales[0]:g}) and percentages ({scales[1]:g}). "
            "Write all on one scale, or percentages with a % sign, and import again.",
        )


def _imported_starts(table: Table) -> Warnings:
    """Imported runs do not say which policy they began from, but their scores at step 0 may."""

    def scores(row: Row) -> list[float]:
        found = (table.metric.of(results.start) for results in row.runs if not results.run.start)
        return [score for score in found if score is not None]

    own = scores(table.baseline)
    others = [
        row
        for row in table.rows
        if own and scores(row) and (min(scores(row)) > max(own) or max(scores(row)) < min(own))
    ]
    if others:
        began = (
            f"{r.name} at {table.units.score(r.start[table.metric.name])}" for r in [table.baseline, *others]
        )
        yield (
            "different_start",
            f"The arms began with different scores: {listed(began)}. The start row is that of "
            f"{table.baseline.name}, and a difference at the end may not come from training.",
        )


def _weights(table: Table) -> Warnings:
    for arms, seeds in twins(table.runs):
        where = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {listed(seeds)}"
        yield (
            "identical_weights",
            f"{listed(arms)} end with the same weights at {where}: "
            "what differs between them did not change training.",
        )


def _runs(table: Table) -> Warnings:
    lost = [r for r in table.runs if r.state in ("failed", "diverged", "cancelled")]
    if lost:
        names = listed(f"{r.run.label} ({r.state})" for r in lost)
        yield "lost_runs", f"Not counted: {names}. The runs that survive may flatter their arm."
    if waiting := [r.run.label for r in table.runs if r.state in ("pending", "running")]:
        yield "unfinished_runs", f"Not finished, and so not counted: {listed(waiting)}."
    reused = defaultdict(list)
    for results in table.runs:
        if results.run.reused:
            reused[results.run.reused].append(results.run.label)
    for change, labels in reused.items():
        yield "reused", f"--reuse kept {listed(labels)} from before this change: {change}"
    starts = {results.run.start for results in table.baseline.runs}
    if others := [row.name for row in table.rows if {r.run.start for r in row.runs} - starts - {None}]:
        which = f"The start row is that of {table.baseline.name}"
        yield "different_start", f"{which}. {listed(others)} began from another policy."
    if table.flips:
        swaps = [
            f"{f.leader} and {f.other} swap places at seed{'s' * (len(f.seeds) > 1)} {listed(f.seeds)}"
            for f in table.flips
        ]
        more = f"; so do {counted(len(swaps) - 3, 'more pair')}" if len(swaps) > 4 else ""
        yield "rank_flip", f"{'; '.join(swaps[:3] if more else swaps)}{more}."


def _cells(study: Study, table: Table) -> Warnings:
    coverage = table.coverage
    if coverage.missing:
        names = listed((missing.path for missing in coverage.missing), most=8)
        yield (
            "missing_cells",
            f"No score in {len(coverage.missing):,} of {coverage.planned:,} cells: {names}.",
        )
    if damaged := [missing.path for missing in coverage.missing if missing.reason == UNREADABLE]:
        yield "unreadable", f"Unreadable, and counted as missing: summary.json in {listed(damaged)}."
    if unreadable := set(table.questions.unreadable):
        cells = ((r.run, e) for r in table.runs for e in r.evaluations if e.folder.scores_file in unreadable)
        names = listed(shown_path(study, run, evaluation.cell) for run, evaluation in cells)
        yield "unreadable", f"Unreadable: scores.json in {names}. Their intervals cover seed noise only."


def _logs(study: Study, table: Table) -> Warnings:
    finished = ((r, study.run_folder(r.run).metrics) for r in table.runs if r.state == "done")
    lines = ((r, path.read_bytes().splitlines()) for r, path in finished if path.is_file())
    if damaged := [r.run.path for r, found in lines if sum(map(bool, found)) > len(r.training)]:
        yield "unreadable", f"Unreadable, and left out: lines of metrics.jsonl in {listed(damaged)}."


def _trajectories(study: Study, table: Table) -> Warnings:
    """Asking for them changes no id, so steps that were trained before are not trained again."""
    lacking = []
    for results in table.runs if not study.plan.standalone else ():
        run, train = results.run, study.plan.setup_of(results.run).config.get("train", {})
        if train.get("keep_trajectories") and results.state == "done":
            batches = range(1, (run.steps or 0) + 1, train["trl"].get("num_iterations", 1))
            if absent := set(batches) - set(results.trajectories.steps()):
                lacking.append(f"{run.label} ({len(absent)} of {len(batches)} batches)")
    if lacking:
        yield (
            "trajectories_not_kept",
            f"Trained without keeping the trajectories: {listed(lacking, most=3)}. "
            "To get them, run the command under another root.",
        )


def _selection(table: Table) -> Warnings:
    view, selection = table.view, table.selection
    groups = [[row] for row in table.rows] if selection.own_ends else [table.rows]
    for rows in groups:
        reached = {
            r.run.label: selection.reached[r] for row in rows for r in row.runs if r in selection.reached
        }
        longest = max(reached.values(), default=0)
        if short := [f"{label} ({step})" for label, step in reached.items() if step < longest]:
            yield "unequal_budget", f"Some runs are taken up to step {longest}, but not {listed(short)}."
    yield from _early_horizon(table)
    if view.select == "best" and selection.reached and view.select_on in (None, *table.metric.datasets):
        advice = "Pick on another benchmark with --select_on."
        yield (
            "selected_on_test",
            f"Checkpoints are picked on the data they are scored on, which flatters. {advice}",
        )


def _early_horizon(table: Table) -> Warnings:
    """One run that stopped early pulls the whole table back to its step."""
    horizon = table.selection.horizon
    curves = {r.run.label: table.metric.curve(r.checkpoints) for r in table.selection.reached}
    ends = {label: max(curve) for label, curve in curves.items()}
    if horizon is None or table.view.horizon is not None or not ends:
        return
    usual = median_high(ends.values())
    if 2 * horizon <= usual:
        short = [label for label, end in ends.items() if 2 * end <= usual]
        cause = f"there is no later score of {listed(short)}" if short else "no later step has a score of all"
        yield (
            "early_horizon",
            f"The table is at step {horizon}, since {cause}. Most runs reach step {usual}, where the order "
            f"may differ; see --horizon {usual}.",
        )


def _question_sets(table: Table) -> Warnings:
    for dataset in table.metric.datasets:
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
            yield (
                "different_questions",
                f"Scores on {dataset} rest on different numbers of questions: {parts}.",
            )
        elif dataset in table.questions.unpaired:
            yield "different_questions", f"The arms answered different questions of {dataset}."
    differences = config_differences(row.arm for row in table.rows)
    if keys := [key for key in differences if key.startswith(_EVALUATION_DATA)]:
        yield "different_questions", f"The arms differ in {listed(keys)}; compare them in blocks, with `by`."


def _conditions(table: Table) -> Warnings:
    counted_runs = [(row.name, r, c) for row in table.rows for r, c in row.counted.items()]
    evaluated = [(name, e) for name, _, c in counted_runs for e in table.metric.evaluations(c)]
    trained = [(name, r.provenance.get("numerics") or {}) for name, r, _ in counted_runs]
    for stage, records in [
        ("Training", trained),
        ("Evaluation", [(n, e.summary.environment) for n, e in evaluated]),
    ]:
        for key, code in _ENVIRONMENT_CODES.items():
            if clashes := _clashes((name, {key: record.get(key)}) for name, record in records):
                yield code, f"{stage} differs in {'; '.join(clashes)}."
    # Benchmarks may each have their own settings. Arms may not.
    settings = (
        _clashes((n, e.summary.settings) for n, e in evaluated if e.cell.dataset == d)
        for d in table.metric.datasets
    )
    if clashes := list(dict.fromkeys(clash for found in settings for clash in found)):
        yield "different_evaluation", f"Evaluation differs in {'; '.join(clashes)}."


def _clashes(records: Iterable[tuple[str, dict[str, Any]]]) -> list[str]:
    """Each key that has several values, with the arms that have each."""
    arms: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for arm, record in records:
        for key, value in flatten(record).items():
            arms[key][value][arm] = None
    return [
        f"{key}: " + " against ".join(f"{value} ({listed(names)})" for value, names in values.items())
        for key, values in arms.items()
        if len(values) > 1
    ]
