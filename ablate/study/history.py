"""What a new plan takes over from the one that the study had: its forks, and with `--reuse` its runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ablate.spec.config import Config
from ablate.spec.plan import Arm, Plan, Run, Setup
from ablate.store.study import Study
from ablate.study.freezing import Freezer, Frozen
from ablate.study.identities import what_changed
from ablate.tasks.loading import with_task_schema


def carry_over(study: Study, before: Plan, freezer: Freezer, reuse: bool) -> list[str]:
    """Change `study.plan` in place. Returns what the user should know about runs that were finished."""
    plan = study.plan
    earlier = {run.path: run for run in (*study.set_aside(), *before.runs) if study.run_folder(run).done}
    changed: dict[str, list[str]] = defaultdict(list)
    for number, run in enumerate(plan.runs):
        old = earlier.get(run.path)
        if old is None or old.id == run.id or study.run_folder(run).done:
            continue
        was, now = before.setup_of(old), plan.setup_of(run)
        change = what_changed(was.identity, now.identity, now.config)
        changed[change].append(run.label)
        if reuse:
            # The old weights, scored as the new runs are.
            config = now.config | {
                key: was.config[key]
                for key in ("model", "warm_start", "reward", "curriculum", "advantage", "train")
            }
            (kept,), _ = reevaluated([(old, was, config)], freezer)
            plan.runs[number] = kept.model_copy(update={"reused": change})
    _keep_forks(study, before, freezer)
    again = "will be trained again; changed: {} (--reuse keeps the old results)"
    fate = "will be kept as trained, and scored like the others; changed: {}" if reuse else again
    notes = [f"{_some(labels)} {fate.format(change)}" for change, labels in changed.items()]
    paths = {run.path for run in plan.runs}
    if gone := [
        run.label for run in before.runs if run.path in earlier and run.path not in paths and not run.fork
    ]:
        notes.append(f"This command leaves {_some(gone)} out of the table; the results stay in the store")
    return notes


def reevaluated(
    runs: Sequence[tuple[Run, Setup, dict[str, Any]]], freezer: Freezer
) -> tuple[list[Run], list[Frozen]]:
    """Each run as it was trained, with the cells that a new config asks for."""
    configs = [with_task_schema(Config.model_validate(config)) for *_, config in runs]
    frozen = freezer.freeze(configs, trains=False)
    result = []
    for (run, was, _), new in zip(runs, frozen, strict=True):
        config = new.setup.config | {key: was.config[key] for key in ("reward", "train")}
        setup = was.model_copy(update={"config": config, "eval_inputs": new.setup.eval_inputs})
        result.append(new.evaluated(run).model_copy(update={"setup": setup}))
    return result, frozen


def _keep_forks(study: Study, before: Plan, freezer: Freezer) -> None:
    """A fork is evaluated like the other arms of its block, whatever has changed in how they are."""
    plan = study.plan
    shown = [run for run in before.runs if (study.path / run.path).is_dir()]
    kept = list({run.path: run for run in (*study.set_aside(), *shown) if run.fork}.values())
    known = {(arm.block, arm.name): arm for arm in before.arms}
    taken = {(arm.block, arm.name) for arm in plan.arms}
    for block in plan.blocks:
        forks = [r for r in kept if r.block == block.label and (r.block, r.arm) not in taken]
        baseline = next(run for run in plan.runs if (run.block, run.arm) == (block.label, block.baseline))
        current = plan.setup_of(baseline).config
        entries = []
        for run in forks:
            was = before.setup_of(run)
            task = was.config["task"] | {"eval_data": current["task"]["eval_data"]}
            entries.append((run, was, was.config | {"eval": current["eval"], "task": task}))
        forks = reevaluated(entries, freezer)[0]
        plan.runs += forks
        for run in {run.arm: run for run in forks}.values():
            arm = known.get((run.block, run.arm)) or Arm(name=run.arm, block=run.block)
            plan.arms.append(arm.model_copy(update={"setup": run.setup}))


def _some(labels: list[str]) -> str:
    return ", ".join(labels) if len(labels) <= 3 else f"{labels[0]} and {len(labels) - 1} more runs"
