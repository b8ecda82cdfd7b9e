"""Resolves `${...}` in a composed config, and seals the text that came from the environment."""

import copy
import json
import os
import re
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ablate.planning import folders
from ablate.planning.hydra import tree
from ablate.planning.hydra.tree import Tree
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.schema import flatten
from ablate.spec.sealing import seal
from ablate.spec.secrets import is_named_like_key, keys_in_environment
from ablate.tasks.loading import built_in_class

# Under this key, settings that ask for Hydra's `runtime.choices` carry them.
CHOICES = "hydra"
_VERSION_PARTS = {"major": 1, "minor": 2, "micro": 3}
_ANOTHER_TIME = timedelta(days=400, hours=13, minutes=1, seconds=1, microseconds=1)  # every field differs


def mentions(settings: Tree, text: str) -> bool:
    return text in json.dumps(settings, default=str)


def resolved(settings: Tree, project: Path, now: datetime) -> Tree:
    """Return the settings with every interpolation replaced by its value."""
    own = {key: value for key, value in settings.items() if key != CHOICES}
    if not mentions(own, "${"):  # OmegaConf is the slowest part of planning an arm
        return copy.deepcopy(own)
    hydra = {"runtime": {"cwd": str(project), "choices": settings.get(CHOICES, {})}}

    def from_hydra(path: str) -> Any:
        value = tree.select(hydra, path)
        if value is None:
            raise ValueError(
                f"${{hydra:{path}}} has no value here; there are runtime.cwd and runtime.choices.GROUP"
            )
        return value

    resolvers: dict[str, Any] = {
        "nonzero": bool,
        "shipped": lambda name: str(folders.shipped(name)),
        "hydra": from_hydra,
        "now": lambda pattern: now.strftime(pattern),
        "python_version": lambda level="minor": ".".join(map(str, sys.version_info[: _VERSION_PARTS[level]])),
    }
    for name, resolver in resolvers.items():  # OmegaConf has one set of them for the whole process
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    try:
        content: Any = OmegaConf.to_container(OmegaConf.create(own), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].removeprefix("ValueError raised while resolving interpolation: ")
        raise UserError(f"{error.full_key}: {cause}") from None
    return dict(content)


def keys_from_clock(settings: Tree, project: Path) -> list[str]:
    """Return the keys whose values follow `${now:...}`, directly or through other keys."""
    if not mentions(settings, "${now:"):
        return []
    now = datetime.now().astimezone()
    early, late = (flatten(resolved(settings, project, time)) for time in (now, now + _ANOTHER_TIME))
    return [key for key, value in early.items() if value != late.get(key)]


# Settings that ablate only hands on. All others name the experiment, and planning must read them.
_HANDED_ON = re.compile(
    r"(task\.components\..+?\.args|task\.system_prompt|advantage\.args|variables|train\.command"
    r"|launcher\.(setup|sbatch|cpu_sbatch))(\.|$)"
)
# Such a value may have to be read as a number or a Boolean. A long row of digits may be a password.
_SCALAR = re.compile(r"(?i)true|false|null|none|[-+]?(\d{1,7}|\d*\.\d+)(e[-+]?\d+)?")

_read: dict[str, str] = {}  # the variables that the present resolution has asked for


def _env(name: str, *default: Any) -> Any:
    if name in os.environ:
        _read[name] = os.environ[name]
    return oc.env(name, *default)


OmegaConf.register_new_resolver("oc.env", _env, replace=True)


def with_seals(resolved: Tree, settings: Tree, project: Path) -> Any:
    """Return `resolved`, just made of `settings` by OmegaConf, with the environment's text sealed."""
    read = dict(_read)
    _read.clear()
    # A key is left as it is, for `require_no_keys` to refuse.
    private = {
        name: value
        for name, value in read.items()
        if not (is_named_like_key(name) and name in keys_in_environment())
        and not _is_harmless(value, project)
    }
    if not private:
        return resolved
    task = resolved.get("task")
    schema = built_in_class(task.get("_target_") if isinstance(task, dict) else None).Config
    known = {f"task.{field.alias or name}" for name, field in schema.model_fields.items()}

    def is_handed_on(key: str) -> bool:
        parts = key.split(".")
        of_users_task = parts[0] == "task" and ".".join(parts[:2]) not in known
        return of_users_task or parts[0] not in Config.model_fields or bool(_HANDED_ON.match(key))

    def sealed(value: Any, written: Any, key: str) -> Any:
        if value == written:
            return value
        if isinstance(value, dict):
            before = written if isinstance(written, dict) else {}
            return {k: sealed(item, before.get(k), f"{key}.{k}".lstrip(".")) for k, item in value.items()}
        if isinstance(value, list):
            items = written if isinstance(written, list) else [None] * len(value)
            return [sealed(item, was, key) for item, was in zip(value, items, strict=True)]
        return seal(value, private) if isinstance(value, str) and is_handed_on(key) else value

    return sealed(resolved, settings, "")


def _is_harmless(value: str, project: Path) -> bool:
    try:
        return bool(_SCALAR.fullmatch(value)) or (project / Path(value).expanduser()).exists()
    except (OSError, RuntimeError):  # too long for a path, or the home of nobody
        return False
