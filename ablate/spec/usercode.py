"""Finds and imports the user's Python. Only `load` runs any of it.

A reference is `file.py`, `file.py:name`, `package.module:name` or `package.module.name`.
"""

import ast
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ablate.spec import userfiles
from ablate.spec.errors import UserError, one_line, suggest

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_searched: list[Path] = []  # the folders that files were imported from, the latest last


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
        with userfiles.without_training(), userfiles.without_arguments(reference):
            found, attributes = (_import_file(file), name) if file else _import_dotted(name)
    except UserError:
        raise
    except (Exception, SystemExit, userfiles.TrainingStarted) as error:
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
    if isinstance(error, userfiles.TrainingStarted):
        return _trains_on_import(place_of(error, top_level=True) or reference)
    place = place_of(error)
    if isinstance(error, SystemExit):
        return (
            f"{place or reference} ends the program when it is imported, as a parser does that lacks an "
            f"argument; {userfiles.GUARD_ADVICE}"
        )
    return f"{reference} cannot be imported: {one_line(error)}" + (f" ({place})" if place else "")


def _trains_on_import(place: str) -> str:
    return f"{place} starts training when it is imported; {userfiles.GUARD_ADVICE}"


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
    if loaded := sys.modules.get(userfiles.module_name(file)):
        return loaded
    tree = syntax_of(file)
    if line := userfiles.training_line(tree):
        raise UserError(_trains_on_import(f"{_shown(file)}:{line}"))
    depth = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parents[depth]
    while (root / "__init__.py").is_file():
        root = root.parent
    if not depth:
        if root != file.parent and str(root) not in sys.path:
            sys.path.append(str(root))  # it may import its own package by name
        _search_first(file.parent)
        return importlib.import_module(userfiles.module_name(file))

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
