"""What a new plan takes over from the one that the study had: its forks, and with `--reuse` its runs."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ablate.dependencies.records import Record
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.planning.identity.matcher import setting_changes
from ablate.planning.identity.results import ResolvedConfig
from ablate.planning.resolve import Resolver
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Arm, Lineage, Plan, Run, Setup
from ablate.spec.usercode import split_file
from ablate.store.study import Study
from ablate.tasks.loading import with_task_schema

_TRAINING = ("model", "warm_start", "curriculum", "advantage", "train")
_TRAINED_AGAIN = "will be trained again: {} (--reuse keeps the old results)"
_RETRAINED = "will be trained again, as --retrain asks; gc frees the old results"
_KEPT = "will be kept as trained, and scored like the others, although {}"


class History:
    """Brings what the study had into `study.plan`. `again` tells the arms that `--retrain` names."""

    def __init__(
        self, study: Study, before: Plan, resolver: Resolver, reuse: bool, again: Callable[[str, str], bool]
    ) -> None:
        self._study, self._before, self._resolver, self._matcher = study, before, resolver, resolver.matcher
        self._reuse, self._again = reuse, again
        earlier = (*study.set_aside(), *before.runs)
        self._finished = {run.path: run for run in earlier if study.run_folder(run).done}
        self._shown = {run.path: run for run in before.runs}
        self._fates: dict[str, list[str]] = defaultdict(list)

    def carry_over(self) -> list[str]:
        """Change the plan in place, and return what the user should know about the earlier results."""
        plan = self._study.plan
        plan.runs = [self._settled(run) for run in plan.runs]
        self._add_forks()
        for run in plan.runs:
            self._explain_evaluation(run)
        notes = [f"{_some(labels)} {fate}" for fate, labels in self._fates.items()]
        paths = {run.path for run in plan.runs}
        gone = [run for run in self._before.runs if run.path in self._finished and run.path not in paths]
        labels = [run.label for run in gone if (self._study.path / run.path).is_dir()]
        if labels:
            notes.append(
                f"This command leaves {_some(labels)} out of the table; the results stay in the store"
            )
        return notes

    def _settled(self, run: Run) -> Run:
        """Return `run`, or the finished run that is kept in its place."""
        old, shown = self._finished.get(run.path), self._shown.get(run.path)
        if not run.steps or self._study.run_folder(run).done:
            return run
        if old is None or old.id == run.id:
            if shown and shown.id != run.id and self._was_deleted(shown):
                self._fates["will be trained again: its weights were deleted"].append(run.label)
            return run
        if self._again(run.block, run.arm):
            self._fates[_RETRAINED].append(run.label)
            return run
        wanted, choice = self._matcher.wanted[run.id], digest(["reuse", self._study.path.name, old.id])
        cause = self._cause(old, run, wanted)
        if not (self._reuse or (old.reused and self._matcher.holds(choice, wanted))):
            self._fates[_TRAINED_AGAIN.format(cause)].append(run.label)
            return run
        self._matcher.remember(choice, old.id, wanted)
        self._fates[_KEPT.format(cause)].append(run.label)
        was, now = self._before.setup_of(old), self._study.plan.setup_of(run)
        config = now.config | {key: was.config[key] for key in _TRAINING}
        (kept,), _ = reevaluated([(old, was, config)], self._resolver)
        return kept.model_copy(update={"reused": cause})

    def _was_deleted(self, run: Run) -> bool:
        return any(self._study.is_evaluated(run, cell) for cell in run.cells if cell.step == run.steps)

    def _cause(self, old: Run, new: Run, wanted: Record) -> str:
        if old.fork and new.fork and old.fork.run != new.fork.run:
            return f"its parent {new.fork.arm} is another run"
        causes = self._matcher.causes(old.id, wanted)
        if causes is None:
            was, now = self._before.setup_of(old), self._study.plan.setup_of(new)
            planned = self._matcher.present.planned
            names = {found: planned.name(key.partition(":")[2]) for key, found in now.inputs.items()}
            causes = setting_changes(was.identity, now.identity, names, self._matcher.reasons)
            causes = causes or [self._matcher.reasons[name] for name in wanted.settings.get("traits", ())]
        if not causes and old.start != new.start:
            assert old.start and new.start
            causes = self._matcher.causes(old.start, self._matcher.wanted[new.start])
            causes = causes or ["the weights of its warm start were deleted"]
        return "; ".join(causes[:4] + (["and more"] if causes[4:] else [])) or "its inputs changed"

    def _explain_evaluation(self, run: Run) -> None:
        old = self._shown.get(run.path)
        if old is None or (run.steps and old.id != run.id):
            return
        evaluated = (cell for cell in old.cells if self._study.is_evaluated(old, cell))
        scored = {(cell.step, cell.dataset): cell for cell in evaluated}
        for cell in run.cells:
            was, wanted = scored.get((cell.step, cell.dataset)), self._matcher.wanted.get(cell.id)
            if not (was and wanted) or self._study.is_evaluated(run, cell):
                continue
            causes = self._matcher.causes(was.id, wanted)
            if causes:
                self._fates[f"will be evaluated again: {'; '.join(causes[:4])}"].append(run.label)
                return

    def _add_forks(self) -> None:
        """Add the study's forks. Each follows its parent, and is evaluated like the rest of its block."""
        study, plan = self._study, self._study.plan
        shown = [run for run in self._before.runs if (study.path / run.path).is_dir()]
        forks = {run.path: run for run in (*study.set_aside(), *shown) if run.fork}.values()
        taken, blocks = {(arm.block, arm.name) for arm in plan.arms}, {block.label for block in plan.blocks}
        waiting = [run for run in forks if run.block in blocks and (run.block, run.arm) not in taken]
        known = {(arm.block, arm.name): arm for arm in self._before.arms}
        while waiting:
            # A fork of a fork comes after it.
            old = next((run for run in waiting if not _parent_of(run, waiting)), waiting[0])
            waiting.remove(old)
            fork = self._fork_again(old)
            if fork is None:
                continue
            if all((arm.block, arm.name) != (old.block, old.arm) for arm in plan.arms):
                arm = known.get((old.block, old.arm)) or Arm(name=old.arm, block=old.block)
                plan.arms.append(arm.model_copy(update={"setup": fork.setup}))
            plan.runs.append(self._settled(fork))

    def _fork_again(self, old: Run) -> Run | None:
        """Plan a fork with today's inputs. None if it has no parent that is up to date."""
        assert old.fork
        plan, changes = self._study.plan, self._changes_of(old)
        parent = _parent_of(old, plan.runs)
        try:
            if parent and not parent.reused and changes is not None:
                composer = Composer(self._matcher.present.project)
                given = single_changes(changes, composer.groups, composer.project)
                settings, earlier = plan.setup_of(parent).config, plan.arm_of(parent).overrides
                config = composer.validated(composer.amended(settings, given, earlier))
            elif (parent and parent.id == old.fork.run) or self._reuse or not self._is_outdated(old.fork.run):
                config = self._stored_config(old)
            else:
                return None
            (new,) = self._resolver.resolve([config])
        except UserError as error:
            self._fates[f"cannot be made again: {error}"].append(old.label)
            return None
        if parent and not (parent.steps or 0) >= old.fork.step < new.config.train.max_steps:
            return None
        parent_id = parent.id if parent else old.fork.run
        lineage = old.fork.model_copy(update={"run": parent_id, "changes": changes})
        return plan_fork_run(new, lineage, (parent or old).start, old, self._again(old.block, old.arm))

    def _changes_of(self, fork: Run) -> list[str] | None:
        assert fork.fork
        arms = {arm.name: arm.overrides for arm in self._before.arms if arm.block == fork.block}
        own, parents = arms.get(fork.arm), arms.get(fork.fork.arm)
        if fork.fork.changes is None and own is not None and parents is not None:
            return own[len(parents) :] if own[: len(parents)] == parents else None
        return fork.fork.changes

    def _is_outdated(self, run_id: str) -> bool:
        made = self._matcher.records.read(run_id)
        return self._matcher.records.is_retired(run_id) or bool(made and self._matcher.changes(run_id, made))

    def _stored_config(self, fork: Run) -> Config:
        plan, was = self._study.plan, self._before.setup_of(fork).config
        block = next(block for block in plan.blocks if block.label == fork.block)
        baseline = next(run for run in plan.runs if (run.block, run.arm) == (block.label, block.baseline))
        current = plan.setup_of(baseline).config
        update = {
            "eval": current["eval"],
            "launcher": current["launcher"],
            "task": was["task"] | {"eval_data": current["task"]["eval_data"]},
            "reward": was["reward"] | {"default_weight": 0},  # a component that is new has no say in it
        }
        return with_task_schema(Config.model_validate(was | update))


def relocated(plan: Plan, study: Study) -> Plan:
    """Return `plan` with its paths below the project where `study` now lies, if all its files are there."""
    if plan.standalone or not plan.project:
        return plan
    was, root = Path(plan.project), Path(plan.setup_of(plan.runs[0]).config["root"])
    if root == study.store.root or not root.is_relative_to(was):
        return plan
    depth = len(root.relative_to(was).parts)
    now = [study.store.root, *study.store.root.parents][min(depth, len(study.store.root.parents))]
    old, new = (json.dumps(f"{path}/")[1:-1] for path in (was, now))
    text = json.dumps(plan.model_dump(mode="json"))
    text = text.replace(f'"{old}', f'"{new}').replace(f":{old}", f":{new}")
    moved = Plan.model_validate_json(text).model_copy(update={"project": str(now)})
    setups = [moved.setup_of(run) for run in moved.runs]
    references = {key.partition(":")[2] for setup in setups for key in setup.inputs | setup.eval_inputs}
    files = (split_file(reference)[0] or Path(reference) for reference in references)
    return moved if all(file.exists() for file in files if file.is_relative_to(now)) else plan


def plan_fork_run(
    new: ResolvedConfig, lineage: Lineage, start: str | None, like: Run, again: bool = False
) -> Run:
    """Plan a fork at the seed, and under the names, of `like`. `start` is its parent's start policy."""
    run = new.run(like.seed, again, lineage, start, arm=like.arm, block=like.block, path=like.path)
    identity = new.setup.identity | {"fork": {"run": lineage.run, "step": lineage.step}}
    return run.model_copy(update={"setup": new.setup.model_copy(update={"identity": identity})})


def reevaluated(
    runs: Sequence[tuple[Run, Setup, dict[str, Any]]], resolver: Resolver
) -> tuple[list[Run], list[ResolvedConfig]]:
    """Return each run as it was trained, with the cells that a new config asks for."""
    configs = [with_task_schema(Config.model_validate(config)) for *_, config in runs]
    resolved = resolver.resolve(configs, trains=False)
    result = []
    for (run, was, _), new in zip(runs, resolved, strict=True):
        evaluated = new.evaluated(run)
        config = new.setup.config | {key: was.config[key] for key in ("reward", "train")}
        # These say how an evaluation computes too, and are in no id.
        machine = {key: new.setup.config["train"][key] for key in ("device", "threads", "fast")}
        config["train"] = config["train"] | machine
        update = new.setup.model_dump(include={"eval_inputs", "eval_rows", "verdicts", "component_code"})
        # A run that is not done yet still reads its training rows, which the new config has not measured.
        longest = was.longest_prompt and max(was.longest_prompt, new.setup.longest_prompt or 0)
        update |= {"config": config, "longest_prompt": longest, "has_choices": new.setup.has_choices}
        setup = was.model_copy(update=update | {"harness": new.setup.harness})
        result.append(evaluated.model_copy(update={"setup": setup}))
    return result, resolved


def _parent_of(fork: Run, runs: Sequence[Run]) -> Run | None:
    assert fork.fork
    return next((r for r in runs if (r.block, r.arm, r.seed) == (fork.block, fork.fork.arm, fork.seed)), None)


def _some(labels: list[str]) -> str:
    return ", ".join(labels) if len(labels) <= 3 else f"{labels[0]} and {len(labels) - 1} more runs"
