"""Plots over the course of training: held-out scores, rewards, and the other logged values."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ablate.report.budget import Unit, refills, spent_at
from ablate.report.render.plots.canvas import (
    COLORS,
    GREY,
    INK,
    SLATE,
    Canvas,
    Drawing,
    Record,
    numbered_style,
    some_markers,
    wrapped,
)
from ablate.report.results import RunResults, series
from ablate.report.speed import history, shared_curves
from ablate.report.table import Row, Scores
from ablate.report.units import listed
from ablate.spec.errors import UserError, suggest

Curve = dict[int, float]

MOST_POINTS = 25
MOST_PANELS, MOST_IN_A_COLUMN = 24, 12
MOST_BANDS = 4  # more would hide each other
_AXIS_LABELS: dict[Unit, str] = {
    "steps": "step",
    "tokens": "tokens trained on",
    "gpu_hours": "GPU-hours of training steps",
    "hours": "hours of training steps",
}
_TRAINING = {
    "frac_reward_zero_std": "groups without reward variance",
    "completions/mean_length": "completion length (tokens)",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "gradient norm",
}
_SMOOTHED = f"Neighbouring steps are averaged, so that a line has at most {MOST_POINTS} points."


def mean_curves(canvas: Canvas, unit: Unit = "steps") -> Drawing | None:
    """Draw each arm's held-out score in one panel, as the mean of the runs that the table counts."""
    table, excerpt = canvas.table, canvas.excerpt
    curves = {row: shared_curves(table, row.counted, table.view.horizon, 2) for row in excerpt.scored_rows}
    drawn = {row: runs for row, runs in curves.items() if runs}
    if not drawn:
        return None
    figure = canvas.figure(min(3.0, 0.66 * canvas.width))
    axes, records = figure.add_subplot(), []
    entries: list[tuple[Artist, str]] = []
    has_bands = len(drawn) <= MOST_BANDS and any(row.n > 1 for row in drawn)
    for number, (row, runs) in enumerate(drawn.items()):
        steps = sorted(next(iter(runs.values())))
        spent = [fmean(at) for at in zip(*(spent_at(results, steps, unit) for results in runs), strict=True)]
        points = [Scores({results.run.seed: own[step] for results, own in runs.items()}) for step in steps]
        style, marked = canvas.style(row), some_markers(len(steps), number)
        means = [point.mean for point in points]
        (line,) = axes.plot(spent, means, linewidth=1, markersize=3.5, markevery=marked, **style)
        entries.append((line, canvas.name(row.name)))
        if has_bands:
            low, high = ([point.mean + side * (point.sd or 0) for point in points] for side in (-1, 1))
            axes.fill_between(spent, low, high, color=style["color"], alpha=0.15, linewidth=0)
        for step, x, point in zip(steps, spent, points, strict=True):
            record: Record = {"arm": canvas.name(row.name), "metric": excerpt.metric_name, "step": step}
            record |= {} if unit == "steps" else {unit: x}
            record |= {"n": len(point.values), "mean": point.mean, "sd": point.sd}
            records.append(record | {f"seed_{seed}": score for seed, score in point.values.items()})
    axes.set(xlabel=_AXIS_LABELS[unit], ylabel=wrapped(excerpt.metric_name, 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=unit == "steps", steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if unit == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    canvas.add_legend(figure, entries)
    return Drawing(figure, records, _on_mean_curves(canvas, list(drawn), unit, has_bands))


def _on_mean_curves(canvas: Canvas, rows: list[Row], unit: Unit, has_bands: bool) -> str:
    excerpt, counts = canvas.excerpt, sorted({row.n for row in rows})
    seeds = " or ".join(map(str, counts))
    text = f"{excerpt.metric_name} during training: " + (
        "one seed." if counts == [1] else f"the mean of {seeds} seeds."
    )
    if has_bands:
        text += " Bands show ± 1 SD."
    cells = (e.cell for row in rows for results in row.counted for e in results.evaluations)
    if any(cell.limit for cell in cells if cell.dataset in canvas.table.metric.datasets):
        text += " Scored on a fixed subsample."
    if unit == "tokens":
        text += " Tokens are those of the prompts and the completions."
        if any(map(refills, rows)):
            text += " Episodes that refilling dropped are not counted."
    elif unit != "steps":
        text += " The time leaves out start-up, saving and evaluation."
    lacking = [canvas.name(row.name) for row in excerpt.scored_rows if row not in rows]
    return text + (f" No curve: {listed(lacking)}." if lacking else "")


def learning_curves(canvas: Canvas) -> Drawing | None:
    """Draw every run's held-out score, in a panel for each arm."""
    table = canvas.table
    curves = {r: dict(sorted(table.metric.curve(history(table, r).values()).items())) for r in table.runs}
    if all(len(curves[results]) < 2 for row in canvas.excerpt.rows for results in row.runs):
        return None
    crosses = {
        results: [
            flag.step for flag in table.flags[results] if flag.code == "collapse" and flag.step in curve
        ]
        for results, curve in curves.items()
    }
    figure, panels, entries = _seed_panels(canvas, curves, canvas.excerpt.metric_name, share_y=True)
    horizon, threshold = table.selection.horizon, table.secondary.threshold
    marks: dict[str, Artist] = {}
    for row, axes in panels.items():
        if threshold is not None and not canvas.inches:  # it belongs to the page's table of speeds
            marks["threshold"] = axes.axhline(threshold, color=GREY, linestyle="-.", linewidth=0.7)
        if horizon is not None and any(step > horizon for curve in curves.values() for step in curve):
            marks["horizon"] = axes.axvline(horizon, color=GREY, linestyle="--", linewidth=0.9)
        for results in row.runs:
            fork, parent = results.run.fork, table.parent_of(results)
            if fork and parent:
                line = _curve(axes, curves[parent], color=GREY, zorder=1)
                axes.axvline(fork.step, color=GREY, linestyle=":", linewidth=0.9)
                marks[f"{canvas.name(fork.arm)}, forked at step {fork.step}"] = line
            for step in crosses[results]:
                (marks["collapse"],) = axes.plot(step, curves[results][step], "x", color=INK, markersize=7)
    canvas.add_legend(figure, [*entries, *((mark, label) for label, mark in marks.items())])
    caption = f"{canvas.excerpt.metric_name} at every checkpoint, for every seed."
    if len({e.cell.limit for results in table.runs for e in results.evaluations}) > 1:
        caption += " Some checkpoints are scored on a subsample."
        if not canvas.inches:
            figure.supxlabel(f"{figure.get_supxlabel()}; some checkpoints are scored on a subsample")
    return Drawing(figure, _seed_records(canvas, list(panels), curves, "score"), caption)


def rewards(canvas: Canvas) -> Drawing | None:
    """Draw every run's training reward, in a panel for each arm."""
    runs = [results for row in canvas.excerpt.rows for results in row.runs]
    curves = {results: _thinned(dict(series(results.training, "reward_mean"))) for results in runs}
    if not any(curves.values()):
        return None
    figure, panels, entries = _seed_panels(canvas, curves, "training reward", share_y=False)
    canvas.add_legend(figure, entries)
    caption = f"Training reward for every seed. Each arm's reward has its own scale. {_SMOOTHED}"
    return Drawing(figure, _seed_records(canvas, list(panels), curves, "reward"), caption)


def components(canvas: Canvas, asked: Sequence[str] = ()) -> Drawing | None:
    """Draw a panel for each reward component and training statistic, or for the `asked` values of the log."""
    rows = canvas.excerpt.rows[:MOST_PANELS]
    titles = _panel_titles(canvas, asked)
    keys = list(titles) if canvas.inches else list(titles)[:MOST_PANELS]  # the page cannot ask for fewer
    means = {key: [_thinned(_mean_curve(row, key)) for row in rows] for key in keys}
    means = {key: curves for key, curves in means.items() if any(curves)}
    if not means:
        return None
    figure, grid = _grid(canvas, [titles[key] for key in means], share_y=False, fewer_with="--panels")
    records: list[Record] = []
    for (key, curves), axes in zip(means.items(), grid, strict=True):
        for number, (row, curve) in enumerate(zip(rows, curves, strict=True)):
            _curve(axes, curve, markersize=3, markevery=some_markers(len(curve), number), **canvas.style(row))
            head = {"panel": titles[key], "arm": canvas.name(row.name)}
            records += [head | {"step": step, "mean": mean} for step, mean in curve.items()]
    canvas.add_legend(figure, [*zip(grid[0].lines, (canvas.name(row.name) for row in rows), strict=True)])
    _note_cut(canvas, figure)
    return Drawing(figure, records, f"Values logged in training: means over seeds. {_SMOOTHED}")


def _panel_titles(canvas: Canvas, asked: Sequence[str]) -> dict[str, str]:
    """Return the title of each panel, by its key in the training log."""
    runs = (results for row in canvas.excerpt.rows for results in row.runs)
    logged = dict.fromkeys(key for results in runs for record in results.training for key in record)
    own = [key for key in logged if key.startswith("rewards/") and key.endswith("/mean")]
    titles = {key: key.removeprefix("rewards/").removesuffix("/mean") for key in own}
    keys = {key: key for key in logged if key != "step"} | {title: key for key, title in titles.items()}
    titles |= {key: title for key, title in _TRAINING.items() if key in logged}
    if "entropy" in titles and "frac_rows_in_loss" in logged:
        titles["entropy"] = "entropy (episodes with a gradient)"
    if asked and logged:
        for name in asked:
            if name not in keys:
                raise UserError(f"--panels {name}: training did not log it; {suggest(name, keys)}")
        titles = {keys[name]: titles.get(keys[name], name) for name in asked}
    return {key: canvas.excerpt.names.given.metrics.get(title, title) for key, title in titles.items()}


def _curve(axes: Axes, curve: Curve, **style: Any) -> Line2D:
    return axes.plot(list(curve), list(curve.values()), linewidth=1, **style)[0]


def _seed_panels(
    canvas: Canvas, curves: dict[RunResults, Curve], label: str, share_y: bool
) -> tuple[Figure, dict[Row, Axes], list[tuple[Artist, str]]]:
    """Draw a panel for each arm, with a line for each seed. Return the entries of their legend too."""
    rows = [row for row in canvas.excerpt.rows if any(curves[results] for results in row.runs)][:MOST_PANELS]
    figure, grid = _grid(canvas, [canvas.name(row.name) for row in rows], share_y, fewer_with="--arms")
    runs = [results for row in rows for results in row.runs if curves[results]]
    seeds = sorted({results.run.seed for results in runs})
    solid: dict[str, Any] = {"linestyle": "-"}  # dots mean that a run did not finish
    styles = {seed: numbered_style(number) | solid for number, seed in enumerate(seeds)}
    for row, axes in zip(rows, grid, strict=True):
        for results in (results for results in row.runs if curves[results]):
            curve, seed = curves[results], results.run.seed
            style = styles[seed] | ({} if results.state == "done" else {"linestyle": ":"})
            _curve(axes, curve, markersize=3, markevery=some_markers(len(curve), seeds.index(seed)), **style)
    entries: list[tuple[Artist, str]] = []
    if 1 < len(seeds) <= len(COLORS):
        entries += [(Line2D([], [], lw=1, markersize=3, **styles[seed]), f"seed {seed}") for seed in seeds]
    if any(results.state != "done" for results in runs):
        entries.append((Line2D([], [], color=SLATE, linestyle=":"), "did not finish"))
    figure.supylabel(wrapped(label, 48))
    _note_cut(canvas, figure)
    return figure, dict(zip(rows, grid, strict=True)), entries


def _seed_records(canvas: Canvas, rows: list[Row], curves: dict[RunResults, Curve], key: str) -> list[Record]:
    return [
        {
            "arm": canvas.name(row.name),
            "seed": results.run.seed,
            "state": results.state,
            "step": step,
            key: value,
        }
        for row in rows
        for results in row.runs
        for step, value in curves[results].items()
    ]


def _grid(canvas: Canvas, titles: list[str], share_y: bool, fewer_with: str) -> tuple[Figure, list[Axes]]:
    count = len(titles)
    most = MOST_IN_A_COLUMN if canvas.is_narrow else MOST_PANELS
    if count > most:
        wider = ", or give --width page" if canvas.is_narrow else ""
        raise UserError(
            f"this figure has {count} panels, and {most} fit; choose some with {fewer_with}{wider}"
        )
    columns = 2 if count == 4 or (canvas.is_narrow and not share_y) else 3
    columns = min(count, columns)
    lines = math.ceil(count / columns)
    line_height = min(2.0, max(1.0, 0.6 * canvas.width / columns)) if canvas.inches else 2.0
    figure = canvas.figure((0.35 if canvas.inches else 0.9) + line_height * lines)
    ticks = 3 if canvas.is_narrow and columns > 1 else 5
    grid: list[Axes] = []
    for index, title in enumerate(titles):
        first = grid[0] if grid and share_y else None
        axes = figure.add_subplot(lines, columns, index + 1, sharey=first, sharex=first)
        axes.xaxis.set_major_locator(
            MaxNLocator(ticks, integer=True, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10])
        )
        axes.yaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
        axes.set_title(wrapped(title, min(32, canvas.characters(0.8 / columns))))
        if share_y and canvas.inches:
            axes.tick_params(labelleft=index % columns == 0, labelbottom=index + columns >= count)
        grid.append(axes)
    figure.supxlabel("step")
    return figure, grid


def _note_cut(canvas: Canvas, figure: Figure) -> None:
    if len(canvas.excerpt.rows) > MOST_PANELS:
        figure.supxlabel(f"step (the first {MOST_PANELS} of {len(canvas.excerpt.rows)} arms)")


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
