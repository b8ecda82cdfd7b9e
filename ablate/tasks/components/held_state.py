"""A fingerprint of what the user's code holds in memory, such as a counter or a running mean.

No checkpoint has that state. So one run can go on from another's checkpoint only if it has not changed.
"""

import copyreg
import gc
import inspect
import io
import random
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import xxhash

from ablate.dependencies.callers import is_installed
from ablate.spec import usercode
from ablate.spec.config import Config
from ablate.spec.ids import map_inputs
from ablate.spec.schema import Role
from ablate.tasks.components.signatures import unbound
from ablate.tasks.scorer import Scorer

MOST_OBJECTS = 3_000_000  # about two seconds
LARGE_TENSOR = 100_000  # elements; of a larger one, only its count of changes is read

_PLAIN = frozenset({type(None), bool, int, float, complex, str, type(...)})
_CACHE = type(cache(len))
_WITHOUT_STATE = (
    type(threading.Lock()),
    type(threading.RLock()),
    GetSetDescriptorType,
    MemberDescriptorType,
)


class Opaque(Exception):
    """The user's code holds something of which one cannot tell whether it has changed."""


class HeldState:
    """Follows the state of all code that a run's config names, and of the project's modules."""

    def __init__(self, config: Config, scorer: Scorer, project: Path) -> None:
        self._task, self._project = scorer.task, project
        self._roots: list[Any] = [component.function for component in scorer.added]

        def load(role: Role, reference: str, _: str) -> str:
            if role is Role.CODE:
                self._roots.append(usercode.load(reference))
            return reference

        map_inputs(config.task.model_copy(update={"components": {}}), load)
        map_inputs(config.advantage, load)
        # A reward may come from an installed package. Then the module that defines it counts too.
        homes = (inspect.getmodule(unbound(root)) for root in self._roots)
        self._homes = [
            home for home in dict.fromkeys(homes) if home and not home.__name__.startswith("ablate.")
        ]

    def fingerprint(self) -> str:
        """Return a text that changes with the state, or raise `Opaque`."""
        modules = [module for module in list(sys.modules.values()) if self._is_in_project(module)]
        named = [_named(vars(home)) for home in self._homes if not _users_file(home)]
        return fingerprint(
            [*self._roots, *named, *self._of_task(), *sorted(modules, key=lambda m: m.__name__)]
        )

    def _of_task(self) -> list[Any]:
        """Return the attributes of a task of the user's, without the caches of ablate's own classes."""
        kinds = type(self._task).__mro__
        if _is_ablates(kinds[0]):
            return []
        members = (item for kind in kinds if _is_ablates(kind) for item in vars(kind).items())
        caches = {name for name, member in members if isinstance(member, cached_property)}
        return [item for item in vars(self._task).items() if item[0] not in caches]

    def _is_in_project(self, module: Any) -> bool:
        file = _users_file(module)
        return bool(file and Path(file).is_relative_to(self._project))


def fingerprint(roots: Iterable[Any]) -> str:
    """Return a hash of all that can be reached from `roots`, but for libraries' modules and classes."""
    hashed, pending = xxhash.xxh3_128(), list(roots)
    seen: dict[int, tuple[int, Any]] = {}  # it keeps each object, so that no id is used twice
    for _ in range(MOST_OBJECTS):
        if not pending:
            return hashed.hexdigest()
        value = pending.pop()
        kind = type(value)
        if kind in _PLAIN:
            text = hex(value) if kind is int else repr(value)
            hashed.update(text.encode(errors="backslashreplace") + b",")
        elif kind is bytes:
            hashed.update(b"%d:" % len(value) + value)
        elif id(value) in seen:
            hashed.update(b"@%d," % seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            before = len(pending)
            pending += _parts(value)
            hashed.update(f"{kind.__qualname__}({len(pending) - before})".encode())
    raise Opaque(f"more than {MOST_OBJECTS:,} objects")


def _parts(value: Any) -> Iterable[Any]:
    """Return what the state of `value` consists of."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return list(value)
    if kind in (dict, MappingProxyType):
        return [*value.keys(), *value.values()]
    if issubclass(kind, ModuleType):
        return _named(vars(value)) if _users_file(value) else []
    if issubclass(kind, type):
        return [*value.__bases__, *_named(vars(value))] if _is_the_users(value) else [value.__qualname__]
    if kind is FunctionType:
        return _of_function(value)
    if kind in (staticmethod, classmethod, property, cached_property, _CACHE):
        return gc.get_referents(value)
    if _is_ablates(kind) or _has_no_state(value):
        return []
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return [value._version, value.data_ptr() if value.numel() > LARGE_TENSOR else value.tolist()]
    return [kind, *_pickled(value)]


def _of_function(function: FunctionType) -> Iterator[Any]:
    yield function.__qualname__
    for cell in function.__closure__ or ():  # a library's decorator may hold the user's function
        yield from gc.get_referents(cell)
    file = function.__code__.co_filename
    if not (file.startswith("<frozen") or is_installed(file)):
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        yield sys.modules.get(function.__module__)


def _named(namespace: Any) -> list[Any]:
    """Return a module's or a class's names and values, without what Python itself keeps there."""

    def is_pythons(name: str, value: Any) -> bool:
        is_special = name.startswith("__") and name.endswith("__") and type(value) is not FunctionType
        return is_special or name == "_abc_impl"

    return [part for item in list(namespace.items()) if not is_pythons(*item) for part in item]


def _pickled(value: Any) -> list[Any]:
    """Return the parts of an object as pickle would take them, which leaves out libraries' caches."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reduced = copyreg.dispatch_table.get(type(value), lambda held: held.__reduce_ex__(4))(value)
            if isinstance(reduced, str):  # a library's constant
                return [reduced]
            _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
            own = getattr(value, "__dict__", None) if _is_the_users(type(value)) else None
            return [arguments, state, own, list(items or ()), list(pairs or ())]
    except Exception:
        raise Opaque(f"a {type(value).__qualname__}") from None


def _has_no_state(value: Any) -> bool:
    """Return whether it is a lock, a file for output, or a source of chance that each step seeds anew."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    seeded = (random.random.__self__, numpy and numpy.rand.__self__, torch and torch.default_generator)  # type: ignore[attr-defined]
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return is_output or isinstance(value, _WITHOUT_STATE) or any(value is source for source in seeded)


def _users_file(module: Any) -> str | None:
    """Return the file of a module, if it is the user's own."""
    file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if isinstance(file, str) and Path(file).is_absolute() and not is_installed(file) else None


def _is_the_users(kind: type) -> bool:
    return bool(_users_file(sys.modules.get(kind.__module__)))


def _is_ablates(kind: type) -> bool:
    # The user's files are imported below `ablate.spec.usercode`.
    return str(kind.__module__).startswith("ablate.") and not _is_the_users(kind)
