"""Changes a study that exists: `ablate eval STUDY` scores it anew, and `ablate fork` adds an arm to it."""

from collections.abc import Sequence
from pathlib import Path

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change, single_changes
from ablate.planning.hydra.tree import Tree
from ablate.planning.identity.ids import run_identity
from ablate.planning.identity.results import ResolvedConfig
from ablate.planning.launchers import compose_launcher, is_launcher_key
from ablate.planning.planner import Planned, shown_results
from ablate.planning.replan import plan_fork_run, reevaluated, relocated
from ablate.planning.resolve import Resolver
from ablate.planning.runs import require_free_name
from ablate.planning.sweep import is_study_key
from ablate.planning.validate import describe_block
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Arm, Lineage, Plan, Run, Setup, run_path
from ablate.spec.schema import flatten
from ablate.store.study import Study
from ablate.tasks.loading import DEFAULT_BENCHMARK
from ablate.trainers.resume import inherit

# The optimizer's saved state would not fit, or the fork would not share its parent's past.
_FIXED = ("model", "warm_start", "task._target_", "train.trainer", "train.command", "train.trl.optim")


def plan_evaluation(study: Study, overrides: list[str], dry_run: bool) -> Planned:
    """Plan the evaluations of an existing study anew, with further overrides."""
    amendment = Amendment(study, overrides, dry_run)
    amendment.add_to_command(overrides)
    amendment.evaluate_all(amendment.changes)
    # A probe of a model that is built on first use needs its warm start, and has no other training.
    return amendment.planned(train=[run.id for run in amendment.study.plan.runs if not run.steps])


class Amendment:
    """Changes a study's plan. It starts from the stored configs, since the YAML files may have changed."""

    def __init__(self, study: Study, overrides: list[str], dry_run: bool) -> None:
        if study.plan.standalone:
            raise UserError(f"{study.plan.name} is an imported study, and has no weights")
        if study.is_copy:
            raise UserError(
                f"{study.path} is a copy without its store; work on the original, or copy its root"
            )
        self._before = relocated(study.plan, study)
        self.study = Study(study.path, self._before.model_copy(deep=True, update={"dry_run": dry_run}))
        plan, project = self.study.plan, Path(self._before.project or ".")
        if not project.is_dir():
            raise UserError(
                f"the study's project {project} is gone; run its command again from the new place"
            )
        self._composer = Composer(project)
        changes = single_changes(overrides, self._composer.groups)
        self.changes = [change for change in changes if not is_launcher_key(change.key)]
        for key in (change.key for change in self.changes):
            if is_study_key(key) or key.startswith("seed"):
                raise UserError(
                    f"{key} cannot be changed here; add it to the study's original command, and run that "
                    "again"
                )
        stored = plan.setup_of(plan.runs[0]).config["launcher"]
        self.launcher = compose_launcher([c for c in changes if is_launcher_key(c.key)], Path.cwd(), stored)
        shown = shown_results(self._before)
        self.resolver = Resolver(study.store, project, plan.quick_test, self.launcher, shown, Path.cwd())

    def config(self, run: Run, changes: Sequence[Change]) -> Config:
        plan = self.study.plan
        settings = plan.setup_of(run).config | {"launcher": self.launcher.model_dump()}
        if _adds_first_benchmark(settings, changes):
            settings["eval"] = settings["eval"] | {"benchmarks": {DEFAULT_BENCHMARK: None}}  # the task's own
        settings = self._composer.amended(settings, changes, plan.arm_of(run).overrides)
        return self.resolver.anchored(self._composer.validated(settings))

    def add_to_command(self, overrides: list[str]) -> None:
        """Keep the study's command one that gives its table, since the advice goes on from it."""
        plan = self.study.plan
        words = [word for word in overrides if not is_launcher_key(_key_of(word))]
        if _adds_first_benchmark(plan.setup_of(plan.runs[0]).config, self.changes):
            words.insert(0, f"eval.benchmarks.{DEFAULT_BENCHMARK}=null")
        if plan.command:
            latest = {_key_of(word): word for word in words}
            plan.command = [*(word for word in plan.command if _key_of(word) not in latest), *latest.values()]

    def evaluate_all(self, changes: Sequence[Change]) -> None:
        """Plan every run's cells anew, with the scoring code and the benchmarks as they are now."""
        plan, entries = self.study.plan, []
        for run in plan.runs:
            config, was = self.config(run, changes), plan.setup_of(run)
            if run.steps and not run.reused:
                _require_same_training(config, was, plan.quick_test)
            entries.append((run, was, config.model_dump(mode="json")))
        plan.runs, resolved = reevaluated(entries, self.resolver)
        for run, new in zip(plan.runs, resolved, strict=True):
            plan.arm_of(run).setup = run.setup
            for number, block in enumerate(plan.blocks):
                if (block.label, block.baseline) == (run.block, run.arm):
                    plan.blocks[number] = describe_block(run.block, run.arm, new.config, new.facts)
        for run in plan.runs:
            if run.setup == plan.arm_of(run).setup:
                run.setup = None

    def planned(self, train: list[str]) -> Planned:
        return Planned(self.study, self.launcher, self.resolver.matcher, self._before, train=train)


def _adds_first_benchmark(settings: Tree, changes: Sequence[Change]) -> bool:
    adds = any(change.key.startswith("eval.benchmarks") for change in changes)
    return adds and not settings["task"]["eval_data"] and not settings["eval"]["benchmarks"]


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _require_same_training(config: Config, was: Setup, quick_test: bool) -> None:
    trained = {key: value for key, value in was.identity.items() if key not in ("fork", "traits")}
    try:
        old, new = flatten(trained), flatten(run_identity(config, was.inputs, quick_test))
        # An evaluation may have another launcher than training had.
        keys = (key for key in {**old, **new} if key not in ("train.micro_batch", "train.processes"))
        changed = next((key for key in keys if old.get(key) != new.get(key)), None)
    except KeyError as unplanned:
        changed = str(unplanned.args[0]).partition(":")[2]
    if changed:
        raise UserError(
            f"{changed} is part of training, and `ablate eval` trains nothing; run a new study with it"
        )


def plan_fork(
    study: Study, parents: Sequence[Run], step: int, overrides: list[str], name: str | None, dry_run: bool
) -> Planned:
    """Plan a run that goes on from the checkpoint at `step` of each parent, with further overrides."""
    if len(parents) > 1 and study.plan.is_adaptive:  # of a whole arm, the runs that its row shows
        shown = {run.path for run in needed_runs(study) if run.seed in study.plan.seeds}
        parents = [run for run in parents if run.path in shown] or parents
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
    setup, control = forks[0].setup, configs[0].config.reward.control
    _join(plan, Arm(name=name, block=arm.block, overrides=overrides, setup=setup, control=control), forks)
    for parent, fork in zip(parents, forks, strict=True):
        # Now, since a parent that is still training drops its older optimizer states.
        if not dry_run and not study.run_folder(fork).checkpoints():
            inherit(study.run_folder(fork), study.run_folder(parent), step)
    return amendment.planned(train=[fork.id for fork in forks])


def _require_changeable(changes: list[Change]) -> None:
    for change in changes:
        if change.key == "task" or change.key.startswith(_FIXED):
            raise UserError(f"a fork must keep its parent's {change.key}; run a new study to change it")
        if change.key.startswith(("eval", "task.eval_data")):
            raise UserError(
                f"{change.key}: a fork uses the evaluation settings of its study; see `ablate eval STUDY`"
            )


def _require_forkable(study: Study, parent: Run, step: int) -> None:
    folder = study.run_folder(parent)
    checkpoint = folder.checkpoint(step)
    if not checkpoint.resumable or checkpoint.damage():
        others = [str(c.step) for c in folder.checkpoints() if c.resumable and c.step != step]
        hint = (
            f"you can fork at these steps: {', '.join(others)}"
            if others
            else "it has no checkpoint with an optimizer state"
        )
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
