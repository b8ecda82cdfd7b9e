"""What a callable of any kind asks for: a function, a partial, an object, or a decorator's wrapper."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

from ablate.spec.usercode import is_the_users

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
EXTRA_ARGUMENTS = ("episodes", "model_mask")  # passed only to a function that names them
ENVIRONMENTS = "environments"  # with `task.environment`, it is passed as a column is
_WHAT_IS_SCORED = {"completions", "completion_ids", "prompts", "episodes", ENVIRONMENTS}
_DEEPEST_WRAPPING = 8


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]  # its parameters, and the keys that it reads from `**kwargs`
    required: tuple[str, ...]
    takes_all: bool  # whether it accepts any other keyword
    scores: bool  # whether it looks like a reward function

    @classmethod
    def of(cls, function: Callable[..., Any], depth: int = 0) -> Self:
        parameters = parameters_of(function, follow_wrapped=False).values()  # a call must fit the wrapper
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        named = frozenset(p.name for p in plain)
        required = tuple(p.name for p in plain if p.default is p.empty)
        rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        if rest is None:
            return cls(named, required, takes_all=False, scores="completions" in named)

        body = _body(function)
        code = getattr(body, "__code__", None)
        named |= _keys_read(code, rest) if code else set()
        scores = bool(named & _WHAT_IS_SCORED)
        if depth == _DEEPEST_WRAPPING:
            return cls(named, required, True, scores)

        wrapped = getattr(body, "__wrapped__", None)
        inner = cls.of(wrapped, depth + 1) if callable(wrapped) else None
        if inner and inner.scores:
            # The wrapper passes its keywords on, and may supply some parameters itself.
            supplied = {*_bound_keywords(function), *(_strings(code) if code else ())}
            own = (n for n in _from_first_standard(inner.required) if n not in supplied)
            return cls(named | inner.named, tuple(dict.fromkeys([*required, *own])), inner.takes_all, True)
        if set(required) <= set(TRL_ARGUMENTS):  # perhaps a wrapper that does not say what it wraps
            for inner in (cls.of(part, depth + 1) for part in _held(function)):
                if inner.scores:
                    named, scores = named | inner.named, True
        return cls(named, required, True, scores)


def words_in(function: Callable[..., Any]) -> set[str]:
    """Return the names and strings in the code of `function`, and in the user's code that it reaches."""
    words: set[str] = set()
    seen: dict[int, Any] = {}
    pending: list[Any] = [function]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            own = {word for code in _codes(value.__code__) for word in (*code.co_names, *_strings(code))}
            words |= own
            if is_the_users(value.__code__.co_filename):
                found = [value.__globals__.get(word) for word in own]
                modules = [vars(item) for item in found if isinstance(item, ModuleType)]
                found += [module.get(word) for module in modules for word in own]
                pending += [item for item in found if _written_by_the_user(item)]
        elif _written_by_the_user(value):
            pending += filter(callable, vars(value if inspect.isclass(value) else type(value)).values())
        if callable(value) and not inspect.isclass(value):
            pending += _held(value)
    return words


def unbound(function: Any) -> Any:
    """Return the function inside any number of `partial`s."""
    while isinstance(function, partial):
        function = function.func
    return function


def is_async(function: Callable[..., Any]) -> bool:
    function = unbound(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _written_by_the_user(value: Any) -> bool:
    value = unbound(value)
    kind = value if inspect.isclass(value) else type(value)
    members = [value] if isinstance(value, FunctionType) else vars(kind).values()
    return any(isinstance(m, FunctionType) and is_the_users(m.__code__.co_filename) for m in members)


def parameters_of(function: Callable[..., Any], follow_wrapped: bool) -> Mapping[str, inspect.Parameter]:
    """Return the parameters by name. A wrapper written in C has none to show, so it shows the wrapped's."""
    for follow in (follow_wrapped, True):
        with suppress(TypeError, ValueError):
            return inspect.signature(function, follow_wrapped=follow).parameters
    return {}


def _bound_keywords(function: Any) -> list[str]:
    return [*function.keywords, *_bound_keywords(function.func)] if isinstance(function, partial) else []


def _body(function: Any) -> Any:
    """Return the Python function that a call of `function` enters."""
    function = unbound(function)
    if isinstance(function, MethodType):
        return function.__func__
    return function if isinstance(function, FunctionType) else type(function).__call__


def _held(function: Any) -> list[Callable[..., Any]]:
    """Return the callables that `function` keeps: what it wraps, binds, closes over or has as attributes."""
    if isinstance(function, partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, MethodType):
        values = [function.__func__, *getattr(function.__self__, "__dict__", {}).values()]
    elif isinstance(function, FunctionType):
        values = [*map(_content, function.__closure__ or ()), *vars(function).values()]
    else:
        values = list(getattr(function, "__dict__", {}).values())
        body = _body(function)
        if isinstance(body, FunctionType):
            values.append(body)
    lists = [value for value in values if isinstance(value, list | tuple)]
    values += [item for items in lists for item in items[:100]]
    return [v for v in values if callable(v) and not inspect.isclass(v) and v is not function]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not assigned yet
        return None


def _from_first_standard(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names from the first of TRL's on. Those before it, such as `self`, may be positional."""
    return names[next((place for place, name in enumerate(names) if name in TRL_ARGUMENTS), 0) :]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _strings(code: CodeType) -> set[str]:
    constants = (item for c in code.co_consts for item in (c if isinstance(c, tuple) else [c]))
    return {constant for constant in constants if isinstance(constant, str)}


def _keys_read(code: CodeType, mapping: str) -> set[str]:
    """Return each `key` of `mapping["key"]`, `mapping.get("key")` and `mapping.pop("key")` in `code`."""
    keys = set()
    for part in _codes(code):
        steps = [step for step in dis.get_instructions(part) if step.argval not in ("get", "pop")]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            is_key = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
            reads = before.opname.startswith("LOAD_") and after.opname != "STORE_SUBSCR"
            if is_key and reads and before.argval == mapping:
                keys.add(step.argval)
    return keys
