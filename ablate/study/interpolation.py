"""Resolves `${...}` in a composed config, with Hydra's resolvers as far as they have a meaning here."""

import copy
import json
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ablate.spec.errors import UserError
from ablate.spec.schema import flatten
from ablate.study import folders, tree
from ablate.study.tree import Tree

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
