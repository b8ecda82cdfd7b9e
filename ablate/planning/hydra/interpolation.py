"""Resolves `${...}` in a composed config, and seals the text that came from the environment."""

import copy
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ablate.planning import folders
from ablate.planning.hydra import tree
from ablate.planning.hydra.tree import Tree
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import seal
from ablate.spec.schema import flatten
from ablate.spec.secrets import is_named_like_key, keys_in_environment
from ablate.tasks.loading import built_in_class

# Under this key, settings that ask for Hydra's `runtime.choices` carry them.
CHOICES = "hydra"
_VERSION_PARTS = {"major": 1, "minor": 2, "micro": 3}
_ANOTHER_TIME = timedelta(days=400, hours=13, minutes=1, seconds=1, microseconds=1)  # every field differs
# Settings that ablate only hands on. All others name the experiment, and planning must read them.
_HANDED_ON = re.compile(
    r"(task\.components\..+?\.args|task\.system_prompt|advantage\.args|variables|train\.command"
    r"|launcher\.(setup|sbatch|cpu_sbatch))(\.|$)"
)
# Such a value may have to be read as a number or a Boolean. A long row of digits may be a password.
_SCALAR = re.compile(r"(?i)true|false|null|none|[-+]?(\d{1,7}|\d*\.\d+)(e[-+]?\d+)?")


def resolved(settings: Tree, project: Path, now: datetime) -> Tree:
    """Return the settings with each interpolation replaced by its value, or by a seal."""
    own = {key: value for key, value in settings.items() if key != CHOICES}
    if not mentions(own, "${"):  # OmegaConf is the slowest part of planning an arm
        return copy.deepcopy(own)
    hydra = {"runtime": {"cwd": str(project), "choices": settings.get(CHOICES, {})}}
    variables: dict[str, str] = {}

    def from_hydra(path: str) -> Any:
        value = tree.select(hydra, path)
        if value is None:
            raise ValueError(
                f"${{hydra:{path}}} has no value here; you can use runtime.cwd and runtime.choices.GROUP"
            )
        return value

    def from_environment(name: str, *default: Any) -> Any:
        if name in os.environ:
            variables[name] = os.environ[name]
        return oc.env(name, *default)

    resolvers: dict[str, Any] = {
        "nonzero": bool,
        "shipped": lambda name: str(folders.shipped(name)),
        "hydra": from_hydra,
        "oc.env": from_environment,
        "now": lambda pattern: now.strftime(pattern),
        "python_version": lambda level="minor": ".".join(map(str, sys.version_info[: _VERSION_PARTS[level]])),
    }
    try:
        with _in_this_thread(resolvers):
            content: Any = OmegaConf.to_container(OmegaConf.create(own), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].removeprefix("ValueError raised while resolving interpolation: ")
        raise UserError(f"{error.full_key}: {cause}") from None
    return dict(_with_seals(content, own, variables, project))


def mentions(settings: Tree, text: str) -> bool:
    return text in json.dumps(settings, default=str)


def refers_to(settings: Tree, name: str) -> bool:
    """Return whether any `${...}` in the settings holds this name."""
    return bool(re.search(rf"\$\{{[^\"]*\b{re.escape(name)}\b", json.dumps(settings, default=str)))


def keys_from_clock(settings: Tree, project: Path) -> list[str]:
    """Return the keys whose values follow `${now:...}`, directly or through other keys."""
    if not mentions(settings, "${now:"):
        return []
    now = datetime.now().astimezone()
    early, late = (flatten(resolved(settings, project, time)) for time in (now, now + _ANOTHER_TIME))
    return [key for key, value in early.items() if value != late.get(key)]


@contextmanager
def _in_this_thread(resolvers: dict[str, Any]) -> Iterator[None]:
    """Let OmegaConf use these resolvers here, while other threads and later code keep their own.

    OmegaConf has one table for the process, and no public way to read an entry back.
    """
    table, thread = BaseContainer._resolvers, threading.get_ident()
    before = dict(table)

    def dispatch(name: str, config: Any, parent: Any, node: Any, arguments: Any, texts: Any) -> Any:
        if threading.get_ident() == thread:
            return resolvers[name](*arguments)
        return before[name](config, parent, node, arguments, texts)

    table.update({name: partial(dispatch, name) for name in resolvers})
    try:
        yield
    finally:
        table.update({name: before[name] for name in resolvers if name in before})
        for name in resolvers.keys() - before.keys():
            del table[name]


def _with_seals(resolved: Tree, settings: Tree, read: dict[str, str], project: Path) -> Any:
    """Return `resolved` with a seal for the text of each variable that was `read` for `settings`."""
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
