"""Scores, rewards and components over the steps of training."""

import math
from itertools import cycle
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ablate.report.model import Row, Table
from ablate.report.render.grid import printable
from ablate.report.render.plots.style import COLORS, GREY, INK, WIDTH, wrapped
from ablate.report.results import RunResults, series

Curve = dict[int, float]

MOST_POINTS = 25
MOST_PANELS = 24
_TRAINING = {
    "frac_reward_zero_std": "groups without reward variance",
    "completions/mean_length": "completion length (tokens)",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "gradient norm",
}


def learning_curves(table: Table) -> Figure | None:
    curves = {results: table.metric.curve(results.history) for results in table.runs}
    if all(len(curve) < 2 for curve in curves.values()):
        return None
    parents = {results: parent for results in table.runs if (parent := _parent(table, results))}
    for results, parent in parents.items():  # a fork stands after its parent
        assert results.run.fork
        past = {step: score for step, score in curves[parent].items() if step <= results.run.fork.step}
        curves[results] = dict(sorted((past | curves[results]).items()))
    figure, panels = _seed_panels(table, curves, table.metric.name, share_y=True)
    if len({e.cell.limit for results in table.runs for e in results.evaluations}) > 1:
        figure.supxlabel(f"{figure.get_supxlabel()}; some checkpoints are scored on a subsample")
    horizon = table.selection.horizon
    for row, axes in panels.items():
        if horizon is not None and any(step > horizon for curve in curves.values() for step in curve):
            axes.axvline(horizon, color=GREY, linestyle="--", linewidth=0.9)
            axes.annotate(
                " horizon", (horizon, 0.01), xycoords=("data", "axes fraction"), color=GREY, va="bottom"
            )
        for results in row.runs:
            if parent := parents.get(results):
                _draw_parent(axes, results, curves[parent])
            for flag in table.flags[results]:
                if flag.code == "collapse" and flag.step in curves[results]:
                    axes.plot(flag.step, curves[results][flag.step], "x", color=INK, markersize=7)
    if any(line.get_marker() == "x" for axes in panels.values() for line in axes.lines):
        figure.legend(
            [Line2D([], [], marker="x", color=INK, linestyle="")], ["collapse"], loc="outside upper left"
        )
    return figure


def rewards(table: Table) -> Figure | None:
    curves = {results: _thinned(dict(series(results.training, "reward_mean"))) for results in table.runs}
    return _seed_panels(table, curves, "training reward", share_y=False)[0] if any(curves.values()) else None


def components(table: Table) -> Figure | None:
    logged = dict.fromkeys(key for results in table.runs for record in results.training for key in record)
    titles = {key: key.split("/", 1)[1].removesuffix("/mean") for key in logged if _is_component(key)}
    titles |= {key: title for key, title in _TRAINING.items() if key in logged}
    rows = table.rows[:MOST_PANELS]
    means = {key: [_thinned(_mean_curve(row, key)) for row in rows] for key in list(titles)[:MOST_PANELS]}
    means = {key: curves for key, curves in means.items() if any(curves)}
    if not means:
        return None
    figure, grid = _grid(len(means), share_y=False)
    styles = [(color, dash) for dash in ("-", "--", ":") for color in COLORS]
    for (key, curves), axes in zip(means.items(), grid, strict=True):
        axes.set_title(wrapped(titles[key], 32))
        for curve, (color, dash) in zip(curves, styles, strict=False):
            axes.plot(list(curve), list(curve.values()), dash, color=color, linewidth=1.1)
    _legend(figure, list(grid[0].lines), [row.name for row in rows])
    _note_cut(figure, table)
    return figure


def _parent(table: Table, results: RunResults) -> RunResults | None:
    fork = results.run.fork
    return next((other for other in table.runs if other.run.id == fork.run), None) if fork else None


def _draw_parent(axes: Axes, results: RunResults, curve: Curve) -> None:
    fork = results.run.fork
    assert fork
    (line,) = axes.plot(list(curve), list(curve.values()), color=GREY, linewidth=1.1, zorder=1)
    axes.axvline(fork.step, color=GREY, linestyle=":", linewidth=0.9)
    axes.legend([line], [wrapped(f"{fork.arm}, forked at step {fork.step}", 32)], loc="best")


def _seed_panels(
    table: Table, curves: dict[RunResults, Curve], label: str, share_y: bool
) -> tuple[Figure, dict[Row, Axes]]:
    """A panel for each arm, with a line for each seed."""
    rows = [row for row in table.rows if any(curves[results] for results in row.runs)][:MOST_PANELS]
    figure, grid = _grid(len(rows), share_y)
    colors = dict(zip(sorted({results.run.seed for results in table.runs}), cycle(COLORS)))
    for row, axes in zip(rows, grid, strict=True):
        axes.set_title(wrapped(row.name, 32))
        for results in row.runs:
            curve, dash = curves[results], "-" if results.state == "done" else ":"
            marker = "o" if len(curve) <= 40 else ""
            color = colors[results.run.seed]
            axes.plot(
                list(curve),
                list(curve.values()),
                dash,
                color=color,
                marker=marker,
                markersize=2.5,
                linewidth=1.1,
            )
    keys = {
        f"seed {seed}": Line2D([], [], color=c)
        for seed, c in colors.items()
        if 1 < len(colors) <= len(COLORS)
    }
    if any(results.state != "done" and curves[results] for results in table.runs):
        keys["did not finish"] = Line2D([], [], color=INK, linestyle=":")
    _legend(figure, list(keys.values()), list(keys))
    figure.supylabel(printable(label))
    _note_cut(figure, table)
    return figure, dict(zip(rows, grid, strict=True))


def _grid(count: int, share_y: bool) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    lines = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, 1.2 + 2.0 * lines), layout="constrained")
    grid: list[Axes] = []
    for index in range(count):
        axes = figure.add_subplot(
            lines,
            columns,
            index + 1,
            sharey=grid[0] if grid and share_y else None,
            sharex=grid[0] if grid and share_y else None,
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        grid.append(axes)
    figure.supxlabel("step")
    return figure, grid


def _legend(figure: Figure, lines: list[Line2D], labels: list[str]) -> None:
    if labels:
        columns = max(1, 120 // (8 + min(60, max(map(len, labels)))))
        figure.legend(
            lines, [wrapped(label, 60) for label in labels], loc="outside upper right", ncols=columns
        )


def _note_cut(figure: Figure, table: Table) -> None:
    if len(table.rows) > MOST_PANELS:
        figure.supxlabel(f"step (the first {MOST_PANELS} of {len(table.rows)} arms)")


def _is_component(key: str) -> bool:
    return key.startswith("rewards/") and key.endswith("/mean")


def _mean_curve(row: Row, key: str) -> Curve:
    """Over the steps that all seeds reached, since a seed that drops out would move the mean."""
    seeds = [curve for results in row.runs if (curve := dict(series(results.training, key)))]
    return {
        step: fmean(c[step] for c in seeds)
        for step in (seeds[0] if seeds else ())
        if all(step in c for c in seeds)
    }


def _thinned(curve: Curve) -> Curve:
    """Means of neighbouring steps: single steps are too noisy to show a trend."""
    steps, size = list(curve), math.ceil(len(curve) / MOST_POINTS) or 1
    groups = (steps[index : index + size] for index in range(0, len(steps), size))
    return {group[-1]: fmean(curve[step] for step in group) for group in groups}
