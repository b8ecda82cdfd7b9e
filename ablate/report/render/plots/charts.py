"""The charts that a task supplies."""

from itertools import cycle, product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ablate.report.model import START_POLICY
from ablate.report.render.grid import printable
from ablate.report.render.plots.style import COLORS, GREY, INK, WIDTH, wrapped
from ablate.report.supplied import MergedChart
from ablate.store.cells import Point

MOST_POLICIES = 27


def task_chart(chart: MergedChart) -> Figure:
    policies = list(chart.policies)[:MOST_POLICIES]
    entries = len(policies) + len(chart.references)
    figure = Figure(figsize=(WIDTH, max(4.2, 0.3 * entries)), layout="constrained")
    axes = figure.add_subplot()
    for (name, points), (dash, marker) in zip(
        chart.references.items(), cycle([("--", "v"), (":", "s"), ("-.", "^")])
    ):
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
    figure.legend(named, [wrapped(str(line.get_label()), 48) for line in named], loc="outside right upper")
    return figure


def _line(axes: Axes, points: list[Point], name: str | None, **style: object) -> None:
    style |= {"linestyle": ""} if len(points) == 1 else {}
    (line,) = axes.plot([x for x, _ in points], [y for _, y in points], label=name)
    line.set(gid=name and f"series{len(axes.lines)}", **style)
