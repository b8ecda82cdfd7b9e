"""The names under which a paper shows arms, metrics and benchmarks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ablate.report.table import START_POLICY, Table
from ablate.scores.metrics import Metric
from ablate.spec.arm_names import short_names
from ablate.spec.errors import suggest
from ablate.spec.names import DisplayNames


@dataclass(frozen=True)
class Names:
    """Looks up display names. What has none keeps its own name, or its short one."""

    given: DisplayNames = field(default_factory=DisplayNames)
    short: dict[str, str] = field(default_factory=dict)  # of the arms

    @classmethod
    def of(cls, given: DisplayNames | None, table: Table) -> "Names":
        return cls(
            given or DisplayNames(), short_names([*table.yardsticks, *(row.name for row in table.rows)])
        )

    def arm(self, name: str) -> str:
        """Return an arm's display name. A name such as `plain,model=tiny` is also looked up part by part."""
        arms, short = self.given.arms, self.short.get(name, name)
        if name in arms or short in arms:
            return arms.get(name) or arms[short]
        parts = [
            (arms.get(part) or arms.get(brief), brief)
            for part, brief in zip(name.split(","), short.split(","), strict=True)
        ]
        return ", ".join(own or brief for own, brief in parts) if any(own for own, _ in parts) else short

    def metric(self, metric: Metric) -> str:
        """Return a metric's display name. That of `nq_em` can also be made from those of `nq` and `em`."""
        metrics = self.given.metrics
        if metric.name in metrics:
            return metrics[metric.name]
        scope = metric.name.removesuffix(f"_{metric.base}")
        if scope == metric.name or not (metric.base in metrics or scope in self.given.benchmarks):
            return metric.name
        return f"{self.benchmark(scope)} {self.score(metric.base)}"

    def score(self, name: str) -> str:
        """Return the display name of a component, or of a metric without its benchmark."""
        return self.given.metrics.get(name, name)

    def benchmark(self, name: str) -> str:
        return self.given.benchmarks.get(name, "Mean" if name == "avg" else name)

    def unused(self, tables: list[Table]) -> Iterator[str]:
        """Yield a sentence for each display name that names nothing in these tables."""
        arms = [name for table in tables for name in (*table.yardsticks, *(row.name for row in table.rows))]
        arms += self.short.values()
        metrics = [metric for table in tables for metric in table.metrics.values()]
        known = {
            "arms": [START_POLICY, *arms, *(part for name in arms for part in name.split(","))],
            "metrics": [name for metric in metrics for name in (metric.name, metric.base)],
            "benchmarks": [name for metric in metrics for name in metric.datasets],
        }
        for kind, names in self.given:
            for name in names:
                if name not in known[kind]:
                    hint = suggest(name, dict.fromkeys(known[kind]))
                    yield f"display_names.{kind} has {name}, which is not in this study; {hint}"
