"""Scores episodes as they end, while the model still writes the others."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ablate.spec.ids import derive_seed
from ablate.tasks.components.arguments import Batch, Context
from ablate.tasks.components.cache import Values
from ablate.tasks.components.calling import Caller, own_randomness
from ablate.tasks.components.loading import Component
from ablate.tasks.components.signatures import ENVIRONMENTS, is_async
from ablate.tasks.episode import Episode

# With these a component could tell that it is called out of order, or before the task's own `score`.
_ORDERED_ARGUMENTS = frozenset({"log_extra", ENVIRONMENTS, "episodes"})


def can_begin_early(component: Component) -> bool:
    """Return whether it is known to score each completion by itself. A reward of TRL's may compare them."""
    options = component.options
    if options.model:  # it would compete with the policy for the device
        return False
    if is_async(component.function) and not options.concurrency:  # all its calls are in flight at once
        return False
    if not (options.concurrency or options.cache or component.one_by_one):
        return False
    return bool(component.verl_name) or not component.words & _ORDERED_ARGUMENTS


class EarlyScores:
    """The values that such components give the episodes of one batch.

    They draw random numbers of their own, which follow `seed`. So it makes no difference, to them or to the
    task, when they are called and with how many episodes.
    """

    def __init__(self, components: Sequence[Component], caller: Caller, context: Context, seed: int) -> None:
        self._caller, self._context = caller, context
        concurrent = [c for c in components if (c.options.concurrency or 1) > 1 or is_async(c.function)]
        groups = [[c] for c in components if c not in concurrent]
        groups += [[c for c in concurrent if c.weightless == weightless] for weightless in (False, True)]
        self._groups = [(group, _Chance(derive_seed(seed, group[0].name))) for group in groups if group]
        self._in_flight = max((c.options.concurrency or 1 for c in components), default=1)
        self._values: dict[str, dict[int, Any]] = {c.name: {} for c in components}  # by the episode's `id`
        self._added: set[int] = set()
        self._waiting: list[Episode] = []

    def add(self, episodes: Sequence[Episode]) -> None:
        """Take note of episodes that have ended."""
        self._waiting += [episode for episode in episodes if id(episode) not in self._added]
        self._added.update(map(id, episodes))

    def work(self) -> None:
        """Score as many as fill the calls in flight. Fewer would take as long."""
        self._score(len(self._waiting) - len(self._waiting) % self._in_flight)

    def finish(self) -> None:
        """Score all that are left."""
        self._score(len(self._waiting))

    def values(self, episodes: Sequence[Episode]) -> dict[str, Values]:
        """Return each component's values for these episodes."""
        self.add(episodes)
        self.finish()
        return {name: [found.get(id(e)) for e in episodes] for name, found in self._values.items()}

    def _score(self, count: int) -> None:
        episodes, self._waiting = self._waiting[:count], self._waiting[count:]
        if not (episodes and self._groups):
            return
        batch = Batch.of(episodes, self._context)
        for group, chance in self._groups:
            with chance.resumed():
                found = self._caller.call(group, batch, shield=False)
            for name, values in found.items():
                self._values[name].update(zip(map(id, episodes), values, strict=True))


class _Chance:
    """Random numbers of Python, NumPy and torch that go on where they were left."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[tuple[Callable[[Any], Any], Any]] = []

    @contextmanager
    def resumed(self) -> Iterator[None]:
        with own_randomness(self._seed):
            for restore, state in self._states:
                restore(state)
            yield
            self._states = [(random.setstate, random.getstate())]
            numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
            if numpy:
                self._states.append((numpy.random.set_state, numpy.random.get_state()))
            if torch:
                self._states.append((torch.set_rng_state, torch.get_rng_state()))
            if torch and torch.cuda.is_initialized():
                self._states.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
