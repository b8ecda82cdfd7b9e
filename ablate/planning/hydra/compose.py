"""The `Composer`, which turns the overrides of one arm into a validated config."""

import copy
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, create_model

from ablate.planning.hydra import interpolation, tree
from ablate.planning.hydra.groups import Composition, Groups
from ablate.planning.hydra.overrides import TRL_ALIASES, Change
from ablate.planning.hydra.recipes import refuse_recipe
from ablate.planning.hydra.tree import Tree
from ablate.spec.config import Config, DesignConfig, TaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.kinds import DesignKind
from ablate.spec.schema import ModelT, Section, flatten, validate
from ablate.spec.secrets import require_no_keys
from ablate.tasks.loading import built_in_class, with_task_schema

ANY_MODEL = "pretrained"
_KEPT_BY_EVAL_OPTIONS = ("benchmarks", "lm_eval", "metric", "batch_size", "server")
# The first release left these names to the user's own variables and groups.
NEWER_KEYS = ("design", "controls", "tune", "decide")


class Composer:
    """Composes configs from a project's `conf/` and the shipped one.

    Example:
        Composer(project).config([Change("reward", "uniform"), Change("train.max_steps", 20)])
    """

    def __init__(self, project: Path) -> None:
        self.project = project
        self._groups = Groups(project)
        self.groups = self._groups.options
        self._now = datetime.now().astimezone()  # one for all arms and seeds

    def is_group(self, change: Change) -> bool:
        """Return whether this picks a group's option, as `seeds=three` does and `seeds=[1,2]` does not."""
        if change.key.partition("@")[0] not in self.groups or isinstance(change.value, dict):
            return False
        if change.key == "design" and change.value in get_args(DesignKind):
            return change.value in self.groups["design"]
        return change.key != "seeds" or isinstance(change.value, str)

    def choice(self, group: str, changes: Sequence[Change]) -> str:
        """Return the group's option under these overrides, or its own name if it has no single one."""
        return self._composed(self._normalized(changes)).choices.get(group, group)

    def hydras_own(self, changes: Sequence[Change]) -> Tree:
        """Return the `hydra` section that the chosen options give."""
        return self._groups.outline(self._picked(self._normalized(changes))).hydra

    def seeds(self, changes: Sequence[Change]) -> Any:
        """Return the seeds that the chosen options give. A file's `seed` yields only to `seeds=OPTION`."""
        composed = self._composed(self._normalized(changes)).settings
        if "seed" in composed and all(change.key != "seeds" for change in changes):
            return [composed["seed"]]
        return composed.get("seeds", Config.model_fields["seeds"].default)

    def settings(self, changes: Sequence[Change]) -> Tree:
        """Return the config as plain data, with its interpolations still in it."""
        changes = self._normalized(changes)
        composition = self._composed(changes)
        composed = {key: value for key, value in composition.settings.items() if key != "seed"}
        composed["seeds"] = self.seeds(changes)
        if "design" in composed and not isinstance(composed["design"], dict):
            composed["design"] = {"kind": composed["design"]}
        _refuse_own_values(composed)
        refuse_recipe(composed.get("train"))
        values = [change for change in changes if not self.is_group(change)]
        target = next(
            (c.value for c in values if c.key == "task._target_"), tree.select(composed, "task._target_")
        )
        defaults = _defaults(Config) | {"task": _defaults(built_in_class(target).Config)}
        settings = _changed(_with_aliases(tree.merged(defaults, composed)), values)
        if interpolation.mentions(settings, "runtime.choices"):
            settings[interpolation.CHOICES] = self._groups.hydras_choices | composition.choices
        return settings

    def refuse_own_variable(self, change: Change) -> None:
        """Raise `UserError` if this adds a variable under the name of one of ablate's newer keys."""
        name = change.key.partition(".")[0]
        if name in NEWER_KEYS and change.action == "add" and not self.is_group(change):
            raise UserError(
                f"+{change.key}: {name} is one of ablate's own keys; leave out the +, or for a variable of "
                f"yours write +variables.{change.key} and ${{variables.{change.key}}}"
            )

    def part(self, schema: type[ModelT], changes: Sequence[Change]) -> ModelT:
        """Return the top-level settings that `schema` has. The others need not be valid yet."""
        settings = self.settings(changes)
        if interpolation.mentions({key: settings.get(key) for key in schema.model_fields}, "${"):
            settings = interpolation.resolved(settings, self.project, self._now)
        return validate(schema, {key: settings[key] for key in schema.model_fields if key in settings})

    def amended(self, settings: Tree, changes: Sequence[Change], earlier: Sequence[str]) -> Tree:
        """Return a stored config with further overrides. A group's option replaces that group's section.

        `earlier` are the overrides that the config was composed from.
        """
        settings = copy.deepcopy(settings)
        for change in filter(self.is_group, changes):
            if change.key not in ("reward", "curriculum", "advantage", "eval"):
                raise UserError(
                    f"{change}: an existing study cannot switch its {change.key}; set individual keys"
                )
            section = self.settings([*self._task_of(earlier), change])[change.key]
            if change.key == "eval":  # an option says how to evaluate; on what stays as it is
                section |= {k: v for k, v in settings["eval"].items() if k in _KEPT_BY_EVAL_OPTIONS}
            settings[change.key] = section
        return _changed(settings, [change for change in changes if not self.is_group(change)])

    def validated(self, settings: Tree, seed: int | None = None) -> Config:
        """Return the config of these settings, with the task's shorthands written out."""
        config = self.as_written(settings, seed)
        task, named = config.task.located(self.project).split_benchmarks()
        evaluation = config.eval.model_copy(update={"benchmarks": config.eval.benchmarks | named})
        task, reward = task.with_reward(config.reward, config.curriculum)
        return config.model_copy(update={"task": task, "reward": reward, "eval": evaluation})

    def as_written(self, settings: Tree, seed: int | None = None) -> Config:
        """Return the validated config, with the task's shorthands still in it."""
        settings = settings if seed is None else settings | {"seed": seed}
        resolved = interpolation.resolved(settings, self.project, self._now)
        require_no_keys(resolved)
        for key, value in flatten(resolved).items():
            if value == "???":
                raise UserError(f"{key} has no value; set it")
        variables = {key: resolved.pop(key) for key in list(resolved) if key not in Config.model_fields}
        resolved["variables"] = resolved.get("variables", {}) | variables
        return with_task_schema(validate(Config, resolved))

    def config(self, changes: Sequence[Change]) -> Config:
        return self.validated(self.settings(changes))

    def _normalized(self, changes: Sequence[Change]) -> list[Change]:
        """Turn `model=OWNER/NAME`, `model=FOLDER` or a lone `model.name` into `ANY_MODEL` and a name.

        `design=KIND` becomes `design.kind=KIND`.
        """
        result = []
        for change in changes:
            name = str(change.value)
            is_model = change.key == "model" and change.action == "set" and name not in self.groups["model"]
            if is_model and self.is_group(change) and ("/" in name or (self.project / name).is_dir()):
                result += [Change("model", ANY_MODEL), Change("model.name", name)]
            elif change.key == "design" and not (self.is_group(change) or isinstance(change.value, dict)):
                result += _design_changes(change)
            else:
                result.append(change)
        if any(change.key == "model.name" for change in result):  # a model from scratch has no name
            result = [c for c in result if c.key != "model" or not self._is_scratch(c)]
        keys = {change.key for change in result}
        if "model.name" in keys and "model" not in keys and not self._files_choose_model(result):
            return [Change("model", ANY_MODEL), *result]
        return result

    def _is_scratch(self, choice: Change) -> bool:
        return self.is_group(choice) and bool(tree.select(self._composed([choice]).settings, "model.scratch"))

    def _files_choose_model(self, changes: Sequence[Change]) -> bool:
        """Return whether a defaults list, and not a task's preset, chooses a model that has a name."""
        picked = self._picked(changes)
        if "model" in self._groups.presets(picked):
            return False
        return not tree.select(self._groups.outline(picked).settings, "model.scratch")

    def _task_of(self, overrides: Sequence[str]) -> list[Change]:
        """Return the choice of the task that an arm's stored overrides come to."""
        picked = []
        for text in overrides:
            key, _, option = text.partition("=")
            group = key.lstrip("+")
            if group in self.groups and (group in ("task", *NEWER_KEYS) or group not in Config.model_fields):
                value = json.loads(option) if option.startswith(('["', '{"')) else option
                picked.append(Change(group, value, "set" if group == key else "add"))
        task = self._groups.outline(self._picked(picked)).choices.get("task")
        return [Change("task", task)] if task else []

    def _picked(self, changes: Sequence[Change]) -> list[Change]:
        return [change for change in changes if self.is_group(change)]

    def _composed(self, changes: Sequence[Change]) -> Composition:
        return self._groups.compose(self._picked(changes), changes)


def _design_changes(change: Change) -> list[Change]:
    if change.value in (None, "none"):
        return [Change("design", dict(DesignConfig()))]
    if change.value not in get_args(DesignKind):
        raise UserError(f"{change}: no such design; {suggest(change.value_text, get_args(DesignKind))}")
    return [Change("design.kind", change.value)]


def _refuse_own_values(composed: Tree) -> None:
    """Refuse what a file in `conf/` holds under one of the newer keys, if that is no value for it."""
    for name in (name for name in NEWER_KEYS if name in composed):
        field = Config.model_fields[name]
        definition: Any = {name: (field.annotation, field)}
        value = composed[name]
        if name == "design" and value.get("kind") in (None, *get_args(DesignKind)):
            value = value | {"kind": "factorial"}  # the command line may complete it
        try:
            if not interpolation.mentions({name: value}, "${"):
                validate(create_model("Key", __base__=Section, **definition), {name: value})
        except UserError as error:
            raise UserError(
                f"a file in conf/ sets {name}, which is one of ablate's own keys ({error}); for a variable "
                f"of yours, move it below `variables` and write ${{variables.{name}}}"
            ) from None


def _defaults(schema: type[BaseModel]) -> Tree:
    defaults: Tree = {}
    for name, field in schema.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, BaseModel) and section is not TaskConfig:
            defaults[name] = _defaults(section)
        else:
            defaults[field.alias or name] = "???" if field.is_required() else field.default
    return defaults


def _changed(settings: Tree, values: Sequence[Change]) -> Tree:
    for change in values:
        tree.apply(settings, change)
        if change.key == "train.max_steps":
            settings["train"]["epochs"] = None  # whichever of the two is given last decides
    return _with_aliases(settings)


def _with_aliases(settings: Tree) -> Tree:
    trl = tree.select(settings, "train.trl")
    for field in TRL_ALIASES.keys() & trl.keys() if isinstance(trl, dict) else ():
        tree.apply(settings, Change(TRL_ALIASES[field], trl.pop(field)))
    return settings
