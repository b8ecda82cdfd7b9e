"""The files that a reference to code shows without being run. They give a new result its id."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.usercode import split_file

DECLARED_FILES = "ABLATE_FILES"  # a module's list of files that count although nothing sees them being read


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
        spec = importlib.util.find_spec(top)  # an editable install, or a folder on PYTHONPATH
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
