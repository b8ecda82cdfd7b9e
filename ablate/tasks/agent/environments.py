"""TRL's `environment_factory`: a class with `reset`, whose other public methods are tools."""

import heapq
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from ablate.spec import usercode
from ablate.spec.errors import ComponentError, UserError, one_line
from ablate.tasks.agent.tools import Tool
from ablate.tasks.components.signatures import unbound

RESET, REWARD = "reset", "get_reward"


class Environment:
    """One kind of environment. As in TRL, an instance is made once, and reset for many episodes."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._instances: list[Any] = []
        self._free: list[int] = []
        # A class is described without an instance, whose server may only start with the job.
        source = unbound(factory)
        self.kind: type = source if inspect.isclass(source) else type(self.lend(set()))
        self._methods = dict(inspect.getmembers(self.kind, inspect.isfunction))
        if RESET not in self._methods:
            raise UserError(f"task.environment: {self.name} has no method reset(self, **kwargs); add it")

    @property
    def name(self) -> str:
        return self.kind.__name__

    @property
    def has_reward(self) -> bool:
        return REWARD in self._methods

    def tools(self, instance: Any = None) -> list[Tool]:
        """Return the methods that the model may call. Without an instance they serve to be described."""
        names = [name for name in self._methods if not name.startswith("_") and name not in (RESET, REWARD)]
        if instance is not None:
            return [getattr(instance, name) for name in names]
        methods = ((name, inspect.getattr_static(self.kind, name)) for name in names)
        return [self._methods[n] if isinstance(m, staticmethod) else MethodType(m, self) for n, m in methods]

    def lend(self, borrower: Any) -> Any:
        """Return an instance that nobody else gets for as long as `borrower` lives."""
        if not self._free:
            with failures_of("making the environment"):
                self._instances.append(self._factory())
            heapq.heappush(self._free, len(self._instances) - 1)
        number = heapq.heappop(self._free)
        weakref.finalize(borrower, heapq.heappush, self._free, number)
        return self._instances[number]


def load_environments(reference: str) -> dict[str | None, Environment]:
    """Return the environments by the name that a row's `environment` gives. A single one has no name."""
    found = usercode.load(reference)
    factories = found if isinstance(found, dict) else {None: found}
    if not factories or not all(map(callable, factories.values())):
        raise UserError(
            f"task.environment={reference} must name a class, a function that makes an instance, or a dict "
            "of those, as in env.py:Counter"
        )
    for factory in factories.values():
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise UserError(
                f"task.environment={reference} is called without arguments ({error}); give its parameters "
                "defaults, or name a functools.partial"
            ) from None
    return {name if name is None else str(name): Environment(factory) for name, factory in factories.items()}


@contextmanager
def failures_of(doing: str) -> Iterator[None]:
    """Turn an error in the user's environment into one line that names its place."""
    try:
        yield
    except (Exception, SystemExit) as error:
        place = usercode.place_of(error)
        cause = one_line(error) + (f" ({place})" if place else "")
        raise ComponentError(f"{doing} failed: {cause}") from error
