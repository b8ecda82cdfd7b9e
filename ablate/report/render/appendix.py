"""The grids behind the comparison: the task's own tables, settings, health and gaps."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ablate.report.render.grid import Entry, Grid
from ablate.report.results import grouped, is_number
from ablate.report.supplements import summaries
from ablate.report.table import Table
from ablate.report.units import ABSENT, as_text
from ablate.scores.checkpoints import Checkpoint

MOST_ROWS = 500
Rows = list[dict[str, Any]]


def appendix_grids(table: Table) -> list[Grid]:
    return [*_task_grids(table), *_differences(table), *_health(table), *_missing(table)]


def _task_grids(table: Table) -> Iterator[Grid]:
    for dataset in table.block.datasets:
        found = {name: _tables(checkpoints, dataset) for name, checkpoints in table.policies.items()}
        for title in dict.fromkeys(title for tables in found.values() for title in tables):
            merged = {name: _over_seeds(tables[title]) for name, tables in found.items() if title in tables}
            first = next(iter(merged.values()))
            if len(merged) > 1 and all(rows == first for rows in merged.values()):
                merged = {"all": first}  # a table of the data, which no policy changes
            columns = list(dict.fromkeys(key for rows in merged.values() for row in rows for key in row))
            lines = [
                [name, *(_text(row.get(column)) for column in columns)]
                for name, rows in merged.items()
                for row in rows
            ]
            numeric = {key for rows in merged.values() for row in rows for key in row if is_number(row[key])}
            align = "l" + "".join("r" if column in numeric else "l" for column in columns)
            where = f" on {dataset}" if len(table.block.datasets) > 1 else ""
            if lines:
                yield _capped(f"{title}{where}, mean over seeds", ["arm", *columns], lines, align)


def _tables(checkpoints: list[Checkpoint], dataset: str) -> dict[str, list[Rows]]:
    return grouped(item for summary in summaries(checkpoints, dataset) for item in summary.tables.items())


def _over_seeds(seeds: list[Rows]) -> Rows:
    """Average the numbers of rows whose first cell and text agree."""
    groups: dict[str, Rows] = {}
    for rows in seeds:
        for row in rows:
            labels = [value for i, value in enumerate(row.values()) if i == 0 or isinstance(value, str)]
            groups.setdefault(json.dumps(labels), []).append(row)
    return [{key: _mean([row.get(key) for row in group]) for key in group[0]} for group in groups.values()]


def _mean(values: list[Any]) -> Any:
    numbers = [value for value in values if is_number(value)]
    return fmean(numbers) if len(set(numbers)) > 1 else next((v for v in values if v is not None), None)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return ABSENT if value is None else as_text(value)


def _differences(table: Table) -> Iterator[Grid]:
    def entry(values: dict[str, str], arm: str) -> Entry:
        return Entry(_short(values[arm]), style="muted" if values[arm] == values.get(baseline) else "")

    baseline, differences = table.baseline.name, table.differences
    if differences:
        arms = [row.name for row in table.rows if row.arm.setup]
        rows = [[Entry(arm), *(entry(values, arm) for values in differences.values())] for arm in arms]
        yield Grid("What differs between the arms", ["arm", *differences], rows, "l" * (len(differences) + 1))


def _short(value: str) -> str:
    """Round a long number, such as a weight of a third."""
    try:
        return f"{float(value):.6g}" if "." in value and len(value) > 12 else value
    except ValueError:
        return value


def _health(table: Table) -> Iterator[Grid]:
    rows = []
    for results, flags in table.flags.items():
        label = results.run.label
        if results.state != "done":
            rows.append([label, results.state, "", results.error or ""])
        rows += [[label, flag.code, str(flag.step), flag.message] for flag in flags]
    if rows:
        yield _capped("Run health", ["run", "flag", "from step", "what happened"], rows, "llrl")


def _missing(table: Table) -> Iterator[Grid]:
    rows = [[m.run, str(m.step), m.dataset, m.reason, m.path] for m in table.coverage.missing]
    if rows:
        yield _capped("Missing cells", ["run", "step", "benchmark", "why", "folder"], rows, "lrlll")


def _capped(title: str, header: list[str], rows: list[list[str]], align: str) -> Grid:
    cut = f" (the first {MOST_ROWS} of {len(rows):,} rows)" if len(rows) > MOST_ROWS else ""
    return Grid(title + cut, header, [list(map(Entry, row)) for row in rows[:MOST_ROWS]], align)
