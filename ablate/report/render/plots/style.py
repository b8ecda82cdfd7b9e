"""What the plots share."""

from typing import Any

from ablate.report.render.grid import folded, printable

WIDTH = 10  # inches
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
COLORS = ["#332288", "#cc6677", "#117733", "#ddaa33", "#66aadd", "#882255", "#44aa99", "#999933", "#aa4499"]
INK, GREY = "#1f2328", "#8c959f"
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


def wrapped(name: str, width: int) -> str:
    lines = folded(printable(name), width)
    return "\n".join(lines if len(lines) <= 3 else [lines[0], "…", lines[-1]])
