"""An arm with its samples."""

from dataclasses import dataclass
from functools import cached_property

from ablate.check.measures import Phase
from ablate.check.records import Sample
from ablate.planning.lint.design import Member


@dataclass(frozen=True, eq=False)
class Sampled:
    member: Member
    sample: Sample
    phases: list[Phase]

    @property
    def label(self) -> str:
        return self.member.label

    @cached_property
    def idle(self) -> set[str]:
        """The task's own components that these rows have no use for, and that nobody gave a weight."""
        asked = {*self.member.settings["reward"]["weights"], *self.sample.added}
        scores = self.sample.honest.scores_at(0)
        unasked = self.member.config.reward.weights.keys() - asked
        return {name for name in unasked if all(score[name] is None for score in scores)}
