"""The `trainer_state` that rewards get: transformers' own class, true to the run at any of its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Any

from ablate.spec.config import TrainConfig

Log = list[dict[str, Any]]
_SET_BY_ABLATE = (
    *("_on_read", "_lazy", "logging_steps", "save_steps", "train_batch_size", "global_step", "max_steps"),
    *("epoch", "num_train_epochs", "log_history", "num_input_tokens_seen", "total_flos"),
    *("is_local_process_zero", "is_world_process_zero"),
)


@dataclass(frozen=True)
class Course:
    """The length, data size and log of a run, from which its `TrainerState` at any step follows."""

    train: TrainConfig
    rows: int | None  # of the training data, if they are known
    read_log: Callable[[], Log] = list  # the records of `metrics.jsonl`
    micro_batch: int | None = None

    def state_at(self, step: int, on_read: Callable[[str], None] = lambda _: None) -> Any:
        """Return a `TrainerState` after `step` updates. `on_read` is told of each field that is read."""
        state = _state_class()(
            logging_steps=1, save_steps=self.train.save_steps, train_batch_size=self.micro_batch
        )
        state._on_read = on_read
        self.move(state, step)
        state._lazy["num_input_tokens_seen"] = lambda: self._tokens_seen(step)
        return state

    def move(self, state: Any, step: int) -> None:
        """Bring a state from `state_at` to another step. What a reward has stored on it stays."""
        last = self._epoch(self.train.max_steps)
        state.global_step, state.max_steps = step, self.train.max_steps
        state.epoch, state.num_train_epochs = self._epoch(step), last and math.ceil(last)
        state._lazy = {"log_history": lambda: self._history(step)}

    def _epoch(self, step: int) -> float | None:
        prompts = step * self.train.prompts_per_step
        return prompts / (self.train.updates_per_batch * self.rows) if self.rows else None

    def _history(self, step: int) -> Log:
        """Return the log up to `step`, with the two keys that TRL names otherwise."""
        records = (record for record in self.read_log() if record["step"] <= step) if step else ()
        return [r | {"reward": r.get("reward_mean"), "epoch": self._epoch(r["step"])} for r in records]

    def _tokens_seen(self, step: int) -> int:
        return int(max((record.get("num_tokens") or 0 for record in self._history(step)), default=0))


def stored_on(state: Any) -> list[str]:
    """Return the attributes that rewards have set on a state from `state_at`, which may be None."""
    if state is None:
        return []
    fresh = vars(_state_class()())
    own = ((name, value) for name, value in vars(state).items() if name not in _SET_BY_ABLATE)
    return [name for name, value in own if name not in fresh or repr(value) != repr(fresh[name])]


class DeferredState:
    """A state that is made when a reward first looks at it, since that imports torch."""

    def __init__(self, course: Course, step: int) -> None:
        self._course, self._step = course, step
        self.fields_read: set[str] = set()

    @cached_property
    def _state(self) -> Any:
        return self._course.state_at(self._step, self.fields_read.add)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return self._state.__reduce__()


@cache
def _state_class() -> Any:
    from transformers import TrainerState

    names = frozenset(field.name for field in fields(TrainerState))

    class WatchedState(TrainerState):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            own = object.__getattribute__(self, "__dict__")
            if name in names and "_lazy" in own:
                own["_on_read"](name)
                if name in own["_lazy"]:  # few rewards want the log, and it grows with every step
                    own[name] = own["_lazy"].pop(name)()
            return object.__getattribute__(self, name)

        def __reduce__(self) -> Any:
            return TrainerState, (), {name: getattr(self, name) for name in names}

    return WatchedState
