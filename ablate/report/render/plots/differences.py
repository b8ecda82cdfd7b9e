"""Each seed's score beside the differences from the baseline."""

from matplotlib.figure import Figure

from ablate.report.model import Table
from ablate.report.render.grid import printable
from ablate.report.render.plots.style import COLORS, GREY, INK, VERDICT_COLORS, WIDTH, wrapped


def differences(table: Table) -> Figure | None:
    rows, units = table.scored_rows, table.units
    if not rows:
        return None
    compared = any(row.vs_baseline for row in rows)
    figure = Figure(figsize=(WIDTH, min(40, 1.1 + 0.36 * len(rows))), layout="constrained")
    scores, *gaps = figure.subplots(1, 1 + compared, sharey=True, squeeze=False)[0]
    for y, row in enumerate(rows):
        sample = table.score(row).sample
        scores.plot(sample, [y] * len(sample), "o", color=COLORS[0], alpha=0.45, markeredgewidth=0)
        scores.plot(table.score(row).mean, y, "|", color=INK, markersize=14, markeredgewidth=1.6)
        comparison = row.vs_baseline
        if comparison and not table.obstacle(row, table.baseline):
            color = VERDICT_COLORS.get(comparison.verdict or "", "#57606a")
            gaps[0].plot(
                [end * units.factor for end in comparison.ci or ()],
                [y] * len(comparison.ci or ()),
                color=color,
            )
            gaps[0].plot(comparison.delta * units.factor, y, "o", color=color)
        if compared:
            label = (row.vs_baseline.verdict or "no verdict") if row.vs_baseline else "baseline"
            place = gaps[0].get_yaxis_transform()
            gaps[0].text(
                1.02, y, label, transform=place, va="center", color=VERDICT_COLORS.get(label, "#57606a")
            )
    start = table.start.get(table.metric.name)
    if start is not None:
        scores.axvline(start, color=GREY, linestyle=":")
    scores.set_yticks(range(len(rows)), [wrapped(row.name, 32) for row in rows])
    scores.set_ylim(len(rows) - 0.5, -0.5)
    scores.set_xlabel(printable(table.metric.name))
    scores.set_title("seeds and their mean" + ("; start policy dotted" if start is not None else ""))
    for axes in figure.axes:
        axes.locator_params(axis="x", nbins=6)
    for axes in gaps:
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set_xlabel(f"difference{units.label}")
        axes.set_title(wrapped(f"minus {table.baseline.name}", 44))
        axes.tick_params(left=False)
    return figure
