"""Where `conf/`, `sweeps/` and `launchers/` are: in the user's project first, then in the package."""

import os
from pathlib import Path
from typing import get_args

from ablate.spec.errors import UserError, suggest
from ablate.spec.kinds import Control, DesignKind

_PACKAGE = Path(__file__).resolve().parents[1]
_SUFFIXES = (".yaml", ".yml")


def shipped(name: str) -> Path:
    """Return a folder that comes with ablate: inside the package in a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def search_path(name: str, project: Path) -> list[Path]:
    return [folder for folder in dict.fromkeys([project / name, shipped(name)]) if folder.is_dir()]


def options(name: str, project: Path) -> dict[str, Path]:
    """Return the YAML files of a folder such as `sweeps` or `conf/reward`, by name."""
    top, _, below = name.partition("/")
    found = (yaml_files(folder / below) for folder in reversed(search_path(top, project)))
    return dict(sorted({stem: file for files in found for stem, file in files.items()}.items()))


def yaml_files(folder: Path) -> dict[str, Path]:
    """Return a folder's YAML files by name. `a.yaml` wins over `a.yml`, as it does for Hydra."""
    files = sorted(folder.glob("[!.]*.*"), key=lambda file: file.suffix == ".yaml")
    return {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES}


def groups(project: Path) -> dict[str, list[str]]:
    """Return each config group's options. A folder within a group is a group too, such as `model/lora`."""
    names: set[str] = set()
    for top in search_path("conf", project):
        for folder, _, _ in os.walk(top, followlinks=True):
            parts = Path(folder).relative_to(top).parts
            if yaml_files(Path(folder)):
                names.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    return {name: list(options(f"conf/{name}", project)) for name in sorted(names)}


def choices(project: Path) -> dict[str, list[str]]:
    """Return all that `KEY=OPTION` can choose: the config groups, designs, controls, sweeps and launchers."""
    found = groups(project)
    for key, kinds in (("design", DesignKind), ("controls", Control)):
        found[key] = list(dict.fromkeys([*found.get(key, []), *get_args(kinds)]))
    return found | {key: list(options(f"{key}s", project)) for key in ("sweep", "launcher")}


def find(folder: str, key: str, choice: str, project: Path) -> Path:
    """Return the file for `key=choice`, where `choice` is an option's name or a path."""
    if choice.lower().endswith(_SUFFIXES) and (project / choice).is_file():
        return project / choice
    known = options(folder, project)
    if choice not in known:
        raise UserError(f"{key}={choice}: no such option; {suggest(choice, known)}")
    return known[choice]
