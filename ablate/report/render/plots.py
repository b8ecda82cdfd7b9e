"""The plots. This module imports matplotlib, which takes a while."""

import io
import math
import warnings
from dataclasses import dataclass
from itertools import cycle, product
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ablate.report.render.grid import folded, printable
from ablate.report.results import RunResults, series
from ablate.report.supplements import MergedChart
from ablate.report.table import START_POLICY, Row, Table
from ablate.store.cells import Point

Curve = dict[int, float]

WIDTH = 10  # inches
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
COLORS = ["#332288", "#cc6677", "#117733", "#ddaa33", "#66aadd", "#882255", "#44aa99", "#999933", "#aa4499"]
INK, SLATE, GREY = "#1f2328", "#57606a", "#8c959f"
VERDICT_COLORS = {"better": "#1a7f37", "worse": "#cf222e"}
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
    "figure.labelsize": 9,
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "ablate",
}
MOST_POINTS = 25
MOST_PANELS = 24
MOST_POLICIES = 27
_TRAINING = {
    "frac_reward_zero_std": "groups without reward variance",
    "completions/mean_length": "completion length (tokens)",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "gradient norm",
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    png: bytes
    svg: bytes


def plots(table: Table) -> list[Plot]:
    """Draw those plots for which the table has data."""
    drawings = {
        differences: "Each seed's score, and differences from the baseline with 95% intervals",
        learning_curves: "Held-out score at every checkpoint, for every seed",
        rewards: "Training reward for every seed, smoothed in long runs. Each arm has its own scale",
        components: "Reward components and training statistics: means over seeds, smoothed in long runs",
    }
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps such text as text
        figures = ((draw.__name__, title, draw(table)) for draw, title in drawings.items())
        own = [_saved(name, title, figure) for name, title, figure in figures if figure]
        return [*own[:1], *(_of_task(table, chart) for chart in table.charts), *own[1:]]


def _of_task(table: Table, chart: MergedChart) -> Plot:
    if len(table.block.datasets) == 1:
        return _saved(f"task_{chart.name}", chart.title, task_chart(chart))
    return _saved(f"task_{chart.name}_{chart.dataset}", f"{chart.title} ({chart.dataset})", task_chart(chart))


def _saved(name: str, title: str, figure: Figure) -> Plot:
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # it is laid out now, and doing so again takes as long as drawing
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(name, title, png.getvalue(), svg.getvalue())


def differences(table: Table) -> Figure | None:
    rows, units = table.scored_rows, table.units
    if not rows:
        return None
    compared = any(row.vs_baseline for row in rows)
    figure = Figure(figsize=(WIDTH, min(40, 1.1 + 0.36 * len(rows))), layout="constrained")
    scores, *gaps = figure.subplots(1, 2 if compared else 1, sharey=True, squeeze=False)[0]
    for y, row in enumerate(rows):
        sample = table.score(row).sample
        scores.plot(sample, [y] * len(sample), "o", color=COLORS[0], alpha=0.45, markeredgewidth=0)
        scores.plot(table.score(row).mean, y, "|", color=INK, markersize=14, markeredgewidth=1.6)
        comparison = row.vs_baseline
        if comparison and not table.obstacle(row, table.baseline):
            color = VERDICT_COLORS.get(comparison.verdict or "", SLATE)
            ends = [end * units.factor for end in comparison.ci or ()]
            gaps[0].plot(ends, [y] * len(ends), color=color)
            gaps[0].plot(comparison.delta * units.factor, y, "o", color=color)
        if compared:
            label = (row.vs_baseline.verdict or "no verdict") if row.vs_baseline else "baseline"
            place = gaps[0].get_yaxis_transform()
            gaps[0].text(1.02, y, label, transform=place, va="center", color=VERDICT_COLORS.get(label, SLATE))
    start = table.start.get(table.metric.name)
    if start is not None:
        scores.axvline(start, color=GREY, linestyle=":")
    scores.set_yticks(range(len(rows)), [_wrapped(row.name, 32) for row in rows])
    scores.set_ylim(len(rows) - 0.5, -0.5)
    scores.set_xlabel(printable(table.metric.name))
    scores.set_title("seeds and their mean" + ("; start policy dotted" if start is not None else ""))
    for axes in figure.axes:
        axes.locator_params(axis="x", nbins=6)
    for axes in gaps:
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set_xlabel(f"difference{units.label}")
        if table.margin:
            edge = table.margin * units.factor
            axes.axvspan(-edge, edge, color=GREY, alpha=0.15, linewidth=0)
        axes.set_title(
            _wrapped(f"minus {table.baseline.name}{'; margin shaded' if table.margin else ''}", 44)
        )
        axes.tick_params(left=False)
    return figure


def task_chart(chart: MergedChart) -> Figure:
    policies = list(chart.policies)[:MOST_POLICIES]
    entries = len(policies) + len(chart.references)
    figure = Figure(figsize=(WIDTH, max(4.2, 0.3 * entries)), layout="constrained")
    axes = figure.add_subplot()
    dashes = cycle([("--", "v"), (":", "s"), ("-.", "^")])
    for (name, points), (dash, marker) in zip(chart.references.items(), dashes, strict=False):
        _line(axes, points, name, color=GREY, linestyle=dash, marker=marker, markersize=4, linewidth=1)
    styles = product("oDP", COLORS)
    for name in policies:
        marker, color = ("X", INK) if name == START_POLICY else next(styles)
        single = len(chart.policies[name]) == 1
        if single:
            for points in chart.seeds[name]:
                _line(axes, points, None, color=color, marker=marker, markersize=4, alpha=0.35)
        _line(axes, chart.policies[name], name, color=color, marker=marker, markersize=8 if single else 4)
    drawn = [*chart.references.values(), *chart.policies.values()]
    whole = all(x.is_integer() for points in drawn if len(points) > 1 for x, _ in points)
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=whole, steps=[1, 2, 5, 10]))
    cut = f" (the first {MOST_POLICIES} policies)" if len(chart.policies) > MOST_POLICIES else ""
    axes.set(xlabel=printable(chart.x) + cut, ylabel=printable(chart.y))
    named = [line for line in axes.lines if line.get_gid()]
    figure.legend(named, [_wrapped(str(line.get_label()), 48) for line in named], loc="outside right upper")
    return figure


def _line(axes: Axes, points: list[Point], name: str | None, **style: object) -> None:
    style |= {"linestyle": ""} if len(points) == 1 else {}
    (line,) = axes.plot([x for x, _ in points], [y for _, y in points], label=name)
    line.set(gid=name and f"series{len(axes.lines)}", **style)


def learning_curves(table: Table) -> Figure | None:
    curves = {results: table.metric.curve(results.history) for results in table.runs}
    if all(len(curve) < 2 for curve in curves.values()):
        return None
    by_id = {results.run.id: results for results in reversed(table.runs)}
    forks = {r: r.run.fork for r in table.runs if r.run.fork and r.run.fork.run in by_id}
    for results, fork in forks.items():  # a fork stands after its parent
        past = {step: score for step, score in curves[by_id[fork.run]].items() if step <= fork.step}
        curves[results] = dict(sorted((past | curves[results]).items()))
    figure, panels = _seed_panels(table, curves, table.metric.name, share_y=True)
    if len({e.cell.limit for results in table.runs for e in results.evaluations}) > 1:
        figure.supxlabel(f"{figure.get_supxlabel()}; some checkpoints are scored on a subsample")
    horizon = table.selection.horizon
    threshold = table.secondary.threshold
    for row, axes in panels.items():
        if threshold is not None:
            axes.axhline(threshold, color=GREY, linestyle="-.", linewidth=0.7)
            place = ("axes fraction", "data")
            axes.annotate("threshold", (1, threshold), xycoords=place, color=GREY, ha="right", va="bottom")
        if horizon is not None and any(step > horizon for curve in curves.values() for step in curve):
            axes.axvline(horizon, color=GREY, linestyle="--", linewidth=0.9)
            axes.annotate(
                " horizon", (horizon, 0.01), xycoords=("data", "axes fraction"), color=GREY, va="bottom"
            )
        for results in row.runs:
            if results in forks:
                fork = forks[results]
                parent = _curve(axes, curves[by_id[fork.run]], color=GREY, zorder=1)
                axes.axvline(fork.step, color=GREY, linestyle=":", linewidth=0.9)
                axes.legend(parent, [_wrapped(f"{fork.arm}, forked at step {fork.step}", 32)], loc="best")
            for flag in table.flags[results]:
                if flag.code == "collapse" and flag.step in curves[results]:
                    axes.plot(flag.step, curves[results][flag.step], "x", color=INK, markersize=7)
    if any(line.get_marker() == "x" for axes in panels.values() for line in axes.lines):
        cross = Line2D([], [], marker="x", color=INK, linestyle="")
        figure.legend([cross], ["collapse"], loc="outside upper left")
    return figure


def rewards(table: Table) -> Figure | None:
    curves = {results: _thinned(dict(series(results.training, "reward_mean"))) for results in table.runs}
    return _seed_panels(table, curves, "training reward", share_y=False)[0] if any(curves.values()) else None


def components(table: Table) -> Figure | None:
    logged = dict.fromkeys(key for results in table.runs for record in results.training for key in record)
    own = [key for key in logged if key.startswith("rewards/") and key.endswith("/mean")]
    titles = {key: key.removeprefix("rewards/").removesuffix("/mean") for key in own}
    titles |= {key: title for key, title in _TRAINING.items() if key in logged}
    rows = table.rows[:MOST_PANELS]
    means = {key: [_thinned(_mean_curve(row, key)) for row in rows] for key in list(titles)[:MOST_PANELS]}
    means = {key: curves for key, curves in means.items() if any(curves)}
    if not means:
        return None
    figure, grid = _grid(len(means), share_y=False)
    styles = [(color, dash) for dash in ("-", "--", ":") for color in COLORS]
    for (key, curves), axes in zip(means.items(), grid, strict=True):
        axes.set_title(_wrapped(titles[key], 32))
        for curve, (color, dash) in zip(curves, styles, strict=False):
            _curve(axes, curve, linestyle=dash, color=color)
    _legend(figure, list(grid[0].lines), [row.name for row in rows])
    _note_cut(figure, table)
    return figure


def _curve(axes: Axes, curve: Curve, **style: Any) -> list[Line2D]:
    return axes.plot(list(curve), list(curve.values()), linewidth=1.1, **style)


def _seed_panels(
    table: Table, curves: dict[RunResults, Curve], label: str, share_y: bool
) -> tuple[Figure, dict[Row, Axes]]:
    """Draw a panel for each arm, with a line for each seed."""
    rows = [row for row in table.rows if any(curves[results] for results in row.runs)][:MOST_PANELS]
    figure, grid = _grid(len(rows), share_y)
    colors = dict(zip(sorted({results.run.seed for results in table.runs}), cycle(COLORS)))
    for row, axes in zip(rows, grid, strict=True):
        axes.set_title(_wrapped(row.name, 32))
        for results in row.runs:
            curve, dash = curves[results], "-" if results.state == "done" else ":"
            marker = "o" if len(curve) <= 40 else ""
            _curve(axes, curve, linestyle=dash, color=colors[results.run.seed], marker=marker, markersize=2.5)
    keys = {}
    if 1 < len(colors) <= len(COLORS):
        keys = {f"seed {seed}": Line2D([], [], color=color) for seed, color in colors.items()}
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
        first = grid[0] if grid and share_y else None
        axes = figure.add_subplot(lines, columns, index + 1, sharey=first, sharex=first)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        grid.append(axes)
    figure.supxlabel("step")
    return figure, grid


def _legend(figure: Figure, lines: list[Line2D], labels: list[str]) -> None:
    if labels:
        columns = max(1, 120 // (8 + min(60, max(map(len, labels)))))
        texts = [_wrapped(label, 60) for label in labels]
        figure.legend(lines, texts, loc="outside upper right", ncols=columns)


def _note_cut(figure: Figure, table: Table) -> None:
    if len(table.rows) > MOST_PANELS:
        figure.supxlabel(f"step (the first {MOST_PANELS} of {len(table.rows)} arms)")


def _mean_curve(row: Row, key: str) -> Curve:
    """Average the seeds at the steps that all reached, since a seed that drops out would move the mean."""
    seeds = list(filter(None, (dict(series(results.training, key)) for results in row.runs)))
    steps = [step for step in seeds[0] if all(step in curve for curve in seeds)] if seeds else []
    return {step: fmean(curve[step] for curve in seeds) for step in steps}


def _thinned(curve: Curve) -> Curve:
    """Average neighbouring steps, since single steps are too noisy to show a trend."""
    steps, size = list(curve), math.ceil(len(curve) / MOST_POINTS) or 1
    groups = (steps[index : index + size] for index in range(0, len(steps), size))
    return {group[-1]: fmean(curve[step] for step in group) for group in groups}


def _wrapped(name: str, width: int) -> str:
    lines = folded(printable(name), width)
    return "\n".join(lines if len(lines) <= 3 else [lines[0], "…", lines[-1]])
