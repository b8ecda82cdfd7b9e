"""An arm's secondary results as data. They get no verdict, and their intervals are not corrected."""

from dataclasses import dataclass, field
from statistics import fmean

from ablate.scores.metrics import Metric
from ablate.stats import effects
from ablate.stats.effects import Sample, Term


@dataclass(frozen=True)
class Change:
    """One measure of an arm against the baseline's."""

    mean: float
    n: int
    baseline_mean: float
    baseline_n: int
    delta: float | None = None
    relative: float | None = None
    ci: tuple[float, float] | None = None
    p: float | None = None
    covers: list[str] = field(default_factory=list)  # the noise that the interval allows for
    no_delta: str | None = None  # why the two cannot be compared

    @classmethod
    def between(cls, ours: Sample, theirs: Sample, questions: list[Term]) -> "Change":
        """Return the difference of two arms' values by seed, with the same interval as a verdict's."""
        estimate = effects.contrast([ours], [theirs], questions)
        sources = ["seeds", "questions"] if questions else ["seeds"]
        return cls(
            fmean(ours),
            len(ours),
            fmean(theirs),
            len(theirs),
            delta=estimate.delta,
            relative=effects.relative(estimate.delta, fmean(theirs)),
            ci=estimate.ci,
            p=estimate.p,
            covers=sources if estimate.ci else [],
        )

    @classmethod
    def refused(cls, ours: Sample, theirs: Sample, reason: str) -> "Change":
        return cls(fmean(ours), len(ours), fmean(theirs), len(theirs), no_delta=reason)


@dataclass(frozen=True)
class Speed:
    """How fast an arm learns the main metric. The changes are None for the baseline."""

    steps: list[int]  # at which all of its compared runs, and the baseline's, have a score
    area: float  # the mean score over these steps
    area_change: Change | None
    threshold: float | None
    reached_at: dict[int, int | None]  # by seed; None where a run never reaches the threshold
    steps_to_reach: float | None  # the restricted mean
    steps_change: Change | None

    @property
    def reached(self) -> int:
        return sum(step is not None for step in self.reached_at.values())


@dataclass(frozen=True)
class Secondary:
    """The secondary results of a table."""

    metrics: list[Metric] = field(default_factory=list)  # those with a change in some arm
    changes: dict[str, dict[str, Change]] = field(default_factory=dict)  # by arm, then by metric
    speeds: dict[str, Speed] = field(default_factory=dict)  # by arm

    @property
    def threshold(self) -> float | None:
        return next((speed.threshold for speed in self.speeds.values()), None)
