"""Every score of an episode: the task's own, and the user's components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from ablate.rewards.weights import CAP, Scores
from ablate.spec.config import TaskConfig
from ablate.spec.errors import ComponentError, UserError
from ablate.spec.ids import digest, identity, input_key
from ablate.spec.plan import Direction
from ablate.spec.reader import Row
from ablate.spec.schema import Role
from ablate.store.root import Store
from ablate.tasks.base import Task
from ablate.tasks.calling import Cache, Caller, Values, checked_score
from ablate.tasks.components import Component, load_components
from ablate.tasks.episode import Episode, Message


def _ignore(*_: Any) -> None:
    """Outside training there is no log for a component to add to."""


def _no_training() -> dict[str, Any]:
    state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
    return {"trainer_state": state, "log_metric": _ignore, "log_extra": _ignore}


@dataclass
class StoredVerdicts:
    """Values of cached components, shared by all runs under a root that have the same code."""

    store: Store
    code: dict[str, Any] = field(default_factory=dict)  # what identifies each component, by name

    @classmethod
    def of(cls, store: Store, task: TaskConfig, planned: Mapping[str, str], training: bool = False) -> Self:
        """`planned` holds the fingerprints of the task's code; in `training`, none of held-out judges."""
        rewards = task.rewards and planned[input_key(Role.CODE, task.rewards)]
        code = {
            name: [identity(options, planned), None if options.function or options.model else rewards]
            for name, options in task.components.items()
            if options.cache and not (options.eval_only and training)
        }
        return cls(store, code)

    def get(self, component: Component, arguments: dict[str, Any]) -> Values | None:
        values: Values | None = self.store.recall(*self._place(component, arguments))
        return values

    def put(self, component: Component, arguments: dict[str, Any], values: Values) -> None:
        self.store.remember(*self._place(component, arguments), values)

    def _place(self, component: Component, arguments: dict[str, Any]) -> tuple[str, str]:
        seen = {name: repr(value) for name, value in arguments.items() if name != "episodes"}
        key = digest(seen) + digest([seen])  # 96 bits: a long study asks for millions
        return f"verdicts/{digest([component.name, self.code[component.name]])}/{key[:2]}", key


class Scorer:
    def __init__(self, task: Task, cache: Cache | None = None) -> None:
        self.task = task
        self.added = load_components(task.config)
        self._caller = Caller(cache)
        own = {*task.components, *task.metrics, CAP}
        if taken := next((component.name for component in self.added if component.name in own), None):
            raise UserError(f"the task already has a score called {taken}; rename your component")

    @property
    def components(self) -> list[str]:
        """The names that a reward weighs."""
        return [*self.task.components, *(c.name for c in self.added if not c.options.eval_only)]

    @property
    def directions(self) -> dict[str, Direction | None]:
        """Every name that an evaluation reports."""
        higher: Direction = "higher"
        names = [*self.task.components, *(component.name for component in self.added)]
        return {**self.task.metrics, **{name: self.task.metrics.get(name, higher) for name in names}}

    def score(
        self, episodes: Sequence[Episode], group_size: int = 1, training: dict[str, Any] | None = None
    ) -> list[Scores]:
        """Score whole groups. `training` holds TRL's extra arguments; it leaves out `eval_only` ones."""
        groups = (episodes[first : first + group_size] for first in range(0, len(episodes), group_size))
        scores = [self._own(e, s) for g in groups for e, s in zip(g, self.task.score_group(g), strict=True)]
        added = [c for c in self.added if training is None or not c.options.eval_only]
        if added:
            values = self._caller.call(added, _columns(episodes), training or _no_training())
            for component, column in zip(added, values, strict=True):
                for score, value in zip(scores, column, strict=True):
                    score[component.name] = value
        return scores

    def _own(self, episode: Episode, scores: Scores) -> Scores:
        row_id = episode.row.get("id")
        if missing := next((n for n in (*self.task.components, *self.task.metrics) if n not in scores), None):
            raise ComponentError(f"the task's score() gave no {missing} for row {row_id}; return None for it")
        return {name: checked_score(value, name, row_id) for name, value in scores.items()}


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _columns(episodes: Sequence[Episode]) -> dict[str, list[Any]]:
    rows = [episode.row for episode in episodes]
    names = [name for name in column_names([{"id": None}, *rows]) if name not in ("prompt", "completion")]
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [episode.prompt for episode in episodes],
        "completions": [_as_trl_completion(episode) for episode in episodes],
        "completion_ids": [episode.completion_ids for episode in episodes],
        "episodes": list(episodes),
    }


def _as_trl_completion(episode: Episode) -> str | list[Message]:
    """Text for a text prompt, messages for a chat. The environment's text never passes for the model's."""
    if isinstance(episode.prompt, str):
        return episode.completion
    messages: list[Message] = []
    for turn in episode.turns:
        messages.append({"role": "assistant", "content": turn.text})
        if turn.observation is not None and turn is not episode.turns[-1]:
            messages.append({"role": "tool", "content": turn.observation})
    return messages
