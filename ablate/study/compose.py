"""From overrides to one validated config."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from ablate.spec.config import Config, TaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.reader import read_yaml
from ablate.spec.schema import flatten, validate
from ablate.spec.secrets import require_no_keys
from ablate.study import folders, tree
from ablate.study.overrides import TRL_ALIASES, Change
from ablate.study.quoting import quoted
from ablate.study.sources import ConfSource
from ablate.study.tree import Tree
from ablate.tasks.loading import built_in_class, with_task_schema

ROOT_CONFIG = "ablate"
ANY_MODEL = "pretrained"
_KEPT_BY_EVAL_OPTIONS = ("benchmarks", "metric", "batch_size", "server")
_USES_SEED = re.compile(r"\$\{[^\"]*\bseed\b")

OmegaConf.register_new_resolver("nonzero", bool, replace=True)


class Composer:
    """Hydra composes each combination of group options once. Values are applied to copies of that."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.groups = folders.groups(project)
        search_path = create_config_search_path(None)
        for folder in folders.search_path("conf", project):
            search_path.prepend(
                "main", f"{ConfSource.scheme()}://{folder}", SearchPathQuery(provider="schema")
            )
        self._loader = ConfigLoaderImpl(search_path)
        self._composed: dict[tuple[str, ...], Tree] = {}

    def is_group(self, change: Change) -> bool:
        """`seeds` is both: `seeds=three` picks an option, and `seeds=[1,2]` sets the value."""
        if change.key.partition("@")[0] not in self.groups or isinstance(change.value, dict):
            return False
        return change.key != "seeds" or isinstance(change.value, str)

    def default_choice(self, group: str) -> str:
        root = folders.find("conf", "config", ROOT_CONFIG, self.project)
        return str(
            next(entry[group] for entry in read_yaml(root, foreign=True)["defaults"] if group in entry)
        )

    def choices(self, changes: Sequence[Change]) -> dict[str, str]:
        """The option of each group that the overrides, or else the task's presets, choose."""
        chosen = {
            c.key: str(c.value)
            for c in self._normalized(changes)
            if self.is_group(c) and c.action != "delete"
        }
        task = self._compose([Change("task", chosen["task"])] if "task" in chosen else [])
        return {**(tree.select(task, "task.presets") or {}), **chosen}

    def settings(self, changes: Sequence[Change]) -> Tree:
        """The config as plain data, with its interpolations still in it."""
        changes = self._normalized(changes)
        picked = {change.key: change for change in changes if self.is_group(change)}
        presets = [
            Change(group, option) for group, option in self.choices(changes).items() if group not in picked
        ]
        composed = self._compose([*presets, *picked.values()])
        values = [change for change in changes if not self.is_group(change)]
        target = next(
            (c.value for c in values if c.key == "task._target_"), tree.select(composed, "task._target_")
        )
        defaults = _defaults(Config) | {"task": _defaults(built_in_class(target).Config)}
        return self.changed(_with_aliases(tree.merged(defaults, composed)), values)

    def amended(self, settings: Tree, changes: Sequence[Change], task: str | None) -> Tree:
        """A resolved config with further overrides. A group's option replaces that group's section."""
        for change in filter(self.is_group, changes):
            if change.key not in ("reward", "curriculum", "advantage", "eval"):
                raise UserError(
                    f"{change}: a study that exists cannot switch its {change.key}; set single keys"
                )
            section = self.settings([*([Change("task", task)] if task else []), change])[change.key]
            if change.key == "eval":  # an option says how to evaluate; on what stays as it is
                section |= {k: v for k, v in settings["eval"].items() if k in _KEPT_BY_EVAL_OPTIONS}
            settings[change.key] = section
        return self.changed(settings, [change for change in changes if not self.is_group(change)])

    def changed(self, settings: Tree, values: Sequence[Change]) -> Tree:
        for change in values:
            tree.apply(settings, change)
            if change.key == "train.max_steps":
                settings["train"]["epochs"] = None  # whichever of the two is given last decides
        return _with_aliases(settings)

    def resolve(self, settings: Tree, seed: int | None = None) -> Config:
        config = self.as_written(settings, seed)
        task, named = config.task.located(self.project).split_benchmarks()
        evaluation = config.eval.model_copy(update={"benchmarks": config.eval.benchmarks | named})
        task, reward = task.with_reward(config.reward, config.curriculum)
        return config.model_copy(update={"task": task, "reward": reward, "eval": evaluation})

    def as_written(self, settings: Tree, seed: int | None = None) -> Config:
        """Validated, and with the task's shorthands still in it."""
        settings = settings if seed is None else settings | {"seed": seed}
        try:
            resolved: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
        except OmegaConfBaseException as error:
            raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        require_no_keys(resolved)
        if unset := next((key for key, value in flatten(resolved).items() if value == "???"), None):
            raise UserError(f"{unset} has no value; set it")
        variables = {key: resolved.pop(key) for key in list(resolved) if key not in Config.model_fields}
        resolved["variables"] = resolved.get("variables", {}) | variables
        return with_task_schema(validate(Config, resolved))

    def config(self, changes: Sequence[Change]) -> Config:
        return self.resolve(self.settings(changes))

    def _normalized(self, changes: Sequence[Change]) -> list[Change]:
        """`model=OWNER/NAME` and `model=FOLDER` stand for any model, and so does `model.name` by itself."""
        result = []
        for change in changes:
            name = str(change.value)
            is_model = change.key == "model" and change.action == "set" and name not in self.groups["model"]
            if is_model and self.is_group(change) and ("/" in name or (self.project / name).is_dir()):
                result += [Change("model", ANY_MODEL), Change("model.name", name)]
            else:
                result.append(change)
        if any(change.key == "model.name" for change in result):  # a model from scratch has no name
            result = [c for c in result if c.key != "model" or not self._is_scratch(c)]
        keys = {change.key for change in result}
        return (
            [Change("model", ANY_MODEL), *result] if "model.name" in keys and "model" not in keys else result
        )

    def _is_scratch(self, choice: Change) -> bool:
        return self.is_group(choice) and bool(tree.select(self._compose([choice]), "model.scratch"))

    def _compose(self, picked: Sequence[Change]) -> Tree:
        for change in picked:
            options = self.groups[change.key.partition("@")[0]]
            if change.action != "delete" and change.value is not None and str(change.value) not in options:
                other = ", or give a hub name as OWNER/NAME, or a folder" if change.key == "model" else ""
                hint = suggest(str(change.value), options)
                raise UserError(f"{change}: no such option; {hint}{'' if hint.endswith('?') else other}")
        key = tuple(sorted(map(_for_hydra, picked)))
        if key not in self._composed:
            try:
                config = self._loader.load_configuration(
                    ROOT_CONFIG, list(key), RunMode.RUN, from_shell=False
                )
            except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
                cause = " ".join(str(error).partition("Config search path")[0].split())
                raise UserError(f"cannot compose {' '.join(key) or 'the defaults'}: {cause}") from None
            content: Any = OmegaConf.to_container(config)
            content.pop("hydra", None)
            self._composed[key] = content
        return self._composed[key]


def _for_hydra(choice: Change) -> str:
    """An option is a file's name, which may hold anything."""
    is_plain = choice.value is None or (choice.value_text.isascii() and choice.value_text.isidentifier())
    return str(choice if is_plain else replace(choice, value=quoted(choice.value_text)))


def depends_on_seed(settings: Tree) -> bool:
    return bool(_USES_SEED.search(json.dumps(settings, default=str)))


def _defaults(schema: type[BaseModel]) -> Tree:
    defaults: Tree = {}
    for name, field in schema.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, BaseModel) and section is not TaskConfig:
            defaults[name] = _defaults(section)
        else:
            defaults[field.alias or name] = "???" if field.is_required() else field.default
    return defaults


def _with_aliases(settings: Tree) -> Tree:
    trl = tree.select(settings, "train.trl")
    for field in TRL_ALIASES.keys() & trl.keys() if isinstance(trl, dict) else ():
        tree.apply(settings, Change(TRL_ALIASES[field], trl.pop(field)))
    return settings
