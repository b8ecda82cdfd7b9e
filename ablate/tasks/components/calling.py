"""Calls the user's components, with the timeout, retries, concurrency and cache that each asks for.

A plain function runs on the main thread, as in TRL, so it may use signals, processes or a loop of its own.
"""

import _signal  # type: ignore[import-not-found]
import asyncio
import inspect
import math
import random
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

from ablate.spec.errors import ComponentError, one_line
from ablate.spec.usercode import place_of
from ablate.tasks.components import suspects, verl
from ablate.tasks.components.arguments import Batch
from ablate.tasks.components.cache import StoredVerdicts, Values
from ablate.tasks.components.loading import Component
from ablate.tasks.components.signatures import is_async
from ablate.tasks.components.suspects import SUSPECTS, TimedOut

RETRY_PAUSE_SECONDS = 0.5  # doubled for each further attempt

T = TypeVar("T")


class WrongKind(ComponentError):
    """A component has returned something else than a number for each completion, whatever their text."""


class Caller:
    """Calls components on batches. One serves a whole job."""

    def __init__(self, runner: asyncio.Runner, cache: StoredVerdicts | None = None) -> None:
        self._runner, self._cache = runner, cache
        self._using_signals: set[str] = set()  # components that cannot run in threads
        self._timed_out = False  # in the calls that are on the event loop now

    def call(self, components: Sequence[Component], batch: Batch, shield: bool = True) -> dict[str, Values]:
        """Return each component's values. Plain functions go first, in order, and the rest together.

        With `shield`, what a weightless component draws leaves training's random numbers as they are.
        """

        def randomness(weightless: bool) -> Any:
            return own_randomness() if weightless and shield and batch.context.training else nullcontext()

        values: dict[str, Values] = {}
        for component in components:
            if not self._overlaps(component):
                with randomness(component.weightless):
                    values[component.name] = self._in_turn(component, batch)
        waiting = [component for component in components if component.name not in values]
        for weightless in (False, True):
            group = [component for component in waiting if component.weightless == weightless]
            if group:
                with randomness(weightless):
                    values |= self._together(group, batch)
        return {component.name: values[component.name] for component in components}

    def _overlaps(self, component: Component) -> bool:
        in_threads = (component.options.concurrency or 1) > 1 and component.name not in self._using_signals
        return in_threads or is_async(component.function)

    # On the main thread

    def _in_turn(self, component: Component, batch: Batch) -> Values:
        others = suspects.child_processes() if component.options.timeout else set()
        values: Values = []
        with SUSPECTS.running(component.name):
            for part in _parts(component, batch):
                known = self._recall(component, part)
                values += known or self._remember(component, part, self._attempts(component, part, others))
        return values

    def _attempts(self, component: Component, batch: Batch, others: set[Any]) -> Values:
        def work() -> Any:
            result = component.function(**batch.arguments(component))
            return _drained(self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result)

        timeout = component.options.timeout
        for attempt in count():
            try:
                result = suspects.call_within(timeout, work) if timeout else work()
                break
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if isinstance(error, TimedOut):
                    suspects.kill_children(others)
                time.sleep(_pause(component, batch, error, attempt))
        return _checked(result, component, batch.ids)

    # On the event loop

    def _together(self, components: Sequence[Component], batch: Batch) -> dict[str, Values]:
        timed = any(component.options.timeout for component in components)
        others = suspects.child_processes() if timed else set()
        self._timed_out = False
        try:
            with SUSPECTS.running(" or ".join(c.name for c in components)), _signals_reported():
                found = self._runner.run(_all(self._overlapping(c, batch) for c in components))
        finally:
            if self._timed_out:
                suspects.kill_children(others)
        pairs = zip(components, found, strict=True)
        return {c.name: self._in_turn(c, batch) if values is None else values for c, values in pairs}

    async def _overlapping(self, component: Component, batch: Batch) -> Values | None:
        """Return the values from concurrent calls, or None if the component needs the main thread."""
        turns = asyncio.Semaphore(component.options.concurrency or 1)

        async def score(part: Batch) -> Values:
            async with turns:
                known = self._recall(component, part)
                return known or self._remember(component, part, await self._awaited_attempts(component, part))

        try:
            return [value for values in await _all(map(score, _parts(component, batch))) for value in values]
        except _NeedsMainThread:
            print(f"The component {component.name} uses signals, so its calls cannot overlap.", flush=True)
            self._using_signals.add(component.name)
            return None

    async def _awaited_attempts(self, component: Component, batch: Batch) -> Values:
        timeout = component.options.timeout
        for attempt in count():
            call = partial(component.function, **batch.arguments(component))
            limit = asyncio.timeout(timeout)
            try:
                with suspects.last_resort(timeout) if timeout else nullcontext():
                    async with limit:
                        result = call() if is_async(component.function) else await _in_thread(call)
                        result = _drained(await result if inspect.isawaitable(result) else result)
                break
            except (KeyboardInterrupt, asyncio.CancelledError, _NeedsMainThread):
                raise
            except BaseException as error:
                self._timed_out |= limit.expired()
                cause = TimedOut() if limit.expired() else error
                await asyncio.sleep(_pause(component, batch, cause, attempt))
        return _checked(result, component, batch.ids)

    # The cache

    def _recall(self, component: Component, batch: Batch) -> Values | None:
        if self._cache and component.options.cache:
            return self._cache.get(component, batch.cache_key(component))
        return None

    def _remember(self, component: Component, batch: Batch, values: Values) -> Values:
        if self._cache and component.options.cache:
            self._cache.put(component, batch.cache_key(component), values)
        return values


def checked_score(value: Any, name: str, row_id: Any) -> float | None:
    """Return `value` as a float. None means "does not apply"; anything else would train in silence."""
    if value is None:
        return None
    number = math.nan
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        scalar = value.item() if hasattr(value, "ndim") else value
        number = math.nan if isinstance(scalar, str | bytes) else float(scalar)
    if not math.isfinite(number):
        kind = WrongKind if isinstance(value, str | bytes | list | dict) else ComponentError
        raise kind(
            f"the component {name} returned {value!r:.60} for row {row_id}; return a finite number or None"
        )
    return number


def _parts(component: Component, batch: Batch) -> list[Batch]:
    return batch.singles() if component.options.concurrency or component.options.cache else [batch]


async def _awaited(result: Awaitable[T]) -> T:
    return await result


def _drained(result: Any) -> Any:
    """Return a generator's items as a list. It does its work, and fails, only as it is read."""
    return list(result) if isinstance(result, Iterator) else result


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Await them together. The first error ends the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _NeedsMainThread(BaseException):
    """A reward in a thread has tried to set a signal handler. It might swallow Python's own error."""


class _RewardThread(threading.Thread):
    pass


@contextmanager
def _signals_reported() -> Iterator[None]:
    def set_handler(*arguments: Any) -> Any:
        thread = threading.current_thread()
        if isinstance(thread, _RewardThread) and thread is not threading.main_thread():  # as after a fork
            raise _NeedsMainThread
        return original(*arguments)

    original, _signal.signal = _signal.signal, set_handler  # all of `signal.signal` goes through it
    try:
        yield
    finally:
        _signal.signal = original


async def _in_thread(call: Callable[[], Any]) -> Any:
    """Run `call` in a daemon thread, which unlike an executor's lets the process end while it hangs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        with suppress(RuntimeError, TimedOut):  # nobody waits for a late call
            try:
                future.set_result(_drained(call()))
            except BaseException as error:
                future.set_exception(error)

    thread = _RewardThread(target=work, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if not future.done():
            suspects.stop_thread(thread)


@contextmanager
def own_randomness(seed: int | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and torch's generators back afterwards. Meanwhile they follow any `seed`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        seeders: list[Callable[[int], Any]] = [random.seed]
        numpy = sys.modules.get("numpy")
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            seeders.append(numpy.random.seed)
        torch = sys.modules.get("torch")
        if torch:
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(devices))
            seeders.append(torch.default_generator.manual_seed)
        if seed is not None:
            for seeder in seeders:
                seeder(seed)
        yield


def _pause(component: Component, batch: Batch, error: BaseException, attempt: int) -> float:
    """Return the seconds to wait before the next attempt, or raise if there is none."""
    if attempt < component.options.retries:
        return RETRY_PAUSE_SECONDS * 2.0**attempt
    if isinstance(error, TimedOut):
        cause = f"no answer in {component.options.timeout:g} s"
    else:
        cause = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else one_line(error)
    place = place_of(error)
    if place:
        cause += f" ({place})"
    empty = sum(not episode.completion.strip() for episode in batch.extras["episodes"])
    if isinstance(error, IndexError | ZeroDivisionError | ValueError) and 0 < empty < len(batch.ids):
        cause += f"; {empty} of the {len(batch.ids)} completions had no text"
    if component.weightless:
        cause += f"; it is called even at weight 0, unless you set {component.off_switch}"
    raise ComponentError(f"the component {component.name} failed on {_rows(batch.ids)}: {cause}") from error


def _rows(row_ids: list[Any]) -> str:
    distinct = list(dict.fromkeys(map(str, row_ids)))
    shown = ", ".join(distinct[:4]) + (", ..." if len(distinct) > 4 else "")
    return f"{'rows' if len(distinct) > 1 else 'row'} {shown}"


def _checked(result: Any, component: Component, row_ids: list[Any]) -> Values:
    name = component.name
    if isinstance(result, str | dict) or not hasattr(result, "__iter__") or getattr(result, "ndim", 1) == 0:
        raise WrongKind(
            f"the component {name} returned {result!r:.60} for {_rows(row_ids)}; "
            "return a list with a value for each completion"
        )
    values = list(result)
    if len(values) != len(row_ids):
        kind = WrongKind if values else ComponentError  # an empty list may come from a filter on the text
        raise kind(
            f"the component {name} returned a list of {len(values)} for {len(row_ids)} completions "
            f"({_rows(row_ids)}); return one for each"
        )
    check = _checked_result if component.verl_name else checked_score
    return [check(value, name, row_id) for value, row_id in zip(values, row_ids, strict=True)]


def _checked_result(value: Any, name: str, row_id: Any) -> verl.Result:
    """Return what verl's function gave, with the component's own value under its name."""
    if isinstance(value, dict) and not {name, verl.SCORE} & value.keys():
        raise ComponentError(
            f"the component {name} returned {value!r:.60} for row {row_id}, without a `score`"
        )
    own = value.get(name, value.get(verl.SCORE)) if isinstance(value, dict) else value
    return verl.as_result(value) | {name: checked_score(own, name, row_id)}
