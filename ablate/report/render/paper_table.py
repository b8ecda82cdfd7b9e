"""The one table that `ablate table` prints, as a grid with its caption, and as records for a CSV."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ablate.report.contrasts import Test
from ablate.report.excerpt import Excerpt
from ablate.report.groups import FEW_QUESTIONS, FEWEST_QUESTIONS, Group, Split
from ablate.report.render.grid import HEADING, Entry, Grid
from ablate.report.render.layout import BLANK, caption, mean_and_sd, remarks, steps_note
from ablate.report.table import START_POLICY, Comparison, Row, Scores, Table
from ablate.report.units import ABSENT, Units, counted, p_value
from ablate.scores.metrics import Metric

FLAGGED = "†"

Result = Comparison | Test  # of an arm against the baseline: on all questions, or on a group of them


@dataclass(frozen=True)
class PaperTable:
    excerpt: Excerpt
    metrics: list[Metric]
    split: Split | None = None

    @property
    def table(self) -> Table:
        return self.excerpt.table

    @cached_property
    def has_tests(self) -> bool:
        """Whether it shows Δ and verdicts. They stand beside the metric that the arms are ranked on."""
        return self.table.metric in self.metrics and any(row.vs_baseline for row in self.excerpt.rows)

    @cached_property
    def _formats(self) -> dict[Metric, tuple[Units, list[Row]]]:
        """Each metric's units, and the arms that are best on it."""
        return {metric: (self.table.units_of(metric), self.table.best(metric)) for metric in self.metrics}

    @cached_property
    def _common_n(self) -> int | None:
        counts = {row.n for row in self.excerpt.rows}
        return counts.pop() if len(counts) == 1 else None

    def grid(self) -> Grid:
        header, align, tied = ["Arm"], "l", frozenset[int]()
        if self._common_n is None:
            header, align = [*header, "n"], align + "r"
        for metric in self.metrics:
            header, align = [*header, self.excerpt.names.metric(metric)], align + "r"
            if metric == self.table.metric and self.has_tests:
                tied = frozenset([len(header), len(header) + 1])
                header, align = [*header, f"Δ{self.table.units.label}", "Verdict"], align + "rl"
        rows = []
        for group in self._groups():
            if group:
                rows.append([Entry(self._heading(group), style=HEADING), *[BLANK] * (len(header) - 1)])
            rows += [self._line(name, row, group) for name, row in self._lines(group)]
        return Grid("", header, rows, align, tied)

    def caption(self) -> str:
        """Say what the numbers are, and what the tests allow for."""
        excerpt, table = self.excerpt, self.table
        sentences = [caption(table, excerpt.names, self.metrics, self._common_n, self.has_tests)]
        if self.has_tests and len(self.metrics) > 1:
            sentences.append(f"Δ and the verdict are on {excerpt.metric_name}.")
        if self.has_tests and table.units.rate:
            sentences.append("Δ is in percentage points (pp).")
        start = excerpt.names.arm(START_POLICY)
        if start != START_POLICY and START_POLICY in excerpt.order:
            sentences.append(f"{start} is the model before reinforcement learning.")
        if any(entry.style == "best" for row in self.grid().rows for entry in row):
            sentences.append(
                "In each column, the best arm is bold." if len(self.metrics) > 1 else "The best arm is bold."
            )
        if self.split and len(table.metric.datasets) > 1:
            sentences.append(f"The questions of the benchmarks are pooled, and split by {self.split.column}.")
        elif self.split:
            sentences.append(f"The questions are split by {self.split.column}.")
        if self.has_tests:
            sentences += self._on_the_tests()
        flags = (f"{FLAGGED} {sentence}" for sentence in excerpt.on_flags())
        return " ".join([*sentences, *excerpt.on_unshown(), *flags])

    def records(self) -> list[dict[str, Any]]:
        """Return a record for each line, with numbers at full precision."""
        return [
            self._record(name, row, group) for group in self._groups() for name, row in self._lines(group)
        ]

    def _groups(self) -> list[Group | None]:
        return [*self.split.groups] if self.split else [None]

    def _heading(self, group: Group) -> str:
        assert self.split
        value = f"no {self.split.column}" if group.value is None else f"{self.split.column}: {group.value}"
        return f"{value} ({counted(group.questions, 'question')})"

    def _lines(self, group: Group | None) -> Iterator[tuple[str, Row | None]]:
        """Yield the name of each line with its arm. The start policy and the references are no arms."""
        rows = {row.name: row for row in self.table.rows}
        for name in self.excerpt.order:
            if name in rows or any(metric.name in self._yardstick(name, group) for metric in self.metrics):
                yield name, rows.get(name)

    def _yardstick(self, name: str, group: Group | None) -> dict[str, float]:
        if group is None:
            return self.table.yardsticks[name]
        return group.start if name == START_POLICY else {}  # a reference has no score for each question

    def _scores(self, row: Row, group: Group | None) -> dict[str, Scores]:
        return group.scores.get(row.name, {}) if group else row.scores

    def _result(self, row: Row, group: Group | None) -> Result | None:
        if group is None or self.table.obstacle(row, self.table.baseline):
            return row.vs_baseline
        return group.tests.get(row.name)

    def _delta(self, row: Row, result: Result | None) -> float | None:
        if result is None or self.table.obstacle(row, self.table.baseline):
            return None
        return result.difference.delta if isinstance(result, Test) else result.delta

    def _line(self, name: str, row: Row | None, group: Group | None) -> list[Entry]:
        table, names = self.table, self.excerpt.names
        mark = FLAGGED if row and table.flagged_runs(row) else ""
        note = remarks(table, row, names, in_full=True, with_flags=False) if row else ""
        line = [Entry(names.arm(name) + mark, note)]
        if self._common_n is None:
            line.append(Entry(str(row.n)) if row else BLANK)
        for metric in self.metrics:
            units, best = self._formats[metric]
            if row is None:
                score = self._yardstick(name, group).get(metric.name)
                line.append(Entry(ABSENT if score is None else units.score(score)))
            else:
                is_best = group is None and row in best
                entry = mean_and_sd(self._scores(row, group).get(metric.name), units, row.n, is_best)
                if metric == self.metrics[0]:
                    entry = replace(entry, note=", ".join(filter(None, [entry.note, steps_note(table, row)])))
                line.append(entry)
            if metric == table.metric and self.has_tests:
                line += self._comparison(row, group) if row else [BLANK, BLANK]
        return line

    def _comparison(self, row: Row, group: Group | None) -> list[Entry]:
        table, result = self.table, self._result(row, group)
        if row is table.baseline:
            return [BLANK, Entry("baseline")]
        if result is None:
            return [BLANK, Entry("none", "lost runs" if table.has_only_lost_runs(row) else "no score")]
        delta, gap = self._delta(row, result), BLANK
        if delta is not None:
            gap = Entry(table.units.delta(delta), table.units.interval(result.ci) if result.ci else "")
        if not result.verdict:
            return [gap, Entry("none", result.no_verdict or "")]
        p = p_value(result.p_holm)
        note = "" if result.p_holm is None else f"p{p}" if p.startswith("<") else f"p={p}"
        return [gap, Entry(result.verdict, note)]

    def _on_the_tests(self) -> Iterator[str]:
        table = self.table
        results = [self._result(row, group) for group in self._groups() for row in table.rows]
        tested = [result for result in results if result and result.ci]
        if any(result.p_holm is not None for result in tested):
            yield "Brackets give 95% intervals, which are not corrected."
            count = self.split.comparisons if self.split else len(tested)
            if count > 1:
                family = "all arms and groups" if self.split else "the study"
                yield f"p is corrected for the {count} comparisons of {family} (Holm)."
        elif tested and self.split:
            yield f"Brackets give intervals that also allow for all groups ({len(tested)} comparisons)."
        elif tested:
            yield "Brackets give the intervals."
        if any(result and result.no_verdict == FEW_QUESTIONS for result in results):
            yield f"A group with fewer than {FEWEST_QUESTIONS} questions is not tested."
        if self.split and tested:
            yield "Different verdicts in two groups do not show that the groups differ."

    def _record(self, name: str, row: Row | None, group: Group | None) -> dict[str, Any]:
        table, names = self.table, self.excerpt.names
        record: dict[str, Any] = {"group": group.value, "questions": group.questions} if group else {}
        record |= {"arm": names.arm(name), "n": row.n if row else None}
        for metric in self.metrics:
            scores = self._scores(row, group).get(metric.name) if row else None
            mean = (scores and scores.mean) if row else self._yardstick(name, group).get(metric.name)
            record |= {
                f"{names.metric(metric)}_mean": mean,
                f"{names.metric(metric)}_sd": scores and scores.sd,
            }
            if metric == table.metric and self.has_tests:
                result = self._result(row, group) if row else None
                low, high = result.ci if result and result.ci else (None, None)
                record |= {"delta": self._delta(row, result) if row else None, "ci_low": low, "ci_high": high}
                for key in ("p", "p_holm", "verdict", "no_verdict"):
                    record[key] = getattr(result, key) if result else None
        notes = [remarks(table, row, names, in_full=True), steps_note(table, row)] if row else []
        return record | {"notes": ", ".join(filter(None, notes))}
