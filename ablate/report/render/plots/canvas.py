"""What all plots share: their size, their style, and how an arm looks."""

import math
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from ablate.report.excerpt import Excerpt
from ablate.report.render.grid import folded, printable
from ablate.report.table import Row, Table

Record = dict[str, Any]

# Paul Tol's muted scheme, which colour-blind readers can tell apart. In grey, markers and dashes do that.
COLORS = ["#332288", "#cc6677", "#117733", "#ddaa33", "#66aadd", "#882255", "#44aa99", "#999933", "#aa4499"]
MARKERS, FILLED = "os^Dvos^D", 5  # the later ones are hollow
DASHES = ["-", "--", "-."]
HALVES = [("left", "right"), ("bottom", "top")]  # in place of filled and hollow, once the markers repeat
MOST_STYLES = len(MARKERS) * len(DASHES)
INK, SLATE, GREY = "#1f2328", "#57606a", "#8c959f"
START_STYLE: dict[str, Any] = {"color": INK, "marker": "X"}

LEFT_OUT = "…"  # a line that stands for the middle of a long name
SCREEN_INCHES = 10
TALLEST_PRINT = 7.0  # inches, which leave room for a caption
SCREEN_STYLE: dict[Any, Any] = {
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
PRINT_STYLE: dict[Any, Any] = {
    **SCREEN_STYLE,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "figure.labelsize": 7,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 2.6,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0.1,
    "legend.borderaxespad": 0.2,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "savefig.bbox": "standard",  # a matplotlibrc may say `tight`, which changes the width
    "pdf.fonttype": 42,  # embedded TrueType; publishers refuse the default, Type 3
    "pdf.use14corefonts": False,
    "svg.fonttype": "path",  # the letters' outlines, so that a reader needs no font
}


@dataclass(frozen=True)
class Drawing:
    figure: Figure
    records: list[Record]  # the numbers that it shows
    caption: str = ""


@dataclass(frozen=True)
class Canvas:
    """What to draw, and how wide. Without a width in inches, it is for the report's page."""

    excerpt: Excerpt
    inches: float | None = None

    @property
    def table(self) -> Table:
        return self.excerpt.table

    @property
    def width(self) -> float:
        return self.inches or SCREEN_INCHES

    @property
    def is_narrow(self) -> bool:
        return self.width < 5

    @property
    def scale(self) -> float:
        """The size of markers and of lines of text, against those on the screen."""
        return 0.75 if self.inches else 1

    def characters(self, share: float) -> int:
        """Return about how many characters fit into a share of the width."""
        return int(share * self.width * 13 / self.scale)

    def figure(self, height: float) -> Figure:
        height = min(height, TALLEST_PRINT) if self.inches else height
        return Figure(figsize=(self.width, height), layout="constrained")

    def name(self, arm: str) -> str:
        return self.excerpt.names.arm(arm)

    def style(self, row: Row) -> dict[str, Any]:
        """Return an arm's colour, marker and dashes. They stay the same when other arms are left out."""
        rows = self.table.rows if len(self.table.rows) <= MOST_STYLES else self.excerpt.rows
        return numbered_style(rows.index(row))

    def add_legend(self, figure: Figure, entries: list[tuple[Artist, str]]) -> None:
        """Put a legend above the plot, and make the figure taller by as much."""
        if not entries:
            return
        texts = [wrapped(label, min(60, self.characters(0.75))) for _, label in entries]
        longest = max(len(line) for text in texts for line in text.splitlines())
        handles = [handle for handle, _ in entries]
        for columns in range(min(len(texts), max(1, self.characters(1.25) // (longest + 6))), 0, -1):
            legend = figure.legend(handles, texts, loc="outside upper center", ncols=columns)
            box = legend.get_window_extent()
            if box.width <= 0.98 * figure.bbox.width or columns == 1:
                break
            legend.remove()
        height = figure.get_figheight() + box.height / figure.dpi
        figure.set_figheight(min(height, TALLEST_PRINT) if self.inches else height)


def numbered_style(number: int) -> dict[str, Any]:
    """Return one of `MOST_STYLES` styles, whose markers differ without their colours too."""
    turn, place = divmod(number % MOST_STYLES, len(MARKERS))
    color, dashes = COLORS[place], DASHES[(place + turn) % len(DASHES)]
    fill = {"markerfacecolor": color if place < FILLED else "white"}
    if turn:
        fill = {"fillstyle": HALVES[turn - 1][place >= FILLED], "markerfacecoloralt": "white"}
    return {"color": color, "marker": MARKERS[place], "linestyle": dashes, "markeredgewidth": 0.8} | fill


def some_markers(points: int, number: int) -> slice:
    """Return the points of a line that get a marker: a few, and other ones than on the next line."""
    every = math.ceil(points / 6) or 1
    return slice(number % every, None, every)


def wrapped(name: str, width: int) -> str:
    lines = [line.strip() for line in folded(printable(name), width)]
    return "\n".join(lines if len(lines) <= 3 else [lines[0], LEFT_OUT, lines[-1]])
