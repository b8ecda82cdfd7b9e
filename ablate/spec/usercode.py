"""Finds and imports the user's Python. Only `load` runs any of it, and it lets no training start.

A reference is `file.py`, `file.py:name`, `package.module:name` or `package.module.name`.

A loose file is imported as a submodule of this module, under a name that spells its path. So two files called
`rewards.py` never clash, and a process that unpickles one of their functions imports the right file.
"""

import ast
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from ablate.spec.errors import UserError, one_line, suggest

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
__path__: list[str] = []  # makes this module the package of the user's files
_searched: list[Path] = []  # the folders that files were imported from, the latest last
_GUARD_ADVICE = 'move it under `if __name__ == "__main__":`, or give the rewards a file of their own'
_STARTS = ("train", "fit")
DECLARED_FILES = "ABLATE_FILES"  # a module's list of files that count although nothing sees them being read


def split_file(reference: str) -> tuple[Path | None, str]:
    """Return the file that a reference names, or None, and the name within it."""
    if reference.endswith(".py"):
        return Path(reference), ""
    file, found, name = reference.rpartition(".py:")
    return (Path(f"{file}.py"), name) if found else (None, reference)


def load(reference: str) -> Any:
    """Return the module or object that `reference` names."""
    file, name = split_file(reference)
    try:
        with _without_training(), _without_arguments(reference):
            found, attributes = (_import_file(file), name) if file else _import_dotted(name)
    except UserError:
        raise
    except (Exception, SystemExit, _TrainingStarted) as error:
        raise UserError(_import_failure(reference, error)) from error
    for attribute in filter(None, attributes.split(".")):
        if not hasattr(found, attribute):
            public = (known for known in dir(found) if not known.startswith("_"))
            owner = str(file) if file else getattr(found, "__name__", reference)
            raise UserError(f"{owner} defines no {attribute}; {suggest(attribute, public)}")
        found = getattr(found, attribute)
    return found


def syntax_of(file: Path) -> ast.Module:
    """Return the parsed source of `file`, as an import would read it."""
    return ast.parse(SourceFileLoader(file.stem, str(file)).get_data(str(file)), file)


def is_the_users(filename: str) -> bool:
    """Return whether code from this file is neither ablate's nor an installed library's."""
    return not filename.startswith(_NOT_THE_USERS)


def place_of(error: BaseException, top_level: bool = False) -> str | None:
    """Return the user's innermost line on the way to an error, as `file:line`.

    With `top_level`, lines within functions do not count.
    """
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_the_users(frame.filename) and (frame.name == "<module>" or not top_level):
            return f"{_shown(Path(frame.filename))}:{frame.lineno}"
    return None


def import_from(project: Path) -> None:
    """Make the project's modules importable, from their source alone."""
    sys.dont_write_bytecode = True  # bytecode would hide an edit made within the same second
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))


def _import_failure(reference: str, error: BaseException) -> str:
    if isinstance(error, _TrainingStarted):
        return _trains_on_import(place_of(error, top_level=True) or reference)
    place = place_of(error)
    if isinstance(error, SystemExit):
        return (
            f"{place or reference} ends the program when it is imported, for example because argparse "
            f"misses an argument; {_GUARD_ADVICE}"
        )
    return f"{reference} cannot be imported: {one_line(error)}" + (f" ({place})" if place else "")


def _trains_on_import(place: str) -> str:
    return f"{place} starts training when it is imported; {_GUARD_ADVICE}"


def _shown(file: Path) -> str:
    return str(file.relative_to(Path.cwd())) if file.is_relative_to(Path.cwd()) else file.name


def _import_dotted(reference: str) -> tuple[Any, str]:
    """Import the module of `package.module:name` or `package.module.name`, and return it with the name."""
    dotted, colon, name = reference.partition(":")
    if colon:
        return importlib.import_module(dotted), name
    first, *rest = dotted.split(".")
    module = importlib.import_module(first)
    while rest and hasattr(module, "__path__"):
        below = f"{module.__name__}.{rest[0]}"
        try:
            module = importlib.import_module(below)
        except ModuleNotFoundError as error:
            if error.name != below:  # it exists, and one of its own imports is missing
                raise
            break
        del rest[0]
    return module, ".".join(rest)


def _import_file(file: Path) -> ModuleType:
    file = file.absolute()
    if loaded := sys.modules.get(_module_name(file)):
        return loaded
    tree = syntax_of(file)
    if line := _training_line(tree):
        raise UserError(_trains_on_import(f"{_shown(file)}:{line}"))
    depth = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parents[depth]
    while (root / "__init__.py").is_file():
        root = root.parent
    if not depth:
        if root != file.parent and str(root) not in sys.path:
            sys.path.append(str(root))  # it may import its own package by name
        _search_first(file.parent)
        return importlib.import_module(_module_name(file))

    _search_first(root)
    parts = file.relative_to(root).with_suffix("").parts
    taken = sys.modules.get(parts[0])
    if taken and str(root / parts[0]) not in getattr(taken, "__path__", ()):
        raise UserError(f"{_shown(file)}: another module is called {parts[0]} too; rename that folder")
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _search_first(folder: Path) -> None:
    """Make imports find the modules in `folder`, also where another arm's folder has one of that name."""
    import_from(folder)
    if _searched and _searched[-1] != folder:
        sys.path.insert(0, sys.path.pop(sys.path.index(str(folder))))
        others = set(_searched) - {folder}
        here = {path.stem for path in folder.glob("*") if path.suffix == ".py" or path.is_dir()}
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            origin = Path(getattr(module, "__file__", None) or "") if top in here else None
            if origin and any(origin == o / f"{top}.py" or origin.is_relative_to(o / top) for o in others):
                del sys.modules[name]
    _searched.append(folder)


class _TrainingStarted(BaseException):
    """Stops a script that trains on import. The script's own `except Exception` cannot catch it."""


def _training_line(tree: ast.AST) -> int | None:
    """Return the line of a call such as `trainer.train()` that an import would reach.

    It finds the usual script before that loads a model. `_without_training` stops the others.
    """
    for node in _run_on_import(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            receiver = node.func.value.func if isinstance(node.func.value, ast.Call) else node.func.value
            if node.func.attr in _STARTS and ast.unparse(receiver).lower().endswith("trainer"):
                return node.lineno
    return None


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes below `node` that run whenever it does: none in a function or under a condition."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.If):
            yield child
            yield from _run_on_import(child)


@contextmanager
def _without_training() -> Iterator[None]:
    """Raise `_TrainingStarted` where the code inside starts a trainer or a backward pass."""

    def on_call(frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if code.co_name in _STARTS:
            classes = type(frame.f_locals.get("self")).__mro__
            if any(kind.__name__.endswith("Trainer") for kind in classes):
                raise _TrainingStarted
        elif code.co_qualname == "Tensor.backward":
            raise _TrainingStarted

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def _without_arguments(program: str) -> Iterator[None]:
    """Hide ablate's command line, so that a parser inside takes its defaults."""
    before, sys.argv = sys.argv, [program]
    try:
        yield
    finally:
        sys.argv = before


def _module_name(file: Path) -> str:
    """Return the name by which any process can import `file`."""
    return f"{__name__}.{quote(str(file.absolute())).replace('.', '%2E')}"


class _UserFileLoader(SourceFileLoader):
    def path_stats(self, path: str) -> NoReturn:
        raise OSError  # so no bytecode is read, which would hide an edit made within the same second

    def exec_module(self, module: ModuleType) -> None:
        with _without_arguments(self.path):
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, quoted = name.rpartition(".")
        if package != __name__:
            return None
        path = unquote(quoted)
        loader = _UserFileLoader(name, path)
        return spec_from_file_location(name, path, loader=loader, submodule_search_locations=None)


def source_files(reference: str, project: Path) -> list[Path]:
    """Return the user's files behind a reference: its source, local imports and declared files.

    Installed libraries are not followed; their versions are recorded instead.
    """
    file, name = split_file(reference)
    folders = [file.parent, project] if file else [project]
    pending = [file] if file else list(_module_files(name.partition(":")[0], folders))
    found: list[Path] = []
    while pending:
        path = pending.pop(0)
        if path not in found:
            found.append(path)
            if path.suffix == ".py":
                pending += _dependencies(path, folders)
    return found


def _dependencies(path: Path, folders: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                dotted = ".".join(filter(None, [node.module, alias.name]))
                if node.level:
                    yield from _files_below(path.parents[node.level - 1], dotted)
                else:
                    yield from _module_files(dotted, folders)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id == DECLARED_FILES:
                yield from _declared(path, node.value)


def _declared(path: Path, value: ast.expr) -> list[Path]:
    try:
        names = ast.literal_eval(value)
        files = [path.parent / name for name in ([names] if isinstance(names, str) else names)]
    except (ValueError, TypeError):
        return []  # it is computed, and so noted when the module runs
    if missing := next((file for file in files if not file.exists()), None):
        raise UserError(f"{path}:{value.lineno}: {DECLARED_FILES} names {missing}, which does not exist")
    return files


def _module_files(dotted: str, folders: list[Path]) -> list[Path]:
    top = dotted.partition(".")[0]
    if top == "ablate" or top in sys.stdlib_module_names:
        return []
    for folder in folders:
        if files := _files_below(folder, dotted):
            return files
    try:
        spec = find_spec(top)  # an editable install, or a folder on PYTHONPATH
    except (ImportError, ValueError):
        return []
    if not spec or not spec.origin or {"site-packages", "dist-packages"} & set(Path(spec.origin).parts):
        return []
    return _files_below(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0], dotted)


def _files_below(folder: Path, dotted: str) -> list[Path]:
    """Return the files that importing `dotted` from `folder` would run. It may end in attributes."""
    files = []
    for part in dotted.split("."):
        folder = folder / part
        files += [path for path in (folder / "__init__.py", Path(f"{folder}.py")) if path.is_file()]
    return files


sys.meta_path.insert(0, _Finder())
