"""The main effects of a grid's keys, and the interactions between two of them."""

from itertools import combinations
from statistics import fmean
from typing import Literal

from ablate.report.contrasts import Contrast, tested
from ablate.report.table import Effect, Interaction, Row, Table
from ablate.spec.plan import Arm
from ablate.stats.significance import Verdict

Point = tuple[str, ...]  # a value for each of the grid's keys
_AS_INTERACTION: dict[Verdict, Literal["interact", "additive", "inconclusive"]] = {
    "better": "interact",
    "worse": "interact",
    "equivalent": "additive",
    "inconclusive": "inconclusive",
}


def grid_keys(arms: list[Arm]) -> list[str]:
    """Return the keys that vary between the arms, if there are at least two and they tell the arms apart."""
    keys = dict.fromkeys(key for arm in arms for key in arm.swept)
    varying = [key for key in keys if len({arm.swept[key] for arm in arms if key in arm.swept}) > 1]
    points = [tuple(arm.swept[key] for key in varying) for arm in arms if arm.swept.keys() >= set(varying)]
    return varying if len(varying) > 1 and len(set(points)) == len(points) else []


def grid_rows(table: Table) -> list[Row]:
    """Return the arms on the grid of swept keys. A fork is not on it."""
    return [row for row in table.rows if row.arm.swept.keys() >= set(table.keys)]


def main_effects(table: Table) -> list[Effect]:
    """Test each value of a swept key against the baseline's value.

    The effect is averaged over those settings of the other keys at which both values have a score.
    """
    grid, found = _Grid(table), []
    for key in table.keys:
        for value in grid.others(key):
            pairs = grid.corners({key: value}, {})
            contrast = Contrast([plus for plus, _ in pairs], [minus for _, minus in pairs])
            if pairs and not any(map(table.obstacle, contrast.plus, contrast.minus)):
                found.append((key, value, contrast))
    effects = []
    for (key, value, contrast), test in zip(found, tested(table, [c for *_, c in found]), strict=True):
        mean = fmean(fmean(table.scores_at(row, test.look).values()) for row in contrast.plus)
        numbers = (test.difference.delta, test.ci, test.p, test.p_holm)
        effects.append(Effect(key, value, grid.reference[key], mean, *numbers, test.verdict))
    return effects


def interactions(table: Table) -> list[Interaction]:
    """Test, for each two keys with two values, whether their effects add up."""
    grid, found = _Grid(table), []
    switches = {key: grid.others(key)[0] for key in table.keys if len(grid.others(key)) == 1}
    for one, other in combinations(switches, 2):
        first, second = {one: switches[one]}, {other: switches[other]}
        squares = grid.corners(first | second, {}, first, second)
        plus, minus = (
            [row for square in squares for row in square[side]] for side in (slice(2), slice(2, 4))
        )
        if squares and not any(table.obstacle(row, plus[0]) for row in (*plus, *minus)):
            found.append(((f"{one}={switches[one]}", f"{other}={switches[other]}"), Contrast(plus, minus, 2)))
    return [
        Interaction(
            settings, t.difference.delta, t.ci, t.p, t.p_holm, t.verdict and _AS_INTERACTION[t.verdict]
        )
        for (settings, _), t in zip(found, tested(table, [c for _, c in found]), strict=True)
    ]


class _Grid:
    """The arms that have a score, by their place on the grid."""

    def __init__(self, table: Table) -> None:
        self._keys = table.keys
        rows = [row for row in grid_rows(table) if row.n and table.keys]
        self._rows = {self._point(row.arm.swept): row for row in rows}
        self.reference = (table.baseline if table.baseline in rows else rows[0]).arm.swept if rows else {}

    def others(self, key: str) -> list[str]:
        """Return a key's values, but for the baseline's."""
        values = dict.fromkeys(row.arm.swept[key] for row in self._rows.values())
        return [value for value in values if value != self.reference[key]]

    def corners(self, *changes: dict[str, str]) -> list[list[Row]]:
        """Return the arms that these changes lead to, at each setting of the other keys that has all."""
        keys = {key for change in changes for key in change}
        origins = [row.arm.swept for row in self._rows.values()]
        origins = [swept for swept in origins if all(swept[key] == self.reference[key] for key in keys)]
        groups = ([self._point(origin | change) for change in changes] for origin in origins)
        return [[self._rows[p] for p in points] for points in groups if all(p in self._rows for p in points)]

    def _point(self, swept: dict[str, str]) -> Point:
        return tuple(swept[key] for key in self._keys)
