"""Reduces a set of source files to what decides their behaviour, so that a harmless edit can be told.

Comments, formatting and line ends go, since they are not in the syntax tree. So do docstrings that nothing
shows, functions that nothing names, and components that have no weight, with all that serves them alone.
Where the code looks names up by itself, as with `globals()`, nothing of that kind is taken out.
"""

import ast
import re
import symtable
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import Any

from ablate.spec.ids import digest

_REFLECTION = frozenset({"globals", "getmembers", "run_path", "Fire", "__dict__"})
_READS_DOCSTRINGS = frozenset(
    {"__doc__", "getdoc", "pydoc", "get_json_schema", "apply_chat_template", "tools"}
)
_IS_MAIN = "__name__ == '__main__'"
_READS_SOURCE = frozenset({"getsource", "getsourcelines"})
_MUTATORS = frozenset({"append", "extend", "insert", "pop", "popleft", "remove", "clear", "sort", "reverse"})
_MUTATORS |= {"add", "discard", "update", "setdefault", "seed", "manual_seed", "register"}
_GENERATORS = frozenset({"Random", "RandomState", "Generator", "default_rng", "count", "cycle", "iter"})
_CONTAINERS = frozenset({"list", "dict", "set", "deque", "defaultdict", "OrderedDict", "Counter"})
# They call functions whose names are in a data file.
_LOADERS = frozenset({"instantiate", "get_method", "resolve_name", "pickle", "joblib", "dill", "cloudpickle"})
_BLIND_PACKAGES = frozenset({*sys.stdlib_module_names, "ablate", "torch", "numpy"})  # they read no docstring
# As in `getattr(module, "name")`, and in a program for `python -c`.
_NAMES_IN_TEXT = re.compile(r"[\w.:/]+\Z|(?s:.*)(?m:(^|[;'\"])\s*(from [\w.]+ )?import \w)")

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class Use:
    """What a result takes from its code, besides what runs when the files are imported."""

    names: frozenset[str] = frozenset()  # every word of its settings, among them the functions to call
    unweighted: frozenset[tuple[str, str]] = frozenset()  # components that it does not need, by file and name
    scripts: frozenset[str] = frozenset()  # the files that are run as `__main__`


@dataclass(eq=False)
class _Statement:
    """One statement at the top of a file."""

    file: str
    node: ast.stmt
    binds: set[str] = field(default_factory=set)  # empty unless it does nothing but define these names

    @cached_property
    def words(self) -> set[str]:
        """Every name in it, of a variable, an attribute or an import."""
        return self.foreign | {node.id for node in ast.walk(self.node) if isinstance(node, ast.Name)}

    @cached_property
    def globals(self) -> set[str]:
        """The top-level names of its own file that it uses."""
        try:
            return set(_globals(symtable.symtable(ast.unparse(self.node), self.file, "exec")))
        except SyntaxError:
            return self.words

    @cached_property
    def foreign(self) -> set[str]:
        """The names that it may take from another file."""
        return set(_foreign(self.node))

    @cached_property
    def mutates(self) -> set[str]:
        """The top-level objects that it may change."""
        return set(_mutated(self.node)) & self.globals


def behaviour(sources: Mapping[str, bytes], use: Use) -> dict[str, str]:
    """Return a hash for each file that decides anything. Equal hashes mean equal behaviour under `use`."""
    return _behaviour(tuple(sorted(sources.items())), use)


def imported_modules(sources: Mapping[str, bytes], use: Use) -> set[str]:
    """Return the parts of the module names that the code which counts imports."""
    statements, _ = _parsed(sources.items(), use)
    return _imported_parts(_needed(statements, use))


def _imported_parts(statements: Iterable["_Statement"]) -> set[str]:
    imports = (node for s in statements for node in ast.walk(s.node) if isinstance(node, _Import))
    return {part for node in imports for name in _import_names(node) for part in name.split(".")}


@lru_cache(maxsize=256)
def _behaviour(sources: tuple[tuple[str, bytes], ...], use: Use) -> dict[str, str]:
    statements, broken = _parsed(sources, use)
    needed = _needed(statements, use)
    if any(statement.words & _READS_SOURCE for statement in needed):
        return {file: digest(source.decode(errors="replace").splitlines()) for file, source in sources}
    shown = _ShownDocstrings(needed, {part for file, _ in sources for part in _module_parts(file)})
    hashes = dict(broken)
    for file in dict.fromkeys(statement.file for statement in needed):
        body = [statement.node for statement in needed if statement.file == file]
        described = _describe_body(body, shown, shown.of_module)
        if described:
            hashes[file] = digest(described)
    return hashes


def _parsed(sources: Iterable[tuple[str, bytes]], use: Use) -> tuple[list[_Statement], dict[str, str]]:
    """Return the statements, and a hash of each file that is no valid Python."""
    statements, broken = [], {}
    for file, source in sources:
        try:
            body = ast.parse(source).body
        except (SyntaxError, ValueError):
            broken[file] = digest(source.hex())
            continue
        for node in body:
            if isinstance(node, ast.If) and ast.unparse(node.test) == _IS_MAIN and file not in use.scripts:
                statements += [_Statement(file, other) for other in node.orelse]
            else:
                statements += [_Statement(file, part, _bound(part)) for part in _one_name_each(node)]
    return statements, broken


def _needed(statements: list[_Statement], use: Use) -> list[_Statement]:
    """Leave out the definitions that nothing needs."""
    own_modules = {part for statement in statements for part in _module_parts(statement.file)}
    names = _Definitions(statements)
    unweighted = {s for s in statements if any((s.file, name) in use.unweighted for name in s.binds)}
    unused = {s for s in statements if s.binds and _is_inert(s.node, own_modules)}
    spare = names.reached(unweighted | unused)
    needed = names.reached(s for s in statements if s not in spare or s.binds & use.names)
    uncalled = {s for s in unused - names.reached(unweighted) if isinstance(s.node, _Function)}
    if not any(statement.words & _LOADERS for statement in needed):
        unnamed = _unnamed_files(statements, use)
        uncalled = {statement for statement in uncalled if statement.file in unnamed}
    needed |= names.reached(uncalled)
    # A component without weight is still called, for the log, and may change what the others see.
    shared = {name for s in needed if not _imports_a_library(s.node, own_modules) for name in s.binds}
    running = (unweighted | (spare - unused)) - needed
    states = {s for s in needed if _is_state(s, names)}
    for statement in running:
        reached = names.reached([statement])
        if reached & states or any(other.mutates & shared for other in reached):
            needed |= reached
    if any(map(_reflects, needed)):
        return statements
    return [statement for statement in statements if statement in needed]


class _Definitions:
    def __init__(self, statements: list[_Statement]) -> None:
        self._by_name: dict[str, list[_Statement]] = {}
        for statement in statements:
            for name in statement.binds:
                self._by_name.setdefault(name, []).append(statement)
        self._import_all = {s.file for s in statements if "*" in s.foreign}

    def reached(self, start: Iterable[_Statement]) -> set[_Statement]:
        """Return `start`, and all definitions that these use, directly or through others."""
        found, waiting = set(), list(start)
        while waiting:
            statement = waiting.pop()
            if statement not in found:
                found.add(statement)
                waiting += self._used_by(statement)
        return found

    def _used_by(self, user: _Statement) -> Iterator[_Statement]:
        for name in user.globals | user.foreign:
            for other in self._by_name.get(name, ()):
                if other.file == user.file:
                    is_used = name in user.globals
                else:
                    is_used = name in user.foreign or user.file in self._import_all
                if is_used:
                    yield other


def _unnamed_files(statements: list[_Statement], use: Use) -> set[str]:
    """Return the files that neither the code nor the settings name. A library has found them by itself."""
    words = {word for statement in statements for word in statement.foreign}
    words |= _imported_parts(statements)
    named = {s.file for s in statements if s.binds & use.names} | {file for file, _ in use.unweighted}
    files = {statement.file for statement in statements} - named - use.scripts
    return {file for file in files if PurePath(file.removesuffix("/__init__.py")).stem not in words}


def _is_state(statement: _Statement, names: _Definitions) -> bool:
    """Return whether it makes what changes with use: an empty container, a generator or a running mean."""
    if not isinstance(statement.node, ast.Assign | ast.AnnAssign) or statement.node.value is None:
        return False
    value = statement.node.value
    if isinstance(value, ast.List | ast.Dict):
        return ast.unparse(value) in ("[]", "{}")
    if not isinstance(value, ast.Call):
        return False
    maker = ast.unparse(value.func).rpartition(".")[2]
    if maker in _GENERATORS or (maker in _CONTAINERS and not value.args):
        return True
    parts = [node for other in names.reached([statement]) for node in ast.walk(other.node)]
    methods = (node for node in parts if isinstance(node, _Function) and not node.name.endswith("init__"))
    changes_itself = any("self" in _mutated(method) for method in methods)
    return changes_itself or any(isinstance(node, ast.Nonlocal) for node in parts)


def _imports_a_library(node: ast.stmt, own_modules: Collection[str]) -> bool:
    return isinstance(node, _Import) and _import_names(node)[0].partition(".")[0] not in {"", *own_modules}


def _is_inert(node: ast.stmt, own_modules: Collection[str]) -> bool:
    """Return whether a definition that nothing names can have no effect."""
    if isinstance(node, _Function):
        return not node.decorator_list and not node.name.startswith(("test", "__"))  # found by their names
    if isinstance(node, _Import):
        top = _import_names(node)[0].partition(".")[0]
        return top in sys.stdlib_module_names and top not in own_modules
    return False


def _bound(node: ast.stmt) -> set[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, _Import):
        name = node.names[0].asname or node.names[0].name.partition(".")[0]
        return set() if name == "*" else {name}
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if all(isinstance(target, ast.Name) for target in targets):
            return {target.id for target in targets if isinstance(target, ast.Name)}
    return set()


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if isinstance(table, symtable.Function):
            is_used = symbol.is_global()
        else:  # an assignment counts for `x += 1`, and for a name that is defined twice
            is_used = symbol.is_referenced() or symbol.is_assigned()
        if is_used:
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals(child)


def _foreign(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and _NAMES_IN_TEXT.match(str(node.value)):
            yield from re.findall(r"\w+", str(node.value))


def _mutated(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_stored = not isinstance(node.ctx, ast.Load)
            if is_stored or getattr(node, "attr", None) in _MUTATORS:
                yield from (part.id for part in ast.walk(node.value) if isinstance(part, ast.Name))


def _reflects(statement: _Statement) -> bool:
    """Return whether it may use a top-level name that it does not spell out."""
    if statement.words & _REFLECTION or {"sys", "modules"} <= statement.words:
        return True
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            function, arguments = node.func.id, node.args
            on_self = bool(arguments) and getattr(arguments[0], "id", None) == "self"
            if function in ("eval", "exec") and len(arguments) < 2:
                return True
            if function in ("vars", "dir", "locals") and not on_self:
                return True
            if function == "getattr" and not (on_self or isinstance(arguments[:2][-1], ast.Constant)):
                return True
    return False


def _import_names(node: _Import) -> list[str]:
    names = [alias.name for alias in node.names]
    return names if isinstance(node, ast.Import) else ["." * node.level + (node.module or ""), *names]


def _module_parts(file: str) -> tuple[str, ...]:
    path = PurePath(file)
    return path.stem, path.parent.name


class _ShownDocstrings:
    """Which docstrings a model or a judge may be shown, as those of tools are."""

    def __init__(self, statements: list[_Statement], own_modules: Collection[str]) -> None:
        nodes = [node for statement in statements for node in ast.walk(statement.node)]
        self.own_modules = own_modules
        self._are_read = any(statement.words & _READS_DOCSTRINGS for statement in statements)
        self.of_module = any(statement.words & {"__doc__"} for statement in statements)
        self._everywhere = self._are_read and any("getattr" in s.words or _reflects(s) for s in statements)
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
        uses = (node for node in named if id(node) not in called)
        self._handed_on = {node.id if isinstance(node, ast.Name) else node.attr for node in uses}
        self._from_libraries = {
            alias.asname or alias.name.partition(".")[0]
            for node in nodes
            if isinstance(node, _Import)
            and _import_names(node)[0].partition(".")[0] not in {"", *_BLIND_PACKAGES, *own_modules}
            for alias in node.names
        }
        # As in `Agent(model, [search])`.
        self._given_to_libraries = {
            name
            for node in nodes
            if isinstance(node, ast.Call) and self._is_of_a_library(node.func)
            for argument in (*node.args, *(keyword.value for keyword in node.keywords))
            for item in getattr(argument, "elts", [argument])
            if (name := getattr(item, "id", None) or getattr(item, "attr", None))
        }

    def __contains__(self, node: ast.AST) -> bool:
        if not isinstance(node, _Function | ast.ClassDef):
            return False
        if self._everywhere or node.name in self._given_to_libraries:
            return True
        if any(map(self._is_of_a_library, (*node.decorator_list, *getattr(node, "bases", ())))):
            return True
        if isinstance(node, ast.ClassDef) and self.of_module:
            return True
        return self._are_read and (node.name in self._handed_on or bool(node.decorator_list))

    def _is_of_a_library(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute | ast.Call | ast.Subscript):
            node = node.func if isinstance(node, ast.Call) else node.value
        return isinstance(node, ast.Name) and node.id in self._from_libraries


def _describe_body(body: list[ast.stmt], shown: _ShownDocstrings, with_docstring: bool) -> list[Any]:
    described: list[Any] = []
    imports: dict[str, Any] = {}  # of libraries, in a row: their order is a matter of formatting
    for number, node in enumerate(part for whole in body for part in _one_name_each(whole)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.Pass) or (is_text and not (number == 0 and with_docstring)):
            continue
        if isinstance(node, _Import) and _bound(node) and _imports_a_library(node, shown.own_modules):
            imports[node.names[0].asname or node.names[0].name] = _describe(node, shown)
            continue
        described += [*sorted(imports.items()), _describe(node, shown)]
        imports = {}
    return [*described, *sorted(imports.items())]


def _describe(value: Any, shown: _ShownDocstrings) -> Any:
    if isinstance(value, ast.Constant):
        return repr(value.value)
    if isinstance(value, list):
        return [_describe(item, shown) for item in value]
    if not isinstance(value, ast.AST):
        return repr(value)
    described: list[Any] = [type(value).__name__]
    for name, part in ast.iter_fields(value):
        if isinstance(part, list) and part and isinstance(part[0], ast.stmt):
            described.append(_describe_body(part, shown, name == "body" and value in shown))
        else:
            described.append(_describe(part, shown))
    return described
