"""What a table or a figure in a paper shows of a study: some arms of one block, under their display names."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ablate.report.health import IN_WORDS
from ablate.report.names import Names
from ablate.report.results import grouped
from ablate.report.table import START_POLICY, Row, Table
from ablate.report.units import counted, listed
from ablate.scores.metrics import Metric, harness_metric_named
from ablate.spec.arm_names import full_name
from ablate.spec.errors import UserError, suggest
from ablate.spec.names import DisplayNames
from ablate.store.study import START


@dataclass(frozen=True)
class Excerpt:
    """Some of a table's rows. Its tests stay those of the whole table, whichever arms are left out."""

    table: Table
    order: list[str]  # arms, the start policy and the task's references
    names: Names = field(default_factory=Names)

    @classmethod
    def of(cls, table: Table, arms: Sequence[str] = (), given: DisplayNames | None = None) -> "Excerpt":
        """Return the rows that `--arms` asks for, in that order. By default it is all of them."""
        known = list(dict.fromkeys([*table.yardsticks, *(row.name for row in table.rows)]))
        names = Names.of(given, table)
        short = names.short
        arms = [START_POLICY if name == START and name not in known else name for name in arms]
        order = [full_name(name, known) for name in _one_by_one(arms, [*known, *short.values()])] or known
        for name in order:
            if name not in known:
                raise UserError(f"--arms {name}: no such arm; {suggest(name, known)}")
        first: dict[str, str] = {}
        for name in known:
            shown = names.arm(name)
            if first.setdefault(shown, name) != name:
                raise UserError(
                    f"display_names: {first[shown]} and {name} are both called {shown}; rename one"
                )
        return cls(table, order, names)

    @property
    def rows(self) -> list[Row]:
        by_name = {row.name: row for row in self.table.rows}
        return [by_name[name] for name in self.order if name in by_name]

    @property
    def scored_rows(self) -> list[Row]:
        return [row for row in self.rows if row.n]

    @property
    def metric_name(self) -> str:
        """The display name of the metric that the arms are ranked on."""
        return self.names.metric(self.table.metric)

    @property
    def baseline_name(self) -> str:
        return self.names.arm(self.table.baseline.name)

    def on_unshown(self) -> Iterator[str]:
        """Yield a caption's sentence on the arms that are left out, if there are any."""
        unshown = [self.names.arm(row.name) for row in self.table.rows if row.name not in self.order]
        if unshown:
            yield f"Not shown: {listed(unshown, most=3)}."

    def on_flags(self) -> Iterator[str]:
        """Yield a caption's sentence on the health flags of the arms that are shown, if they have any."""
        found = ((code, (row, n)) for row in self.rows for code, n in self.table.flagged_runs(row).items())
        clauses = []
        for code, counts in grouped(found).items():
            if len(counts) == len(self.rows) and all(n == len(row.runs) for row, n in counts):
                where = "every run"
            else:
                where = listed(f"{counted(n, 'run')} of {self.names.arm(row.name)}" for row, n in counts)
            clauses.append(f"{IN_WORDS[code]} in {where}")
        if clauses:
            yield f"Training showed {'; '.join(clauses)}. Every finished run still counts."

    def metrics(self, asked: Sequence[str], flag: str) -> list[Metric]:
        """Return the metrics that `flag` names, in that order. `em` also stands for `avg_em`."""
        metrics = self.table.metrics
        scored = [name for name in metrics if any(name in row.scores for row in self.table.rows)]
        found = []
        for name in _one_by_one(asked, metrics):
            metric = metrics.get(name) or metrics.get(f"avg_{name}") or harness_metric_named(name, metrics)
            if metric is None or metric.name not in scored:
                raise UserError(f"{flag} {name}: no run has this metric; {suggest(name, scored)}")
            found.append(metric)
        return list(dict.fromkeys(found))


def _one_by_one(words: Sequence[str], known: Collection[str]) -> list[str]:
    """Return the names in `a b` or `a,b`. A known name may hold commas itself."""
    names = (name for word in words for name in ([word] if word in known else word.split(",")))
    return list(dict.fromkeys(filter(None, names)))
