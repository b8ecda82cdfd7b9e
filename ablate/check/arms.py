"""An arm with its samples."""

from dataclasses import dataclass

from ablate.check.measures import Phase
from ablate.check.records import Sample
from ablate.study.warnings import Member


@dataclass(frozen=True, eq=False)
class Sampled:
    member: Member
    sample: Sample
    phases: list[Phase]

    @property
    def label(self) -> str:
        return self.member.label
