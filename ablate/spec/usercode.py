"""Finds, fingerprints and imports the user's Python. Only `load` runs any of it.

A reference is `file.py`, `file.py:name`, `package.module:name` or `package.module.name`.
"""

import ast
import importlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.ids import digest

DECLARED_FILES = "ABLATE_FILES"  # a module's literal list of the data files that it reads
_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def split_file(reference: str) -> tuple[Path | None, str]:
    """The file that a reference names, if it names one, and the name within it."""
    if reference.endswith(".py"):
        return Path(reference), ""
    file, found, name = reference.rpartition(".py:")
    return (Path(f"{file}.py"), name) if found else (None, reference)


def load(reference: str) -> Any:
    """The module or object that `reference` names."""
    file, name = split_file(reference)
    try:
        if file is None:
            return pkgutil.resolve_name(name)
        module = _import_file(file)
    except Exception as error:
        raise UserError(f"{reference} cannot be imported: {one_line(error)}") from error
    if name and not hasattr(module, name):
        public = (known for known in vars(module) if not known.startswith("_"))
        raise UserError(f"{file} defines no {name}; {suggest(name, public)}")
    return getattr(module, name) if name else module


def place_of(error: BaseException) -> str | None:
    """The innermost line of the user's own on the way to an error, as `file:line`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else None


def import_from(project: Path) -> None:
    """Make the project's modules importable, from their source alone."""
    sys.dont_write_bytecode = True  # bytecode would hide an edit made within the same second
    if str(project) not in sys.path:
        sys.path.insert(0, str(project))


def _import_file(file: Path) -> ModuleType:
    name = f"{file.stem}_{digest(str(file))}"
    if name not in sys.modules:
        import_from(file.parent)
        module = ModuleType(name)
        module.__file__ = str(file)
        sys.modules[name] = module
        try:
            exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def source_files(reference: str, project: Path) -> list[Path]:
    """The user's files behind a reference: its source, its local imports, and the files they declare.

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
        raise UserError(f"{path}:{value.lineno}: {DECLARED_FILES} must be a literal list of paths") from None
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
        spec = importlib.util.find_spec(top)  # an editable install, or a folder on PYTHONPATH
    except (ImportError, ValueError):
        return []
    if not spec or not spec.origin or {"site-packages", "dist-packages"} & set(Path(spec.origin).parts):
        return []
    return _files_below(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0], dotted)


def _files_below(folder: Path, dotted: str) -> list[Path]:
    """What importing `dotted` from `folder` would execute. Its last parts may be attributes."""
    files = []
    for part in dotted.split("."):
        folder = folder / part
        files += [path for path in (folder / "__init__.py", Path(f"{folder}.py")) if path.is_file()]
    return files
