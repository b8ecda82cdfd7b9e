"""The plots of the report's page. This package imports matplotlib, which takes a while."""

import io
import warnings
from dataclasses import dataclass

import matplotlib

from ablate.report.excerpt import Excerpt
from ablate.report.render.plots.canvas import SCREEN_STYLE, Canvas, Drawing
from ablate.report.render.plots.comparisons import differences, task_chart
from ablate.report.render.plots.curves import components, learning_curves, rewards
from ablate.report.supplements import MergedChart
from ablate.report.table import Table


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    png: bytes
    svg: bytes


def plots(table: Table) -> list[Plot]:
    """Draw those plots for which the table has data."""
    titles = {
        differences: "Each seed's score, and differences from the baseline with 95% intervals",
        learning_curves: "Held-out score at every checkpoint, for every seed",
        rewards: "Training reward for every seed, smoothed in long runs. Each arm has its own scale",
        components: "Reward components and training statistics: means over seeds, smoothed in long runs",
    }
    canvas = Canvas(Excerpt.of(table))
    with matplotlib.rc_context(SCREEN_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps such text as text
        drawings = ((draw.__name__, title, draw(canvas)) for draw, title in titles.items())
        own = [_saved(name, title, drawing) for name, title, drawing in drawings if drawing]
        return [*own[:1], *(_of_task(canvas, chart) for chart in table.charts), *own[1:]]


def chart_name(table: Table, chart: MergedChart) -> str:
    return f"task_{chart.name}" if len(table.block.datasets) == 1 else f"task_{chart.name}_{chart.dataset}"


def _of_task(canvas: Canvas, chart: MergedChart) -> Plot:
    where = "" if len(canvas.table.block.datasets) == 1 else f" ({chart.dataset})"
    return _saved(chart_name(canvas.table, chart), chart.title + where, task_chart(canvas, chart))


def _saved(name: str, title: str, drawing: Drawing) -> Plot:
    figure, png, svg = drawing.figure, io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # it is laid out now, and doing so again takes as long as drawing
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(name, title, png.getvalue(), svg.getvalue())
