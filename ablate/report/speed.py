"""The speed of learning: the area under each run's curve, and the steps that it takes to a threshold."""

from collections.abc import Collection, Iterable
from statistics import fmean

from ablate.report.changes import Change, Speed
from ablate.report.results import RunResults
from ablate.report.table import Row, Table
from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.spec.errors import UserError
from ablate.stats.learning import Curve, first_step_at, mean_score, restricted

FEWEST_POINTS = 3  # two are only the start and the end
DEFAULT_SHARE = 0.8  # of the baseline's gain

Curves = dict[RunResults, Curve]


def speeds(table: Table) -> dict[str, Speed]:
    """Return the speed of the baseline, and of each arm that can be compared with it, if they have curves."""
    baseline, threshold = table.baseline, table.view.threshold
    if threshold is not None and table.metric.datasets and table.metric.direction is None:
        raise UserError(
            f"--threshold: it is not known whether higher or lower is better for {table.metric.name}; "
            "choose another --metric, or give --higher_is_better or --lower_is_better"
        )
    if threshold is not None and table.units.rate and table.scored_rows and not 0 <= threshold <= 1:
        raise UserError(
            f"--threshold {threshold:g}: {table.metric.name} lies between 0 and 1; give a number in that "
            "range"
        )
    own = shared_curves(table, baseline.counted, table.selection.horizon)
    if not own:
        return {}
    if threshold is None:
        threshold = _default_threshold(table, own)
    found = {}
    for row in table.rows:
        if row is baseline:
            found[row.name] = _speed(own, {}, threshold, table.metric.sign)
        elif row.vs_baseline and not table.obstacle(row, baseline):
            found |= _against_baseline(table, row, threshold)
    return found


def _default_threshold(table: Table, baseline: Curves) -> float | None:
    """Return the score at `DEFAULT_SHARE` of the way along the baseline's mean curve, if that gains."""
    first, last = (fmean(curve[end(curve)] for curve in baseline.values()) for end in (min, max))
    # It is rounded as it is shown, so that `--threshold` with the shown value gives the same table.
    threshold = round(first + DEFAULT_SHARE * (last - first), table.units.decimals)
    gains = table.metric.sign * (last - first) > 0 and table.metric.sign * (threshold - first) > 0
    return threshold if table.metric.direction and gains else None


def _against_baseline(table: Table, row: Row, threshold: float | None) -> dict[str, Speed]:
    sides = table.compared(row)
    curves = shared_curves(table, [run for side in sides for run in side], table.selection.horizon)
    if not (curves and all(sides)):
        return {}
    ours, theirs = ({run: curves[run] for run in side} for side in sides)
    return {row.name: _speed(ours, theirs, threshold, table.metric.sign)}


def _speed(ours: Curves, theirs: Curves, threshold: float | None, sign: int) -> Speed:
    steps = sorted(next(iter(ours.values())))
    areas, rival_areas = ([mean_score(curve) for curve in side.values()] for side in (ours, theirs))
    area_change = Change.between(areas, rival_areas, []) if theirs else None
    if threshold is None:
        return Speed(steps, fmean(areas), area_change, None, {}, None, None)
    reached, rival_reached = (
        {results.run.seed: first_step_at(curve, threshold, sign) for results, curve in side.items()}
        for side in (ours, theirs)
    )
    taken, rival_taken = (restricted(list(side.values()), steps[-1]) for side in (reached, rival_reached))
    steps_change = Change.between(taken, rival_taken, []) if theirs else None
    return Speed(steps, fmean(areas), area_change, threshold, reached, fmean(taken), steps_change)


def shared_curves(
    table: Table, runs: Collection[RunResults], horizon: int | None, fewest: int = FEWEST_POINTS
) -> Curves:
    """Return each run's curve on the steps and questions that all share. Under `fewest` steps, none."""
    histories = {run: history(table, run) for run in runs}
    steps = _common(table.metric.curve(own.values()) for own in histories.values())
    steps = [step for step in steps if horizon is None or step <= horizon]
    if len(steps) < fewest:
        return {}
    checkpoints = [own[step] for own in histories.values() for step in steps]
    smallest = {
        dataset: min((c.evaluations[dataset][0] for c in checkpoints), key=_limit)
        for dataset in table.metric.datasets
    }
    curves = {run: _curve(table, [own[step] for step in steps], smallest) for run, own in histories.items()}
    steps = _common(curves.values())
    if len(steps) < fewest:
        return {}
    return {run: {step: curve[step] for step in steps} for run, curve in curves.items()}


def history(table: Table, results: RunResults) -> dict[int, Checkpoint]:
    """Return a run's checkpoints by step. Up to a fork they are its parent's, if that is in the table."""
    own = {checkpoint.step: checkpoint for checkpoint in results.history}
    fork, parent = results.run.fork, table.parent_of(results)
    if not (fork and parent):
        return own
    return {step: c for step, c in history(table, parent).items() if step <= fork.step} | own


def _curve(table: Table, checkpoints: list[Checkpoint], smallest: dict[str, Evaluation]) -> Curve:
    """Return the scores of the checkpoints on the questions of each benchmark's `smallest` cell.

    With `eval.intermediate_limit`, the start and the end have more questions than the steps between.
    """
    sheets, base = table.questions.sheets, table.metric.base

    def score(checkpoint: Checkpoint, dataset: str) -> float | None:
        evaluation = checkpoint.evaluations[dataset][0]
        if _limit(evaluation) == _limit(smallest[dataset]):
            return checkpoint.scores[dataset][base]
        whole, part = sheets.of(evaluation), sheets.of(smallest[dataset])
        return whole.mean_on(base, part.ids) if whole and part else None

    curve = {}
    for checkpoint in checkpoints:
        scores = [score(checkpoint, dataset) for dataset in smallest]
        known = [found for found in scores if found is not None]
        if len(known) == len(scores):
            curve[checkpoint.step] = fmean(known)
    return curve


def _limit(evaluation: Evaluation) -> float:
    return evaluation.cell.limit or float("inf")


def _common(curves: Iterable[Curve]) -> list[int]:
    steps = [set(curve) for curve in curves]
    return sorted(set.intersection(*steps)) if steps else []
