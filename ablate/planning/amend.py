"""Further overrides for a study that exists, and `ablate eval STUDY`."""

from collections.abc import Sequence
from pathlib import Path

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change, single_changes
from ablate.planning.identity.ids import run_identity
from ablate.planning.launchers import compose_launcher, is_launcher_key
from ablate.planning.planner import Planned, shown_results
from ablate.planning.replan import reevaluated, relocated
from ablate.planning.resolve import Resolver
from ablate.planning.sweep import is_study_key
from ablate.planning.validate import describe_block
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Run, Setup
from ablate.spec.schema import flatten
from ablate.store.study import Study
from ablate.tasks.loading import DEFAULT_BENCHMARK


def plan_evaluation(study: Study, overrides: list[str], dry_run: bool) -> Planned:
    """Plan the evaluations of an existing study anew, with further overrides."""
    amendment = Amendment(study, overrides, dry_run)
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
                raise UserError(f"{key} belongs to the study's own command; run that again with it")
        stored = plan.setup_of(plan.runs[0]).config["launcher"]
        self.launcher = compose_launcher([c for c in changes if is_launcher_key(c.key)], Path.cwd(), stored)
        shown = shown_results(self._before)
        self.resolver = Resolver(study.store, project, plan.quick_test, self.launcher, shown, Path.cwd())

    def config(self, run: Run, changes: Sequence[Change]) -> Config:
        plan = self.study.plan
        settings = plan.setup_of(run).config | {"launcher": self.launcher.model_dump()}
        adds_benchmark = any(change.key.startswith("eval.benchmarks") for change in changes)
        if adds_benchmark and not settings["task"]["eval_data"] and not settings["eval"]["benchmarks"]:
            settings["eval"] = settings["eval"] | {"benchmarks": {DEFAULT_BENCHMARK: None}}  # the task's own
        settings = self._composer.amended(settings, changes, plan.arm_of(run).overrides)
        return self.resolver.anchored(self._composer.validated(settings))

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
