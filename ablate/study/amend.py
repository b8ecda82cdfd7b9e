"""Adds to a study that exists: further evaluations, or a fork."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Lineage, Plan, Run, run_path
from ablate.spec.schema import flatten
from ablate.store.study import Study
from ablate.study.checks import describe_block
from ablate.study.compose import Composer
from ablate.study.freezing import Freezer
from ablate.study.history import reevaluated
from ablate.study.identities import run_identity
from ablate.study.launchers import compose_launcher, is_launcher_key
from ablate.study.overrides import single_changes
from ablate.study.planner import Planned
from ablate.tasks.loading import DEFAULT_BENCHMARK
from ablate.train.resume import inherit

# The optimizer's saved state would not fit, or the fork would not share its parent's past.
_FIXED_IN_A_FORK = ("model", "warm_start", "seed", "task._target_", "train.command", "train.trl.optim")


class _Amendment:
    """A study's stored configs with further overrides. They are not composed again: YAML changes."""

    def __init__(self, study: Study, overrides: list[str], dry_run: bool) -> None:
        if study.plan.standalone:
            raise UserError(f"{study.plan.name} is an imported study, and has no weights")
        self.study = Study(study.path, study.plan.model_copy(deep=True))
        self.study.plan.dry_run = dry_run
        self._before = study.plan
        self._composer = Composer(Path(study.plan.project or "."))
        changes = single_changes(overrides, self._composer.groups)
        self.changes = [change for change in changes if not is_launcher_key(change.key)]
        stored = study.plan.setup_of(study.plan.runs[0]).config["launcher"]
        self.launcher = compose_launcher([c for c in changes if is_launcher_key(c.key)], Path.cwd(), stored)
        self.freezer = Freezer(
            study.store, self._composer.project, study.plan.quick_test, given_from=Path.cwd()
        )

    def config(self, run: Run) -> Config:
        plan = self.study.plan
        settings = copy.deepcopy(plan.setup_of(run).config) | {"launcher": self.launcher.model_dump()}
        if not settings["task"]["eval_data"] and not settings["eval"]["benchmarks"]:
            settings["eval"]["benchmarks"] = {DEFAULT_BENCHMARK: None}  # it stays when another is added
        chosen = (text.partition("=") for text in reversed(plan.arm_of(run).overrides))
        task = next((option for key, _, option in chosen if key == "task"), None)
        settings = self._composer.amended(settings, self.changes, task)
        return self.freezer.anchored(self._composer.resolve(settings))

    def planned(self) -> Planned:
        return Planned(self.study, self.launcher, self._before)


def plan_evaluation(study: Study, overrides: list[str], dry_run: bool) -> Planned:
    amendment = _Amendment(study, overrides, dry_run)
    plan = amendment.study.plan
    entries = []
    for run in plan.runs:
        config, was = amendment.config(run), plan.setup_of(run)
        if run.steps and not run.reused:
            _require_same_training(config, was.inputs, was.identity, plan)
        entries.append((run, was, config.model_dump(mode="json")))
    plan.runs, frozen = reevaluated(entries, amendment.freezer)
    for run, new in zip(plan.runs, frozen, strict=True):
        plan.arm_of(run).setup = run.setup
        for number, block in enumerate(plan.blocks):
            if (block.label, block.baseline) == (run.block, run.arm):
                plan.blocks[number] = describe_block(block.label, block.baseline, new.config, new.facts)
    for run in plan.runs:
        if run.setup == plan.arm_of(run).setup:
            run.setup = None
    return amendment.planned()


def _require_same_training(
    config: Config, inputs: dict[str, str], identity: dict[str, Any], plan: Plan
) -> None:
    try:
        old, new = flatten(identity), flatten(run_identity(config, inputs, plan.quick_test))
        changed = next((key for key in {**old, **new} if old.get(key) != new.get(key)), None)
    except KeyError as unplanned:
        changed = str(unplanned.args[0]).partition(":")[2]
    if changed:
        raise UserError(
            f"{changed} is part of training, and `ablate eval` trains nothing; run a new study with it"
        )


def plan_fork(
    study: Study, parents: Sequence[Run], step: int, overrides: list[str], name: str | None, dry_run: bool
) -> Planned:
    if len({(run.block, run.arm) for run in parents}) > 1:
        raise UserError(f"fork takes one run or one arm, such as {study.plan.name}/{parents[0].label}")
    amendment = _Amendment(study, overrides, dry_run)
    plan, parent_arm = amendment.study.plan, study.plan.arm_of(parents[0])
    for change in amendment.changes:
        if change.key == "task" or change.key.startswith(_FIXED_IN_A_FORK):
            raise UserError(f"a fork goes on with its parent's {change.key}; run a new study to change it")
    for parent in parents:
        _require_forkable(study, parent, step)
    name = name or ",".join(
        [f"{parent_arm.name}@{step}", *(f"{c.key}={c.value_text}" for c in amendment.changes)]
    )

    forks = []
    frozen = amendment.freezer.freeze([amendment.config(parent) for parent in parents])
    for parent, new in zip(parents, frozen, strict=True):
        if new.config.train.max_steps <= step:
            raise UserError(
                f"the run ends at step {new.config.train.max_steps}; add train.max_steps above {step}"
            )
        if step % new.config.train.updates_per_batch:
            raise UserError(f"--step {step} must be a multiple of train.trl.num_iterations")
        identity = new.setup.identity | {"fork": {"run": parent.id, "step": step}}
        fork = Run(
            arm=name,
            block=parent.block,
            seed=parent.seed,
            id=digest([identity, parent.seed]),
            path=run_path(parent.block, name, parent.seed),
            steps=new.config.train.max_steps,
            start=parent.start,
            fork=Lineage(arm=parent.arm, run=parent.id, step=step),
            setup=new.setup.model_copy(update={"identity": identity}),
        )
        forks.append(new.evaluated(fork))

    paths = {fork.path for fork in forks}
    if any((run.block, run.arm) == (parent_arm.block, name) and not run.fork for run in plan.runs):
        raise UserError(f"--name {name}: the study has such an arm already; choose another name")
    plan.runs = [run for run in plan.runs if run.path not in paths] + forks
    plan.arms = [arm for arm in plan.arms if (arm.block, arm.name) != (parent_arm.block, name)]
    changes = [*parent_arm.overrides, *map(str, amendment.changes)]
    plan.arms.append(Arm(name=name, block=parent_arm.block, overrides=changes, setup=forks[0].setup))
    for parent, fork in zip(parents, forks, strict=True):
        # Now, since a parent that is still training drops its older optimizer states.
        if not dry_run and not (folder := study.run_folder(fork)).checkpoints():
            inherit(folder, study.run_folder(parent), step)
    return amendment.planned()


def _require_forkable(study: Study, parent: Run, step: int) -> None:
    folder = study.run_folder(parent)
    checkpoint = folder.checkpoint(step)
    if not checkpoint.resumable or checkpoint.damage():
        others = [str(c.step) for c in folder.checkpoints() if c.resumable and c.step != step]
        hint = f"these can: {', '.join(others)}" if others else "it has no checkpoint with an optimizer state"
        raise UserError(f"{parent.label} cannot be forked at step {step}; {hint}")
