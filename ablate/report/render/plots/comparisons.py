"""Plots of the compared checkpoints: scores, differences, a trade-off, and the task's own charts."""

from itertools import cycle
from statistics import median_low
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ablate.report.render.decision import stopping_rule
from ablate.report.render.plots.canvas import (
    COLORS,
    GREY,
    INK,
    MOST_STYLES,
    SLATE,
    START_STYLE,
    Canvas,
    Drawing,
    Record,
    some_markers,
    wrapped,
)
from ablate.report.supplements import MergedChart
from ablate.report.table import START_POLICY, Comparison, Row
from ablate.scores.metrics import Metric
from ablate.store.cells import Point

# Blue and red stay apart for the colour-blind. The verdict is also written out, and shown by the marker.
_VERDICT_COLORS = {"better": "#004488", "worse": "#bb5566"}
_DECIDED = ("better", "worse", "equivalent")
_FAR_WIDER = 8  # times the usual interval; the axis leaves such a one out, since it would flatten the others


def scores(canvas: Canvas) -> Drawing | None:
    """Draw each seed's score, and each arm's mean."""
    rows = canvas.excerpt.scored_rows
    if not rows:
        return None
    figure, (axes,) = _row_by_row(canvas, rows, panels=1)
    _draw_scores(canvas, axes, rows)
    return Drawing(figure, [_score_record(canvas, row) for row in rows], _on_scores(canvas))


def differences(canvas: Canvas) -> Drawing | None:
    """Draw each arm's difference from the baseline. Where there is room, the scores stand beside it."""
    table, rows = canvas.table, canvas.excerpt.scored_rows
    if not any(row.vs_baseline for row in rows):
        return scores(canvas)
    figure, panels = _row_by_row(canvas, rows, panels=1 if canvas.is_narrow else 2)
    _draw_differences(canvas, panels[-1], rows)
    caption = _on_differences(canvas)
    if _cut_far_wider(canvas, panels[-1], rows):
        caption += " An arrow marks an interval that goes on beyond the axis."
    if len(panels) == 2:
        _draw_scores(canvas, panels[0], rows)
        panels[1].tick_params(left=False)
        caption = f"Left: {_on_scores(canvas)} Right: {caption}"
    if not canvas.inches:  # the page has one caption for all studies
        has_start = table.metric.name in table.start
        panels[0].set_title("seeds and their mean" + ("; start policy dotted" if has_start else ""))
        shaded = "; margin shaded" if table.margin else ""
        panels[1].set_title(wrapped(f"minus {canvas.excerpt.baseline_name}{shaded}", 44))
    records = [_score_record(canvas, row) | _difference_record(canvas, row) for row in rows]
    return Drawing(figure, records, caption)


def tradeoff(canvas: Canvas, other: Metric) -> Drawing | None:
    """Draw the main metric against another, such as the length of the completions."""
    table, names = canvas.table, canvas.excerpt.names
    metrics = {"x": other, "y": table.metric}
    rows = [row for row in canvas.excerpt.scored_rows if other.name in row.scores]
    if not rows:
        return None
    figure = canvas.figure(min(3.2, 0.72 * canvas.width))
    axes = figure.add_subplot()
    entries: list[tuple[Artist, str]] = []
    records: list[Record] = []
    thin_markers = cycle("1+x234")
    for name, found in table.yardsticks.items():
        if name in canvas.excerpt.order and all(metric.name in found for metric in metrics.values()):
            x, y = (found[metric.name] for metric in metrics.values())
            style = START_STYLE if name == START_POLICY else {"color": SLATE, "marker": next(thin_markers)}
            entries.append(
                (axes.plot(x, y, linestyle="", markersize=6, zorder=4, **style)[0], canvas.name(name))
            )
            records.append({"arm": canvas.name(name), "n": None, "x": x, "x_sd": None, "y": y, "y_sd": None})
    for row in rows:
        across, up = row.scores[other.name], table.score(row)
        style = canvas.style(row) | {"linestyle": ""}
        axes.errorbar(
            across.mean, up.mean, up.sd, across.sd, fmt="none", ecolor=style["color"], elinewidth=0.6
        )
        (point,) = axes.plot(across.mean, up.mean, markersize=4.5, zorder=3, **style)
        entries.append((point, canvas.name(row.name)))
        numbers = {"x": across.mean, "x_sd": across.sd, "y": up.mean, "y_sd": up.sd}
        records.append({"arm": canvas.name(row.name), "n": row.n, **numbers})
    axes.set_xlabel(wrapped(names.metric(other), canvas.characters(0.8)))
    axes.set_ylabel(wrapped(canvas.excerpt.metric_name, 32))
    axes.locator_params(nbins=5)
    canvas.add_legend(figure, entries)
    labels = {f"{axis}_metric": names.metric(metric) for axis, metric in metrics.items()}
    what = f"{canvas.excerpt.metric_name} against {names.metric(other)} {table.checkpoint_in_words}".strip()
    bars = " Bars show ± 1 SD." if any(row.n > 1 for row in rows) else ""
    return Drawing(figure, [record | labels for record in records], f"{what}: means over seeds.{bars}")


def task_chart(canvas: Canvas, chart: MergedChart) -> Drawing:
    """Draw a chart that the task has stored with its evaluations."""
    rows = {row.name: row for row in canvas.excerpt.rows}
    shown = [name for name in canvas.excerpt.order if name in chart.policies]
    figure = canvas.figure(min(4.0, 0.72 * canvas.width))
    axes = figure.add_subplot()
    lines: list[tuple[Artist, str]] = []
    records: list[Record] = []

    def draw(name: str, points: list[Point], **style: Any) -> None:
        lines.append((_line(axes, points, **style), name))
        records.extend({"line": name, "x": x, "y": y} for x, y in points)

    dashes = cycle([("--", "1"), (":", "+"), ("-.", "x")])
    for (name, points), (dash, marker) in zip(chart.references.items(), dashes, strict=False):
        draw(canvas.name(name), points, color=GREY, linestyle=dash, marker=marker, markersize=5, linewidth=1)
    for number, name in enumerate(shown[:MOST_STYLES]):
        style, points = canvas.style(rows[name]) if name in rows else START_STYLE, chart.policies[name]
        if len(points) == 1:
            for seed in chart.seeds[name]:
                _line(axes, seed, markersize=4 * canvas.scale, alpha=0.35, **style)
        size = (8 if len(points) == 1 else 4) * canvas.scale
        draw(canvas.name(name), points, markersize=size, markevery=some_markers(len(points), number), **style)
    drawn = [*chart.references.values(), *chart.policies.values()]
    whole = all(x.is_integer() for points in drawn if len(points) > 1 for x, _ in points)
    ticks = 5 if canvas.is_narrow else 10
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=whole, steps=[1, 2, 5, 10]))
    cut = f" (the first {MOST_STYLES} policies)" if len(shown) > MOST_STYLES else ""
    axes.set(xlabel=wrapped(chart.x + cut, canvas.characters(0.8)), ylabel=wrapped(chart.y, 36))
    canvas.add_legend(figure, lines)
    where = (
        f" on {canvas.excerpt.names.benchmark(chart.dataset)}" if len(canvas.table.block.datasets) > 1 else ""
    )
    return Drawing(figure, records, f"{chart.title}{where}: means over seeds.")


def _line(axes: Axes, points: list[Point], **style: Any) -> Line2D:
    style |= {"linestyle": ""} if len(points) == 1 else {}
    return axes.plot([x for x, _ in points], [y for _, y in points], **style)[0]


def _row_by_row(canvas: Canvas, rows: list[Row], panels: int) -> tuple[Figure, list[Axes]]:
    """Return panels side by side, with a line for each arm."""
    labels = [wrapped(canvas.name(row.name), min(32, canvas.characters(0.33))) for row in rows]
    tallest = max(label.count("\n") + 1 for label in labels)
    height = 0.5 + len(rows) * (0.08 + 0.11 * tallest) if canvas.inches else min(40, 1.1 + 0.36 * len(rows))
    figure = canvas.figure(height)
    found = list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])
    found[0].set_yticks(range(len(rows)), labels)
    found[0].set_ylim(len(rows) - 0.5, -0.5)
    for axes in found:
        axes.locator_params(axis="x", nbins=5 if canvas.inches else 6, min_n_ticks=3)
    return figure, found


def _draw_scores(canvas: Canvas, axes: Axes, rows: list[Row]) -> None:
    table = canvas.table
    for y, row in enumerate(rows):
        sample = table.score(row).sample
        axes.plot(sample, [y] * len(sample), "o", color=COLORS[0], alpha=0.45, mew=0, ms=6 * canvas.scale)
        axes.plot(table.score(row).mean, y, "|", color=INK, markersize=14 * canvas.scale, markeredgewidth=1.4)
    if table.metric.name in table.start:
        axes.axvline(table.start[table.metric.name], color=SLATE, linestyle=":", linewidth=1)
    axes.set_xlabel(wrapped(canvas.excerpt.metric_name, min(48, canvas.characters(0.5))))


def _draw_differences(canvas: Canvas, axes: Axes, rows: list[Row]) -> None:
    table, units = canvas.table, canvas.table.units
    for y, row in enumerate(rows):
        verdict = row.vs_baseline and row.vs_baseline.verdict
        color, comparison = _VERDICT_COLORS.get(verdict or "", SLATE), _comparable(canvas, row)
        if comparison:
            ends = [end * units.factor for end in comparison.ci or ()]
            axes.plot(ends, [y] * len(ends), color=color, linewidth=1.5 * canvas.scale)
            fill = color if verdict in _DECIDED else "white"
            axes.plot(comparison.delta * units.factor, y, "o", color=color, mfc=fill, ms=6 * canvas.scale)
        label = "baseline" if row is table.baseline else verdict or "no verdict"
        axes.text(1.02, y, label, transform=axes.get_yaxis_transform(), va="center", color=color)
    axes.axvline(0, color=INK, linewidth=0.8, zorder=1)
    if table.margin:
        edge = table.margin * units.factor
        axes.axvspan(-edge, edge, color=GREY, alpha=0.2, linewidth=0)
    axes.set_xlabel(wrapped(f"Δ {canvas.excerpt.metric_name}{units.label}", min(48, canvas.characters(0.5))))


def _cut_far_wider(canvas: Canvas, axes: Axes, rows: list[Row]) -> bool:
    """Fit the axis to all but the far wider intervals, and end those in arrows. Return if there are any."""
    factor, margin = canvas.table.units.factor, canvas.table.margin or 0
    compared = {y: found for y, row in enumerate(rows) if (found := _comparable(canvas, row))}
    intervals = {y: found.ci for y, found in compared.items() if found.ci}
    usual = median_low([high - low for low, high in intervals.values()] or [0])
    far = {y: (low, high) for y, (low, high) in intervals.items() if high - low > _FAR_WIDER * usual}
    shown = [-margin, margin, *(found.delta for found in compared.values())]
    shown += [end for y, ends in intervals.items() if y not in far for end in ends]
    room = 0.08 * (max(shown) - min(shown))
    left, right = min(shown) - room, max(shown) + room
    arrows = [(left, y, "<") for y, (low, _) in far.items() if low < left]
    arrows += [(right, y, ">") for y, (_, high) in far.items() if high > right]
    for x, y, arrow in arrows:
        axes.plot(x * factor, y, arrow, color=SLATE, markersize=5 * canvas.scale, clip_on=False)
    if arrows:
        axes.set_xlim(left * factor, right * factor)
    return bool(arrows)


def _comparable(canvas: Canvas, row: Row) -> Comparison | None:
    return None if canvas.table.obstacle(row, canvas.table.baseline) else row.vs_baseline


def _score_record(canvas: Canvas, row: Row) -> Record:
    found, start = canvas.table.score(row), canvas.table.start.get(canvas.table.metric.name)
    record = {"arm": canvas.name(row.name), "metric": canvas.excerpt.metric_name, "n": row.n}
    seeds = {f"seed_{seed}": score for seed, score in found.values.items()}
    return record | {"mean": found.mean, "sd": found.sd, "start": start} | seeds


def _difference_record(canvas: Canvas, row: Row) -> Record:
    comparison = _comparable(canvas, row)
    if comparison is None:
        return {}
    low, high = comparison.ci or (None, None)
    numbers = {"delta": comparison.delta, "ci_low": low, "ci_high": high}
    return numbers | {"p_holm": comparison.p_holm, "verdict": comparison.verdict}


def _on_scores(canvas: Canvas) -> str:
    table = canvas.table
    start = " The dotted line is the start policy." if table.metric.name in table.start else ""
    what = f"{canvas.excerpt.metric_name} {table.checkpoint_in_words}".strip()
    return f"{what}. A dot is one seed, and a bar is the mean.{start}"


def _on_differences(canvas: Canvas) -> str:
    table, excerpt = canvas.table, canvas.excerpt
    what = f"{excerpt.metric_name} of each arm minus {excerpt.baseline_name} {table.checkpoint_in_words}"
    tests = sum(bool(row.vs_baseline and row.vs_baseline.p_holm is not None) for row in table.rows)
    text = f"{what.strip()}."
    if tests and not table.rule:
        text += " Lines are 95% intervals."
    if tests > 1:
        text += f" The verdicts are corrected for {tests} comparisons (Holm), and the intervals are not."
    return text + stopping_rule(table) + (" The band is ± the margin." if table.margin else "")
