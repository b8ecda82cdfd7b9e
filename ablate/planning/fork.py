"""`ablate fork`: new runs that go on from their parents' checkpoints, as a further arm of the study."""

from collections.abc import Sequence

from ablate.planning.amend import Amendment
from ablate.planning.hydra.overrides import Change
from ablate.planning.identity.results import ResolvedConfig
from ablate.planning.planner import Planned
from ablate.planning.replan import plan_fork_run
from ablate.planning.runs import require_free_name
from ablate.spec.errors import UserError
from ablate.spec.plan import Arm, Lineage, Plan, Run, run_path
from ablate.store.study import Study
from ablate.trainers.resume import inherit

# The optimizer's saved state would not fit, or the fork would not share its parent's past.
_FIXED = ("model", "warm_start", "task._target_", "train.trainer", "train.command", "train.trl.optim")


def plan_fork(
    study: Study, parents: Sequence[Run], step: int, overrides: list[str], name: str | None, dry_run: bool
) -> Planned:
    """Plan a run that goes on from the checkpoint at `step` of each parent, with further overrides."""
    if len({(run.block, run.arm) for run in parents}) > 1:
        raise UserError(f"fork takes one run or one arm, such as {study.plan.name}/{parents[0].label}")
    amendment = Amendment(study, overrides, dry_run)
    _require_changeable(amendment.changes)
    for parent in parents:
        _require_forkable(study, parent, step)
    # A fork often follows a fix to the reward's code. Its block must then be scored by that code too.
    amendment.evaluate_all([])
    plan = amendment.study.plan
    parents = [run for run in plan.runs if run.path in {parent.path for parent in parents}]
    arm = plan.arm_of(parents[0])

    name = name or ",".join([f"{arm.name}@{step}", *(f"{c.key}={c.value_text}" for c in amendment.changes)])
    require_free_name(name, arm.block)
    configs = amendment.resolver.resolve([amendment.config(parent, amendment.changes) for parent in parents])
    changes = [str(change) for change in amendment.changes]
    forks = [_fork(parent, new, step, name, changes) for parent, new in zip(parents, configs, strict=True)]
    overrides = [*arm.overrides, *changes]
    _join(plan, Arm(name=name, block=arm.block, overrides=overrides, setup=forks[0].setup), forks)
    for parent, fork in zip(parents, forks, strict=True):
        # Now, since a parent that is still training drops its older optimizer states.
        if not dry_run and not study.run_folder(fork).checkpoints():
            inherit(study.run_folder(fork), study.run_folder(parent), step)
    return amendment.planned(train=[fork.id for fork in forks])


def _require_changeable(changes: list[Change]) -> None:
    for change in changes:
        if change.key == "task" or change.key.startswith(_FIXED):
            raise UserError(f"a fork goes on with its parent's {change.key}; run a new study to change it")
        if change.key.startswith(("eval", "task.eval_data")):
            raise UserError(f"{change.key}: a fork is evaluated as its study is; see `ablate eval STUDY`")


def _require_forkable(study: Study, parent: Run, step: int) -> None:
    folder = study.run_folder(parent)
    checkpoint = folder.checkpoint(step)
    if not checkpoint.resumable or checkpoint.damage():
        others = [str(c.step) for c in folder.checkpoints() if c.resumable and c.step != step]
        hint = f"these can: {', '.join(others)}" if others else "it has no checkpoint with an optimizer state"
        raise UserError(f"{parent.label} cannot be forked at step {step}; {hint}")


def _fork(parent: Run, new: ResolvedConfig, step: int, name: str, changes: list[str]) -> Run:
    train = new.config.train
    if train.max_steps <= step:
        raise UserError(f"the run ends at step {train.max_steps}; add train.max_steps above {step}")
    if step % train.updates_per_batch:
        raise UserError(f"--step {step} must be a multiple of train.trl.num_iterations")
    lineage = Lineage(arm=parent.arm, run=parent.id, step=step, changes=changes)
    like = parent.model_copy(update={"arm": name, "path": run_path(parent.block, name, parent.seed)})
    return plan_fork_run(new, lineage, parent.start, like)


def _join(plan: Plan, arm: Arm, forks: list[Run]) -> None:
    """Add the forks to the plan. The same fork may come again, but any other needs a name of its own."""

    def design(run: Run) -> object:
        settings = {key: value for key, value in plan.setup_of(run).identity.items() if key != "fork"}
        return run.fork and (run.fork.arm, run.fork.step, settings)

    def request(run: Run) -> object:
        return run.fork and (run.fork.arm, run.fork.step, run.fork.changes)

    namesakes = [run for run in plan.runs if (run.block, run.arm) == (arm.block, arm.name)]
    if not namesakes:
        plan.arms.append(arm)
    elif design(namesakes[0]) != design(forks[0]) and request(namesakes[0]) != request(forks[0]):
        raise UserError(f"the study has another arm called {arm.name}; name this one with --name")
    paths = {fork.path for fork in forks}
    plan.runs = [run for run in plan.runs if run.path not in paths] + forks
