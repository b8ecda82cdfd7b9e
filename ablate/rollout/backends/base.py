"""What the episode loop needs from whatever generates tokens."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


class NonFiniteOutput(ArithmeticError):
    """The model's logits are not numbers."""


@dataclass(frozen=True)
class TurnRequest:
    ids: list[int]  # the episode so far
    max_tokens: int
    seed: int | None = None  # of a random stream of its own, so that the rest of its batch has no say
    episode: int = 0  # its number among those that are played together


class Backend(Protocol):
    def generate(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> list[list[int]]:
        """Return one turn for each request, up to and including its end token or stop string."""


Receiver = Callable[[dict[int, list[int]]], None]  # takes turns by their episodes


@runtime_checkable
class Gradual(Protocol):
    """A backend that can hand over each turn as it ends. The order depends on the turns alone."""

    def deliver(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str], to: Receiver
    ) -> None:
        """Give `to` the turns that have ended, after every few tokens. It may raise, to end the work."""


@runtime_checkable
class Stream(Protocol):
    """A backend that goes on decoding between calls, so that no episode has to wait for another."""

    capacity: int  # the episodes that keep it busy

    def exchange(
        self, requests: Sequence[TurnRequest], end_ids: Collection[int], stop: Sequence[str]
    ) -> dict[int, list[int]]:
        """Begin these turns. Wait until some turn has ended, and return all that have, by their episodes."""


@dataclass(frozen=True)
class Beam:
    text: str
    ids: list[int]  # with the end token
    log_probability: float


@runtime_checkable
class Ranker(Protocol):
    def rank(self, prompts: Sequence[list[int]], samples: int, end_id: int) -> list[list[Beam]]:
        """Return distinct completions of each prompt, best first: at least `samples`, or all there are."""


def unwrapped(model: Any) -> Any:
    """Return the transformers model below PEFT's wrapper, if there is one. Its adapters stay in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Switch dropout off meanwhile. `model.eval()` would also choose all kernels anew, on each turn."""
    training = [vars(module) for module in model.modules() if module.training]
    for state in training:
        state["training"] = False
    try:
        yield
    finally:
        for state in training:
            state["training"] = True
