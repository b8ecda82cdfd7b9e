"""All of a run's flags, and its entry in `status --json` and in the summary."""

from dataclasses import asdict
from typing import Any

from ablate.report.collect import RunResults, collect_run
from ablate.report.health.flag import Flag
from ablate.report.health.held_out import held_out_flags
from ablate.report.health.training import training_flags
from ablate.report.metrics import block_metrics, planned_metric
from ablate.spec.plan import Block, Run
from ablate.spec.version import __version__
from ablate.store.runs import RunFolder
from ablate.store.study import Study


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
