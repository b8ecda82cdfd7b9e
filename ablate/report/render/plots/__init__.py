"""The plots. Importing them imports matplotlib, which takes a while."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure

from ablate.report.model import Table
from ablate.report.render.plot import Plot
from ablate.report.render.plots.curves import components, learning_curves, rewards
from ablate.report.render.plots.differences import differences
from ablate.report.render.plots.style import STYLE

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
        return [_saved(name, title, figure) for name, title, figure in figures if figure]


def _saved(name: str, title: str, figure: Figure) -> Plot:
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # it is laid out now, and doing so again takes as long as drawing
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(name, title, png.getvalue(), svg.getvalue())
