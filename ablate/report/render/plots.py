"""The plots. Importing this module imports matplotlib, which takes a while."""

import io
import math
import textwrap
import warnings
from itertools import cycle
from statistics import fmean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ablate.report.collect import RunResults, series
from ablate.report.model import Row, Table
from ablate.report.render.grid import printable
from ablate.report.render.plot import Plot

Curve = dict[int, float]

WIDTH = 10  # inches
MOST_POINTS = 300
MOST_PANELS = 24
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
COLORS = ["#332288", "#cc6677", "#117733", "#ddaa33", "#66aadd", "#882255", "#44aa99", "#999933", "#aa4499"]
INK, GREY = "#1f2328", "#8c959f"
VERDICT_COLORS = {"better": "#1a7f37", "worse": "#cf222e"}
STYLE = {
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
_TRAINING = {
    "frac_reward_zero_std": "groups without reward variance",
    "completions/mean_length": "completion length (tokens)",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "gradient norm",
}


def plots(table: Table) -> list[Plot]:
    """Those plots for which the block has data."""
    drawings = [
        (
            "differences",
            "Each seed's score, and differences from the baseline with 95% intervals",
            _differences,
        ),
        ("learning_curves", "Held-out score at every checkpoint, for every seed", _learning_curves),
        (
            "rewards",
            "Training reward for every seed. Each arm has its own scale: do not compare them",
            _rewards,
        ),
        ("components", "Reward components and training statistics, as means over seeds", _components),
    ]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps such text as text
        figures = ((name, title, draw(table)) for name, title, draw in drawings)
        return [_saved(name, title, figure) for name, title, figure in figures if figure]


def _saved(name: str, title: str, figure: Figure) -> Plot:
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # it is laid out now, and doing so again takes as long as drawing
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(name, title, png.getvalue(), svg.getvalue())


def _differences(table: Table) -> Figure | None:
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
        if comparison := row.vs_baseline:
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
    scores.set_yticks(range(len(rows)), [_wrapped(row.name, 36) for row in rows])
    scores.set_ylim(len(rows) - 0.5, -0.5)
    scores.set_xlabel(printable(table.metric.name))
    scores.set_title(
        "seeds (dots), their mean (bar)" + (", start policy (dotted)" if start is not None else "")
    )
    for axes in gaps:
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set_xlabel(f"difference{units.label}")
        axes.set_title(_wrapped(f"minus {table.baseline.name}", 50))
        axes.tick_params(left=False)
    return figure


def _learning_curves(table: Table) -> Figure | None:
    curves = {results: table.metric.curve(results.history) for results in table.runs}
    if all(len(curve) < 2 for curve in curves.values()):
        return None
    figure, panels = _seed_panels(table, curves, table.metric.name, share_y=True)
    horizon = table.selection.horizon
    for row, axes in panels.items():
        if horizon is not None and any(step > horizon for curve in curves.values() for step in curve):
            axes.axvline(horizon, color=GREY, linestyle="--", linewidth=0.9)
            axes.annotate(
                " horizon", (horizon, 0.01), xycoords=("data", "axes fraction"), color=GREY, va="bottom"
            )
        for results in row.runs:
            for flag in table.flags[results]:
                if flag.code == "collapse" and flag.step in curves[results]:
                    axes.plot(flag.step, curves[results][flag.step], "x", color=INK, markersize=7)
    if any(line.get_marker() == "x" for axes in panels.values() for line in axes.lines):
        figure.legend(
            [Line2D([], [], marker="x", color=INK, linestyle="")], ["collapse"], loc="outside upper left"
        )
    return figure


def _rewards(table: Table) -> Figure | None:
    curves = {results: _thinned(dict(series(results.training, "reward_mean"))) for results in table.runs}
    return _seed_panels(table, curves, "training reward", share_y=False)[0] if any(curves.values()) else None


def _components(table: Table) -> Figure | None:
    logged = dict.fromkeys(key for results in table.runs for record in results.training for key in record)
    titles = {key: key.split("/", 1)[1].removesuffix("/mean") for key in logged if _is_component(key)}
    titles |= {key: title for key, title in _TRAINING.items() if key in logged}
    rows = table.rows[:MOST_PANELS]
    means = {key: [_thinned(_mean_curve(row, key)) for row in rows] for key in list(titles)[:MOST_PANELS]}
    means = {key: curves for key, curves in means.items() if any(curves)}
    if not means:
        return None
    figure, grid = _grid(len(means), share_y=False)
    styles = [{"color": color, "linestyle": dash} for dash in ("-", "--", ":") for color in COLORS]
    for (key, curves), axes in zip(means.items(), grid, strict=True):
        axes.set_title(_wrapped(titles[key], 36))
        for curve, style in zip(curves, styles, strict=False):
            axes.add_line(Line2D(list(curve), list(curve.values()), linewidth=1.1, **style))
        axes.autoscale_view()
    _legend(figure, [Line2D([], [], **style) for style in styles[: len(rows)]], [row.name for row in rows])
    _note_cut(figure, table)
    return figure


def _seed_panels(
    table: Table, curves: dict[RunResults, Curve], label: str, share_y: bool
) -> tuple[Figure, dict[Row, Axes]]:
    """A panel for each arm, with a line for each seed."""
    rows = [row for row in table.rows if any(curves[results] for results in row.runs)][:MOST_PANELS]
    figure, grid = _grid(len(rows), share_y)
    colors = dict(zip(sorted({results.run.seed for results in table.runs}), cycle(COLORS)))
    for row, axes in zip(rows, grid, strict=True):
        axes.set_title(_wrapped(row.name, 36))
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
            lines, [_wrapped(label, 60) for label in labels], loc="outside upper right", ncols=columns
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
    """Means of neighbouring steps, where a line has more points than can be seen."""
    steps, size = list(curve), math.ceil(len(curve) / MOST_POINTS) or 1
    groups = (steps[index : index + size] for index in range(0, len(steps), size))
    return {group[-1]: fmean(curve[step] for step in group) for group in groups}


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(printable(name), width, max_lines=3, placeholder="…", break_on_hyphens=False)
