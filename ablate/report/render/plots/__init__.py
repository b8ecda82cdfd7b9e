"""The plots. Importing them imports matplotlib, which takes a while."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure

from ablate.report.model import Table
from ablate.report.render.plot import Plot
from ablate.report.render.plots.charts import task_chart
from ablate.report.render.plots.curves import components, learning_curves, rewards
from ablate.report.render.plots.differences import differences
from ablate.report.render.plots.style import STYLE
from ablate.report.supplied import MergedChart

_DRAWINGS = {
    differences: "Each seed's score, and differences from the baseline with 95% intervals",
    learning_curves: "Held-out score at every checkpoint, for every seed",
    rewards: "Training reward for every seed, smoothed in long runs. Each arm has its own scale",
    components: "Reward components and training statistics: means over seeds, smoothed in long runs",
}


def plots(table: Table) -> list[Plot]:
    """Those plots for which the block has data."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps such text as text
        figures = ((draw.__name__, title, draw(table)) for draw, title in _DRAWINGS.items())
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
