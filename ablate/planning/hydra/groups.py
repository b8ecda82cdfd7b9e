"""Composes the options of config groups with Hydra, and adds the task's presets where nothing else chose."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ablate.planning import folders
from ablate.planning.hydra import tree
from ablate.planning.hydra.overrides import Change, quoted
from ablate.planning.hydra.tree import Tree
from ablate.spec.config import Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.reader.yaml_files import Keys, parse_yaml, read_yaml_text
from ablate.spec.schema import expected_type

ROOT_CONFIG = "ablate"
_SECTIONS = ("model", "reward", "curriculum", "seeds", "train", "advantage", "eval", "tracking")
# Hydra itself sees it only on the first line.
_PACKAGE_LINE = re.compile(r"(?:[ \t]*(?:#.*|---.*)?\n)*?[ \t]*(#[ \t]*@package\b.*)")


@dataclass(frozen=True)
class Composition:
    """What Hydra makes of one combination of options. It is shared, so copy before changing it."""

    settings: Tree
    choices: dict[str, str]  # each group's option
    overridden: set[str]  # the groups whose option an override or a defaults list has replaced
    hydra: Tree  # Hydra's own section; empty if no file has a say in it


class Groups:
    def __init__(self, project: Path) -> None:
        self.options = folders.groups(project)
        Plugins.instance().register(ConfSource)
        search_path = create_config_search_path(None)
        for folder in folders.search_path("conf", project):
            source = f"{ConfSource.scheme()}://{folder}"
            search_path.prepend("main", source, SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(search_path)
        self._composed: dict[tuple[bool, tuple[str, ...]], Composition] = {}
        self._has_defaults: dict[str, bool] = {}

    def compose(self, picked: Sequence[Change], values: Sequence[Change] = ()) -> Composition:
        """Return the config of these options and the presets. `values` may change `task.presets`."""
        presets = [Change(group, option) for group, option in self.presets(picked, values).items()]
        return self._load([*presets, *picked], partly=False)

    def presets(self, picked: Sequence[Change], values: Sequence[Change] = ()) -> dict[str, str]:
        """Return the task's options for the groups that neither `picked` nor a defaults list overrides."""
        presets = tree.select(self.outline(picked).settings, "task.presets") or {}
        settings = {"task": {"presets": dict(presets)}}
        for change in values:
            if f"{change.key}.".startswith("task.presets."):
                tree.apply(settings, change)
        presets = settings["task"].get("presets") or {}
        if not presets:
            return {}
        taken = self.outline(picked).overridden | {change.key for change in picked}
        return {group: option for group, option in presets.items() if group not in taken}

    def outline(self, picked: Sequence[Change]) -> Composition:
        """Return the config of those options alone that can choose others. Most arms share it."""
        if all(self._is_plain_section(change) for change in picked if change.key != "task"):
            of_task = self._load([change for change in picked if change.key == "task"], partly=True)
            if of_task.overridden <= {"task"}:
                return of_task
        return self._load(picked, partly=True)

    @cached_property
    def hydras_choices(self) -> dict[str, str]:
        """The default options of Hydra's own groups, such as `hydra/launcher`."""
        choices = self._by_hydra((), partly=True, with_hydra=True).choices
        return {group: option for group, option in choices.items() if group.startswith("hydra/")}

    def _is_plain_section(self, change: Change) -> bool:
        """Return whether this swaps one of the shipped sections for a file without a defaults list."""
        if change.action != "set" or change.key not in _SECTIONS or not isinstance(change.value, str):
            return False
        path = f"{change.key}/{change.value}"
        if path not in self._has_defaults:
            self._require_option(change)
            loaded = self._loader.repository.load_config(path)
            self._has_defaults[path] = bool(loaded and loaded.defaults_list)
        return not self._has_defaults[path]

    def _load(self, picked: Sequence[Change], partly: bool) -> Composition:
        """Compose these options once. With `partly`, a group may stay unchosen."""
        overrides = _for_hydra(picked)
        if (partly, overrides) not in self._composed:
            for change in picked:
                self._require_option(change)
            found = None
            # Hydra's own section takes most of the time, and is needed only if a file refers to it.
            with suppress(UserError):
                found = self._by_hydra(overrides, partly, with_hydra=False)
            if found is None or found.hydra:
                found = self._by_hydra(overrides, partly, with_hydra=True)
            _refuse_unread(found)
            self._composed[partly, overrides] = found
        return self._composed[partly, overrides]

    def _by_hydra(self, overrides: Sequence[str], partly: bool, with_hydra: bool) -> Composition:
        try:
            parsed, files = self._loader._parse_overrides_and_create_caching_repo(ROOT_CONFIG, [*overrides])
            chosen = create_defaults_list(files, ROOT_CONFIG, parsed, with_hydra, skip_missing=partly)
            config = self._loader._compose_config_from_defaults_list(chosen.defaults, files)
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            cause = " ".join(str(error).partition("Config search path")[0].split())
            raise UserError(f"cannot compose {' '.join(overrides) or 'the defaults'}: {cause}") from None
        settings: Any = OmegaConf.to_container(config, enum_to_str=True)
        choices = {group: option for group, option in chosen.overrides.known_choices.items() if option}
        hydra = settings.pop("hydra", {})
        return Composition(settings, choices, set(chosen.overrides.override_choices), hydra)

    def _require_option(self, change: Change) -> None:
        group = change.key.partition("@")[0]
        if group not in self.options:
            raise UserError(f"task.presets.{group}: no such group; {suggest(group, self.options)}")
        if change.action == "delete" or change.value is None:
            return
        options = [
            f"{name}/{option}".removeprefix(f"{group}/")
            for name, found in self.options.items()
            for option in found
            if f"{name}/".startswith(f"{group}/")
        ]
        for option in map(str, change.value if isinstance(change.value, list) else [change.value]):
            if option not in options:
                other = ", or give a hub name as OWNER/NAME, or a folder" if change.key == "model" else ""
                hint = suggest(option, options)
                raise UserError(f"{change}: no such option; {hint}{'' if hint.endswith('?') else other}")


def setting_type(keys: Keys) -> type | None:
    """Return the type of a setting. `keys` may be dotted, and begin with `+` or `~`, as overrides do."""
    return expected_type(Config, ".".join(keys).lstrip("+~").split("."))


class ConfSource(FileConfigSource):
    """Gives Hydra the files of `conf/`, read like the user's other YAML."""

    @staticmethod
    def scheme() -> str:
        return "ablate"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path, "Hydra asks only the source that has it"
        text = read_yaml_text(path)
        found = _PACKAGE_LINE.match(text)
        try:
            header = self._get_header_dict(found[1] if found else "")
            package = header["package"] or ".".join(Path(config_path).parent.parts)
            above = tuple(part for part in package.split(".") if part not in ("_global_", ""))
            content = parse_yaml(
                text, path, lambda keys: str if keys[:1] == ("defaults",) else setting_type(above + keys)
            )
            if not isinstance(content, dict | list):
                raise UserError(f"{path}: expected `key: value` lines at the top level")
            config = OmegaConf.create(content)
        except (ValueError, OmegaConfBaseException) as error:
            raise UserError(f"{path}: {' '.join(str(error).split())}") from None
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def _file(self, config_path: str) -> Path | None:
        wanted = Path(self.path, config_path.removesuffix(".yaml") + ".yaml")
        return wanted if wanted.is_file() else folders.yaml_files(wanted.parent).get(wanted.stem)


def _refuse_unread(found: Composition) -> None:
    """Refuse what a file under `conf/` could say about launching, since ablate would not follow it."""
    if found.settings.get("launcher") or (found.hydra and found.choices.get("hydra/launcher") != "basic"):
        raise UserError(
            "a file in conf/ sets the launcher, but launchers are not read from conf/; move those settings "
            "to launchers/NAME.yaml, and add launcher=NAME to the command"
        )
    if found.hydra and found.choices.get("hydra/sweeper") != "basic":
        raise UserError(
            "a file in conf/ overrides hydra/sweeper, but ablate sweeps grids only; delete that override"
        )
    if found.hydra and found.hydra["job"]["env_set"].keys() - found.hydra["job"]["env_copy"]:
        raise UserError("hydra.job.env_set is not read; export those variables, which jobs inherit")


def _for_hydra(picked: Sequence[Change]) -> tuple[str, ...]:
    """Return the overrides in one order for each meaning: only that of the appended groups counts."""
    last = {(change.key, change.action): change for change in picked}.values()
    ordered = sorted(last, key=lambda change: (change.action == "add", change.action == "add" or change.key))
    return tuple(map(_spelled, ordered))


def _spelled(choice: Change) -> str:
    """Return the override with quotes where needed, since an option's name may hold anything."""
    if isinstance(choice.value, list):
        return str(replace(choice, value=f"[{','.join(quoted(str(name)) for name in choice.value)}]"))
    is_plain = choice.value is None or (choice.value_text.isascii() and choice.value_text.isidentifier())
    return str(choice if is_plain else replace(choice, value=quoted(choice.value_text)))
