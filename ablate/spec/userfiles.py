"""The package whose modules are the user's loose Python files.

A module's name spells its file's path. So two files called `rewards.py` never clash, and a spawned process
that unpickles one of their functions imports the right file.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from ablate.spec.scripts import without_arguments

__path__: list[str] = []


def module_name(file: Path) -> str:
    """Return the name by which any process can import `file`."""
    return f"{__name__}.{quote(str(file.absolute())).replace('.', '%2E')}"


class UserFileLoader(SourceFileLoader):
    def path_stats(self, path: str) -> NoReturn:
        raise OSError  # so no bytecode is read, which would hide an edit made within the same second

    def exec_module(self, module: ModuleType) -> None:
        with without_arguments(self.path):
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, quoted = name.rpartition(".")
        if package != __name__:
            return None
        path = unquote(quoted)
        loader = UserFileLoader(name, path)
        return spec_from_file_location(name, path, loader=loader, submodule_search_locations=None)


sys.meta_path.insert(0, _Finder())
