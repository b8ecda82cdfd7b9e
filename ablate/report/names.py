"""The names under which a paper shows arms, metrics and benchmarks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ablate.report.table import START_POLICY, Table
from ablate.scores.metrics import Metric
from ablate.spec.errors import suggest
from ablate.spec.names import DisplayNames


@dataclass(frozen=True)
class Names:
    """Looks up display names. What has none keeps its own name, or its short one."""

    given: DisplayNames = field(default_factory=DisplayNames)
    short: dict[str, str] = field(default_factory=dict)  # of the arms

    @classmethod
    def of(cls, given: DisplayNames | None) -> "Names":
        return cls(given or DisplayNames())

    def arm(self, name: str) -> str:
        """Return an arm's display name. A name such as `plain,model=tiny` is also looked up part by part."""
        arms = self.given.arms
        if name in arms:
            return arms[name]
        parts = name.split(",")
        if not any(part in arms for part in parts):
            return self.short.get(name, name)
        return ", ".join(arms.get(part, part) for part in parts)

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
