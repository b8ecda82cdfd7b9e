"""The further numbers in the dict that a reward of verl's returns. Each is a component of its own."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ablate.rewards.weights import Scores
from ablate.spec.config import RewardConfig
from ablate.spec.errors import ComponentError
from ablate.spec.plan import Notice
from ablate.tasks.components import verl
from ablate.tasks.components.arguments import Batch, Context
from ablate.tasks.components.calling import Caller
from ablate.tasks.components.loading import Component
from ablate.tasks.episode import Episode, Turn

MOST_SOURCES = 8
TRIAL_SECONDS = 30
_RESERVED = ("reward", "completion_tokens", "truncated")


class Parts:
    """The parts of `whole`. A job knows them from its weights, into which planning has written all."""

    def __init__(self, whole: Component, reward: RewardConfig, taken: Collection[str]) -> None:
        self._whole, self._taken = whole, {*taken, *_RESERVED}
        self.names = [name for name in reward.weights if name not in self._taken]
        self._rewarded = [name for name in self.names if reward.weights[name] or name in reward.gatekeepers]
        whole.weightless &= not self._rewarded

    def find(self, examples: Iterable[Episode], caller: Caller) -> Iterator[Notice]:
        """Learn the names, by calling the function with no answer and the right one for each data source."""
        firsts: dict[str, Episode] = {}
        for episode in examples:
            firsts.setdefault(str(episode.row.get("data_source")), episode)
        trials = [
            replace(episode, turns=[Turn(text)], messages=None)
            for episode in list(firsts.values())[:MOST_SOURCES]
            for text in ("", str(verl.ground_truth(episode.row)))
        ]
        batch, options = Batch.of(trials, Context()), self._whole.options
        if self._whole.lacking(batch.lists):
            return
        quick = options.model_copy(update={"timeout": options.timeout or TRIAL_SECONDS, "retries": 0})
        try:
            results = caller.call([replace(self._whole, options=quick)], batch)[verl.SCORE]
        except ComponentError as error:
            message = (
                f"in a trial, {error}; so ablate uses only the parts of its result that reward.weights names"
            )
            yield Notice(code="unknown_parts", message=message)
            return
        names = (
            n for result in results for n, value in result.items() if verl.is_number(value) or n in self.names
        )
        self.names = [name for name in dict.fromkeys(names) if name not in self._taken]

    def scores(self, result: verl.Result, episode: Episode) -> Scores:
        """Return the parts of one result. What else it says is kept for the episode's trace."""
        for name in self._rewarded:
            if not (verl.is_number(result.get(name)) or (name in result and result[name] is None)):
                raise ComponentError(
                    f"{self._whole.verl_name} gave no number under {name} for row {episode.row.get('id')}, "
                    f"but that name has a weight; it gave {result!r:.100}"
                )
        scores: Scores = {n: float(result[n]) if verl.is_number(result.get(n)) else None for n in self.names}
        rest = {n: value for n, value in result.items() if n != verl.SCORE and scores.get(n) is None}
        episode.reward_info = rest
        return scores
