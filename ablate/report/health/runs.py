"""All of a run's flags, and its entry in `status --json` and in the summary."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ablate.report.health.training import LASTING, Flag, clearly_above, steady_rewards, training_flags
from ablate.report.metrics import Metric, block_metrics, planned_metric
from ablate.report.results import RunResults, collect_run
from ablate.spec.plan import Block, Run
from ablate.spec.version import __version__
from ablate.store.runs import RunFolder
from ablate.store.study import Study

SMALLEST_FALL = 0.05  # where the number of questions cannot say what noise is


@dataclass(frozen=True)
class _Point:
    step: int
    score: float
    merit: float  # the score, turned so that higher is better
    questions: int | None


def held_out_flags(results: RunResults, metric: Metric) -> list[Flag]:
    points = _points(results, metric)
    if len(points) < 2 or metric.direction is None:
        return []
    flags = [_collapse(points, metric.name), _reward_hacking(points, results, metric.name)]
    return [flag for flag in flags if flag]


def _points(results: RunResults, metric: Metric) -> list[_Point]:
    curve = metric.curve(results.history)
    ceiling = 1 if metric.sign < 0 and all(0 <= score <= 1 for score in curve.values()) else 0
    points = []
    for checkpoint in results.history:
        if (score := curve.get(checkpoint.step)) is not None:
            questions = sum(e.summary.n or 0 for e in metric.evaluations(checkpoint))
            points.append(_Point(checkpoint.step, score, ceiling + metric.sign * score, questions or None))
    return points


def _fell(peak: _Point, later: _Point) -> bool:
    """Whether `later` is worse by more than the choice of questions explains."""
    fall = peak.merit - later.merit
    if peak.questions and later.questions and 0 <= later.merit <= peak.merit <= 1:
        spread = (
            peak.merit * (1 - peak.merit) / peak.questions + later.merit * (1 - later.merit) / later.questions
        )
        return fall > max(3 * math.sqrt(spread), 0.01)
    return fall > max(SMALLEST_FALL, 0.1 * abs(peak.merit))


def _collapse(points: list[_Point], name: str) -> Flag | None:
    """Half of the best score so far is lost, for two checkpoints in a row or at the end."""
    peak = points[0]
    for index, point in enumerate(points):
        peak = max(point, peak, key=lambda p: p.merit)
        if peak.merit > 0 and all(
            p.merit < peak.merit / 2 and _fell(peak, p) for p in points[index : index + 2]
        ):
            return Flag("collapse", point.step, _decline(peak, point, name))
    return None


def _reward_hacking(points: list[_Point], results: RunResults, name: str) -> Flag | None:
    peak, last = max(reversed(points), key=lambda p: p.merit), points[-1]
    if not _fell(peak, last):
        return None
    rewards = [reward for step, reward in steady_rewards(results.training) if peak.step <= step <= last.step]
    size = min(len(rewards) // 2, max(LASTING, len(rewards) // 4))
    if not size or not clearly_above(rewards[-size:], rewards[:size], errors=3):
        return None
    return Flag("reward_hacking", peak.step, f"{_decline(peak, last, name)} while its training reward rose")


def _decline(peak: _Point, low: _Point, name: str) -> str:
    verb = "fell" if low.score < peak.score else "rose"
    return f"{verb} from {name} {peak.score:.3f} at step {peak.step} to {low.score:.3f} at step {low.step}"


def run_flags(study: Study, run: Run) -> list[Flag]:
    return flags_of(collect_run(study, run), _block_of(study, run))


def run_entry(study: Study, run: Run) -> dict[str, Any]:
    results = collect_run(study, run)
    return entry_of(results, flags_of(results, _block_of(study, run)))


def flags_of(results: RunResults, block: Block) -> list[Flag]:
    """Earliest first. Scores are judged by the study's own metric, whichever the report shows."""
    metric = planned_metric(block, block_metrics(block, []))
    flags = _log_flags(results) + held_out_flags(results, metric)
    for change in results.provenance.get("numerics_changed") or []:
        step, keys = change["step"], ", ".join(change["keys"])
        flags.append(Flag("numerics_changed", step, f"was resumed at step {step} with other {keys}"))
    return sorted(flags, key=lambda flag: flag.step)


def keep_log_flags(folder: RunFolder) -> None:
    """Judge a finished run's log once, so that `status` need not read a thousand of them."""
    flags = [asdict(flag) for flag in training_flags(folder.read_metrics())]
    folder.add_provenance(log_flags={"of": _log_stamp(folder), "flags": flags})


def _log_flags(results: RunResults) -> list[Flag]:
    kept = results.provenance.get("log_flags")
    if kept and kept["of"] == _log_stamp(results.folder):
        return [Flag(**flag) for flag in kept["flags"]]
    return training_flags(results.training)


def _log_stamp(folder: RunFolder) -> list[Any]:
    """Another release may judge by other rules."""
    return [__version__, folder.metrics.stat().st_size if folder.metrics.exists() else 0]


def entry_of(results: RunResults, flags: list[Flag]) -> dict[str, Any]:
    run = results.run
    return {
        **({"block": run.block} if run.block else {}),
        "arm": run.arm,
        "seed": run.seed,
        "id": run.id,
        "state": results.state,
        "path": run.path,
        "flags": list(dict.fromkeys(flag.code for flag in flags)),
        "health": [asdict(flag) for flag in flags],
        "error": results.error,
    }


def _block_of(study: Study, run: Run) -> Block:
    return next(block for block in study.plan.blocks if block.label == run.block)
