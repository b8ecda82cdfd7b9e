"""The main effect of each key in a sweep over several."""

from statistics import fmean

from ablate.report import statistics
from ablate.report.model import Effect, Row, Table
from ablate.report.verdicts import contrast, verdict
from ablate.spec.plan import Arm


def grid_keys(arms: list[Arm]) -> list[str]:
    """The keys that vary between the arms, if there are at least two and they tell the arms apart."""
    keys = dict.fromkeys(key for arm in arms for key in arm.swept)
    varying = [key for key in keys if len({arm.swept[key] for arm in arms if key in arm.swept}) > 1]
    points = [tuple(arm.swept[key] for key in varying) for arm in arms if arm.swept.keys() >= set(varying)]
    return varying if len(varying) > 1 and len(set(points)) == len(points) else []


def grid_rows(table: Table) -> list[Row]:
    """The arms on the grid. A fork lies beside it."""
    return [row for row in table.rows if row.arm.swept.keys() >= set(table.keys)]


def main_effects(table: Table) -> list[Effect]:
    """Each value against the baseline's, over those settings of the other keys at which both have a score."""
    rows = [row for row in grid_rows(table) if row.n]
    if not table.keys or not rows:
        return []
    contrasts = []
    for key in table.keys:
        levels: dict[str, dict[tuple[str, ...], Row]] = {}
        for row in rows:
            others = tuple(row.arm.swept[other] for other in table.keys if other != key)
            levels.setdefault(row.arm.swept[key], {})[others] = row
        reference = (table.baseline if table.baseline in rows else rows[0]).arm.swept[key]
        for value, level in levels.items():
            shared = [others for others in level if others in levels[reference]]
            if value != reference and shared:
                plus, minus = ([side[others] for others in shared] for side in (level, levels[reference]))
                if not any(map(table.obstacle, plus, minus)):
                    mean = fmean(table.score(row).mean for row in plus)
                    contrasts.append((key, value, reference, mean, contrast(table, plus, minus)[0]))
    corrected = statistics.holm([estimate.p for *_, estimate in contrasts])
    return [
        Effect(
            key, value, reference, mean, e.delta, e.ci, e.p, p_holm, verdict(e.delta, p_holm, table.metric)
        )
        for (key, value, reference, mean, e), p_holm in zip(contrasts, corrected, strict=True)
    ]
