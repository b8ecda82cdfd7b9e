"""The rows of a study with `tune`: which candidate stands for each, and how it was chosen."""

from statistics import fmean

from ablate.report.table import Tuning
from ablate.scheduling.needs import Choice, Standing
from ablate.spec.plan import Arm, Plan


def arms_of_rows(plan: Plan, block: str, standing: Standing) -> dict[str, tuple[Arm, Tuning | None]]:
    """Return the arm that stands for each row of a block, by name. Until one is chosen, it is the first."""
    candidates = plan.candidates(block)
    arms: dict[str, tuple[Arm, Tuning | None]] = {}
    for arm in (arm for arm in plan.arms if arm.block == block and arm.row_name not in arms):
        choice = standing.choices.get((block, arm.row_name))
        tuning = _tuning(choice, candidates[arm.row_name]) if choice else None
        arms[arm.row_name] = (choice.chosen if choice and choice.chosen else arm, tuning)
    return arms


def spelled(values: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


def _tuning(choice: Choice, candidates: list[Arm]) -> Tuning:
    chosen = choice.chosen.tuned if choice.chosen else {}
    at_edge = [key for key, value in chosen.items() if _is_at_edge(value, [a.tuned[key] for a in candidates])]
    samples = {spelled(arm.tuned): choice.scores[arm.name].values() for arm in candidates}
    scores = {values: fmean(sample) if sample else None for values, sample in samples.items()}
    return Tuning(chosen, at_edge, scores, choice.is_made)


def _is_at_edge(value: str, tried: list[str]) -> bool:
    """Return whether a better value may lie beyond the grid. Nothing lies below a grid that begins at 0."""
    try:
        chosen, numbers = float(value), [float(text) for text in tried]
    except ValueError:  # names have no order
        return False
    return chosen == max(numbers) or (chosen == min(numbers) and chosen != 0)
