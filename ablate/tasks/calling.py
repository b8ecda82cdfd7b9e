"""Calls the user's components, with the timeout, retries, concurrency and cache that each asks for."""

import asyncio
import contextlib
import inspect
import math
import numbers
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from ablate.spec.errors import ComponentError, one_line
from ablate.spec.usercode import place_of
from ablate.tasks.components import Component

RETRY_PAUSE_SECONDS = 0.5  # doubled for each further attempt

Values = list[float | None]


class Cache(Protocol):
    def get(self, component: Component, arguments: dict[str, Any]) -> Values | None: ...

    def put(self, component: Component, arguments: dict[str, Any], values: Values) -> None: ...


def checked_score(value: Any, name: str, row_id: Any) -> float | None:
    """None means "does not apply". Anything else that is not a finite number would train in silence."""
    if value is None:
        return None
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise ComponentError(
            f"the component {name} returned {value!r:.60} for row {row_id}; return a finite number or None"
        )
    return float(number)


class Caller:
    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache
        # One loop for the whole run, since a user's async client stays bound to the first that it met.
        self._runner = asyncio.Runner()

    def call(
        self, components: Sequence[Component], columns: dict[str, list[Any]], shared: dict[str, Any]
    ) -> list[Values]:
        """Each component's values. `columns` has an item for each completion; `shared` is passed whole."""

        async def together() -> list[Values]:
            return await asyncio.gather(*(self._call(component, columns, shared) for component in waiting))

        # A plain function runs outside the loop, on the main thread: it may use signals or a loop of its own.
        plain = {c.name: self._plain(c, columns, shared) for c in components if not _waits(c)}
        waiting = [component for component in components if component.name not in plain]
        awaited = iter(self._runner.run(together()) if waiting else [])
        return [plain[c.name] if c.name in plain else next(awaited) for c in components]

    def _plain(self, component: Component, columns: dict[str, list[Any]], shared: dict[str, Any]) -> Values:
        try:
            result = component.function(**component.accepted(columns | shared))
            if inspect.iscoroutine(result):
                result = self._runner.run(result)
        except Exception as error:
            raise _raised(component, columns["id"], error) from error
        return _checked(result, component.name, columns["id"])

    async def _call(
        self, component: Component, columns: dict[str, list[Any]], shared: dict[str, Any]
    ) -> Values:
        options = component.options
        if not (options.concurrency or options.cache):
            return await self._with_retries(component, columns, shared)
        turns = asyncio.Semaphore(options.concurrency or 1)
        cache = self._cache if options.cache else None

        async def score_one(index: int) -> float | None:
            single = {name: [items[index]] for name, items in columns.items()}
            async with turns:
                values = cache.get(component, single) if cache else None
                if values is None:
                    values = await self._with_retries(component, single, shared)
                    if cache:
                        cache.put(component, single, values)
            return values[0]

        return await asyncio.gather(*map(score_one, range(len(columns["id"]))))

    async def _with_retries(
        self, component: Component, columns: dict[str, list[Any]], shared: dict[str, Any]
    ) -> Values:
        arguments = component.accepted(columns | shared)
        attempt = 0
        while True:
            try:
                async with asyncio.timeout(component.options.timeout):
                    if _is_async(component.function):
                        result = await component.function(**arguments)
                    else:
                        result = await _in_thread(component.function, arguments)
                break
            except Exception as error:
                if attempt == component.options.retries:
                    raise _raised(component, columns["id"], error) from error
            await asyncio.sleep(RETRY_PAUSE_SECONDS * 2**attempt)
            attempt += 1
        return _checked(result, component.name, columns["id"])


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _waits(component: Component) -> bool:
    options = component.options
    asks = options.timeout or options.retries or options.concurrency or options.cache
    return bool(asks) or _is_async(component.function)


def _in_thread(function: Callable[..., Any], arguments: dict[str, Any]) -> "asyncio.Future[Any]":
    """A daemon thread, unlike an executor's, lets the process end while a call still hangs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        with contextlib.suppress(RuntimeError):  # the loop may be gone by the time a late call returns
            try:
                future.set_result(function(**arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)


def _rows(row_ids: list[Any]) -> str:
    distinct = list(dict.fromkeys(map(str, row_ids)))
    shown = ", ".join(distinct[:4]) + (", ..." if len(distinct) > 4 else "")
    return f"row{'s' * (len(distinct) > 1)} {shown}"


def _raised(component: Component, row_ids: list[Any], error: Exception) -> ComponentError:
    timeout = component.options.timeout
    cause = f"no answer in {timeout:g} s" if timeout and isinstance(error, TimeoutError) else one_line(error)
    line = f" ({place})" if (place := place_of(error)) else ""
    return ComponentError(f"the component {component.name} failed on {_rows(row_ids)}: {cause}{line}")


def _checked(result: Any, name: str, row_ids: list[Any]) -> Values:
    if isinstance(result, str | dict) or not hasattr(result, "__iter__") or getattr(result, "ndim", 1) == 0:
        raise ComponentError(
            f"the component {name} returned {result!r:.60} for {_rows(row_ids)}; "
            "return a list with a value for each completion"
        )
    values = list(result)
    if len(values) != len(row_ids):
        raise ComponentError(
            f"the component {name} returned {len(values)} values for {len(row_ids)} completions "
            f"({_rows(row_ids)}); return one for each"
        )
    return [checked_score(value, name, row_id) for value, row_id in zip(values, row_ids, strict=True)]
