"""The package whose modules are the user's loose Python files. A training script among them does not run.

A module's name spells its file's path. So two files called `rewards.py` never clash, and a spawned process
that unpickles one of their functions imports the right file.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn
from urllib.parse import quote, unquote

GUARD_ADVICE = 'move it under `if __name__ == "__main__":`, or give the rewards a file of their own'
_STARTS = ("train", "fit")


class TrainingStarted(BaseException):
    """Stops a script that trains on import. The script's own `except Exception` cannot catch it."""


def training_line(tree: ast.AST) -> int | None:
    """Return the line of a call such as `trainer.train()` that an import would reach.

    It finds the usual script before that loads a model. `without_training` stops the others.
    """
    for node in run_on_import(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            receiver = node.func.value.func if isinstance(node.func.value, ast.Call) else node.func.value
            if node.func.attr in _STARTS and ast.unparse(receiver).lower().endswith("trainer"):
                return node.lineno
    return None


def run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes below `node` that run whenever it does: none in a function or under a condition."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.If):
            yield child
            yield from run_on_import(child)


@contextmanager
def without_training() -> Iterator[None]:
    """Raise `TrainingStarted` where the code inside starts a trainer or a backward pass."""

    def on_call(frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if code.co_name in _STARTS:
            classes = type(frame.f_locals.get("self")).__mro__
            if any(kind.__name__.endswith("Trainer") for kind in classes):
                raise TrainingStarted
        elif code.co_qualname == "Tensor.backward":
            raise TrainingStarted

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def without_arguments(program: str) -> Iterator[None]:
    """Hide ablate's command line, so that a parser inside takes its defaults."""
    before, sys.argv = sys.argv, [program]
    try:
        yield
    finally:
        sys.argv = before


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
