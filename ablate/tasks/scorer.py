"""`Scorer`, which gives an episode all of its scores."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ablate.rewards.weights import CAP, Scores
from ablate.spec.config import RewardConfig
from ablate.spec.errors import ComponentError, UserError
from ablate.spec.plan import Direction, Notice
from ablate.tasks.base import Task
from ablate.tasks.components.arguments import Batch, Context
from ablate.tasks.components.cache import StoredVerdicts
from ablate.tasks.components.calling import Caller, checked_score
from ablate.tasks.components.early import EarlyScores, can_begin_early
from ablate.tasks.components.loading import Component, load_components
from ablate.tasks.components.parts import Parts
from ablate.tasks.episode import Episode


class Scorer:
    """Scores episodes with the task's own `score`, and with the user's components, which are `added`."""

    def __init__(
        self, task: Task, cache: StoredVerdicts | None = None, reward: RewardConfig | None = None
    ) -> None:
        self.task = task
        own = {*task.components, *task.metrics, CAP}
        reward = reward or RewardConfig()
        self.added, self._left_out = load_components(task.config, reward, own)
        self._caller = Caller(task._runner, cache)
        for component in self.added:
            if component.name in own:
                raise UserError(
                    f"the task already has a score called {component.name}; rename your component"
                )
        whole = next((component for component in self.added if component.has_parts), None)
        self._parts = whole and Parts(whole, reward, {*own, *(c.name for c in self.added)})

    @property
    def parts(self) -> list[str]:
        """The further components that verl's reward returns. They have no weight unless one is given."""
        return self._parts.names if self._parts else []

    def find_parts(self, examples: Iterable[Episode]) -> list[Notice]:
        """Learn the names of `parts` on some of these episodes. Return a warning if that fails."""
        return list(self._parts.find(examples, self._caller)) if self._parts else []

    @property
    def components(self) -> list[str]:
        """The names that a reward weighs."""
        return [*self.task.components, *(c.name for c in self.added if not c.options.eval_only), *self.parts]

    @property
    def directions(self) -> dict[str, Direction | None]:
        """Every name that an evaluation reports, with its better direction."""
        names = [*self.task.components, *(component.name for component in self.added), *self.parts]
        found = {**self.task.metrics, **{name: self.task.metrics.get(name, "higher") for name in names}}
        return found | {name: way for name, way in self.task._last_metrics.items() if name not in found}

    def early_scores(self, context: Context, seed: int) -> EarlyScores:
        """Return what scores a batch's episodes as they end. Pass it to `score` afterwards."""
        called = (c for c in self._added_in(context) if not c.lacking(context.columns))
        return EarlyScores(list(filter(can_begin_early, called)), self._caller, context, seed)

    def score(
        self,
        episodes: Sequence[Episode],
        group_size: int = 1,
        context: Context | None = None,
        early: EarlyScores | None = None,
    ) -> list[Scores]:
        """Return the scores of each episode of whole groups. Training leaves out `eval_only` components."""
        context = context or Context()
        groups = (episodes[first : first + group_size] for first in range(0, len(episodes), group_size))
        scores = [self._own(e, s) for g in groups for e, s in zip(g, self.task.score_group(g), strict=True)]
        added = self._added_in(context)
        if added:
            batch = Batch.of(episodes, context)
            called = [c for c in added if not (c.weightless and c.lacking(batch.lists))]
            values = early.values(episodes) if early else {}
            values |= self._caller.call([c for c in called if c.name not in values], batch)
            for place, score in enumerate(scores):
                for component in added:
                    value = values[component.name][place] if component.name in values else None
                    score |= self._scores_in(value, component, episodes[place])
        return scores

    def _added_in(self, context: Context) -> list[Component]:
        return [c for c in self.added if not (context.training and c.options.eval_only)]

    def _scores_in(self, value: Any, component: Component, episode: Episode) -> Scores:
        scores = {component.name: value[component.name] if value and component.verl_name else value}
        return (
            scores | self._parts.scores(value or {}, episode)
            if self._parts and component.has_parts
            else scores
        )

    def left_out_notices(self) -> Iterator[Notice]:
        """Yield the warning that lists what `task.rewards` holds besides the components, if anything."""
        if self._left_out:
            listed = ", ".join(f"{name} ({why})" for name, why in self._left_out.items())
            yield Notice(
                code="rewards_left_out",
                message=f"left out of {Path(self.task.config.rewards).name}: {listed}; to count one, set "
                "reward.weights.NAME, and to hide this line, set task.components.NAME.enabled=false",
            )

    def _own(self, episode: Episode, scores: Scores) -> Scores:
        row_id = episode.row.get("id")
        for name in (*self.task.components, *self.task.metrics):
            if name not in scores:
                raise ComponentError(
                    f"the task's score() gave no {name} for row {row_id}; return None for it"
                )
        return {name: checked_score(value, name, row_id) for name, value in scores.items()}
