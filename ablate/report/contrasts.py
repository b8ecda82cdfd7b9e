"""Tests a family of differences between arms: all at once, or look by look where seeds came in stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ablate.report.results import RunResults
from ablate.report.table import Row, Table
from ablate.scheduling.needs import LOST, Outcomes
from ablate.scores.questions import BySeed
from ablate.stats import significance
from ablate.stats.effects import Difference, difference
from ablate.stats.sequential import Ending, Rule
from ablate.stats.significance import ALPHA, Verdict

STILL_OPEN = "still open"
_VERDICTS: dict[Ending | None, Verdict] = {
    "better": "better",
    "worse": "worse",
    "equivalent": "equivalent",
    "too few questions": "inconclusive",
    "too few seeds": "inconclusive",
    None: "inconclusive",  # the study had no reason to run the seeds of the next look
}


@dataclass(frozen=True)
class Contrast:
    """The mean of some arms minus the mean of as many others, times `factor`."""

    plus: list[Row]
    minus: list[Row]
    factor: float = 1

    @property
    def rows(self) -> list[Row]:
        return [*self.plus, *self.minus]


@dataclass(frozen=True)
class Test:
    difference: Difference
    ci: tuple[float, float] | None = None
    p: float | None = None
    p_holm: float | None = None
    verdict: Verdict | None = None
    no_verdict: str | None = None  # why there is none
    look: int | None = None


def tested(table: Table, contrasts: Sequence[Contrast]) -> list[Test]:
    """Test contrasts as one family: if none is real, at most 5% of studies give any `better` or `worse`."""
    if table.rule and not any(row.is_fork for contrast in contrasts for row in contrast.rows):
        rule = replace(table.rule, comparisons=len(contrasts))
        return [in_stages(table, contrast, rule) for contrast in contrasts]
    return at_once(table, contrasts)


def at_once(table: Table, contrasts: Sequence[Contrast], others: int = 0) -> list[Test]:
    """Test with all seeds, and Holm's correction. The family has `others` more tests, made elsewhere."""
    differences = [_difference(table, c, [row.by_seed for row in c.rows]) for c in contrasts]
    estimates = [found.estimate() for found in differences]
    corrected = significance.holm([*(estimate.p for estimate in estimates), *[1.0] * others])
    count = sum(p is not None for p in corrected)
    tests = []
    for contrast, found, estimate, p_holm in zip(contrasts, differences, estimates, corrected, strict=False):
        cause = _why_unranked(table, contrast, found) or ("zero variance" if p_holm is None else None)
        verdict = None if cause else significance.verdict(table.metric.sign * found.delta, p_holm)
        if verdict == "inconclusive" and table.margin and found.is_within(table.margin, ALPHA / count):
            # The runs that were lost may be just what tells the arms apart.
            verdict, cause = (
                (None, "lost runs") if any(row.is_lost for row in contrast.rows) else ("equivalent", None)
            )
        tests.append(Test(found, estimate.ci, estimate.p, p_holm, verdict, cause))
    return tests


def in_stages(table: Table, contrast: Contrast, rule: Rule) -> Test:
    """Replay the looks, as the scheduler does. The test is that of the last look that was taken."""
    course = rule.replay(list(map(_outcomes, contrast.rows)), lambda kept: _difference(table, contrast, kept))
    look, runs = course.look, [results for row in contrast.rows for results in row.runs]
    found = look.difference if look else _difference(table, contrast, [row.by_seed for row in contrast.rows])
    is_waiting = any(r.run.seed in rule.seeds[: course.seeds] and not _has_ended(r) for r in runs)
    cause = _why_unranked(table, contrast, found if look else None)
    if course.ending is None and (is_waiting or not look):
        cause = cause or STILL_OPEN
    elif course.ending not in _VERDICTS:
        cause = cause or course.ending
    ci = None
    if look and found.seeds and found.seeds.variance:
        ci = found.interval(look.level)
    else:
        cause = cause or "zero variance"
    verdict = None if cause else _VERDICTS[course.ending]
    return Test(found, ci, verdict=verdict, no_verdict=cause, look=look.seeds if look else None)


def _outcomes(row: Row) -> Outcomes:
    return {results.run.seed: row.counted.get(results) for results in row.runs if _has_ended(results)}


def _has_ended(results: RunResults) -> bool:
    is_damaged = any(gap.damaged and gap.cell.step == results.run.steps for gap in results.gaps)
    return results.state in LOST or (results.state == "done" and not is_damaged)


def _difference(table: Table, contrast: Contrast, arms: Sequence[BySeed]) -> Difference:
    """Return a contrast on these checkpoints of its rows. Arms that cannot be compared get no noise."""
    half = len(contrast.plus)
    if any(map(table.obstacle, contrast.plus, contrast.minus)):
        samples = [list(table.metric.each(arm.items()).values()) for arm in arms]
        return replace(difference(samples[:half], samples[half:]), seeds=None)
    return table.questions.difference(arms[:half], arms[half:]).times(contrast.factor)


def _why_unranked(table: Table, contrast: Contrast, found: Difference | None) -> str | None:
    obstacle = next(filter(None, map(table.obstacle, contrast.plus, contrast.minus)), None)
    if obstacle:
        return obstacle.code.replace("_", " ")
    if table.metric.on_training_data:
        return "not held out"
    if found and not found.seeds:
        return "one seed"
    return None if table.metric.direction else "no better direction"
