"""The one figure that `ablate plot` writes."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast, get_args

import matplotlib
from matplotlib.text import Text

from ablate.report.budget import Unit
from ablate.report.excerpt import Excerpt
from ablate.report.render.layout import remarks
from ablate.report.render.plots import chart_name, comparisons, curves
from ablate.report.render.plots.canvas import LEFT_OUT, PRINT_STYLE, Canvas, Drawing, Record
from ablate.report.trace_counts import LENGTH
from ablate.report.units import listed
from ablate.scores.metrics import Metric
from ablate.spec.errors import UserError, suggest

_PNG_DOTS_PER_INCH = 400
# Without a date, the same results give the same bytes.
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_MAKE_ROOM = "Set shorter display_names, or give --width page."
_NO_SCORES = "no finished run has a score yet; `ablate status` shows the runs"
_NO_CURVES = "no run has scores at two steps; train with eval.every=N to get them"
_NO_LOGS = "this study has no training logs"
_WHY_EMPTY = {
    "curves": _NO_CURVES,
    "differences": _NO_SCORES,
    "scores": _NO_SCORES,
    "tradeoff": _NO_SCORES,
    "learning_curves": _NO_CURVES,
    "rewards": _NO_LOGS,
    "components": _NO_LOGS,
}


@dataclass(frozen=True)
class PaperFigure:
    content: bytes
    records: list[Record]
    caption: str
    warnings: list[str]


def paper_figure(
    excerpt: Excerpt, kind: str, suffix: str, inches: float, x: str | None = None, panels: Sequence[str] = ()
) -> PaperFigure:
    """Draw one kind of figure for print, as `pdf`, `svg` or `png`."""
    charts = {chart_name(excerpt.table, chart): chart for chart in excerpt.table.charts}
    if kind not in (*_WHY_EMPTY, *charts):
        raise UserError(f"no figure {kind}; {suggest(kind, [*_WHY_EMPTY, *charts])}")
    if x is not None and kind not in ("curves", "tradeoff"):
        raise UserError(f"--x is for curves and tradeoff; leave it out for {kind}")
    if panels and kind != "components":
        raise UserError(f"--panels is for components; leave it out for {kind}")
    if len(excerpt.rows) > curves.MOST_PANELS:
        most = curves.MOST_PANELS
        raise UserError(f"a figure can tell {most} arms apart, and this has {len(excerpt.rows)}; give --arms")

    canvas, content = Canvas(excerpt, inches), io.BytesIO()
    with matplotlib.rc_context(PRINT_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        drawing = (
            comparisons.task_chart(canvas, charts[kind]) if kind in charts else _draw(canvas, kind, x, panels)
        )
        if drawing is None:
            raise UserError(f"cannot draw {kind}: {_WHY_EMPTY[kind]}")
        drawing.figure.savefig(content, format=suffix, dpi=_PNG_DOTS_PER_INCH, metadata=_METADATA[suffix])
    caption = " ".join([drawing.caption, *_on_the_arms(excerpt)])
    problems = list(_problems([str(found.message) for found in caught if found.category is UserWarning]))
    if any(LEFT_OUT in text.get_text().split("\n") for text in drawing.figure.findobj(Text)):
        problems.append(f"Long names are cut short in this figure. {_MAKE_ROOM}")
    return PaperFigure(content.getvalue(), drawing.records, caption, problems)


def _draw(canvas: Canvas, kind: str, x: str | None, panels: Sequence[str]) -> Drawing | None:
    match kind:
        case "curves":
            return curves.mean_curves(canvas, _unit(x or "steps"))
        case "tradeoff":
            return (
                comparisons.tradeoff(canvas, _other(canvas.excerpt, x))
                if canvas.excerpt.scored_rows
                else None
            )
        case "components":
            return curves.components(canvas, [name for word in panels for name in word.split(",") if name])
        case "differences":
            rows = canvas.excerpt.scored_rows
            if rows and not any(row.vs_baseline for row in rows):
                raise UserError("none of these arms is compared with a baseline; draw `scores` instead")
            return comparisons.differences(canvas)
        case "scores":
            return comparisons.scores(canvas)
        case "rewards":
            return curves.rewards(canvas)
    return curves.learning_curves(canvas)


def _unit(word: str) -> Unit:
    unit = word.replace("-", "_").lower()
    if unit not in get_args(Unit):
        raise UserError(f"--x {word}: curves cannot run over it; {suggest(unit, get_args(Unit))}")
    return cast(Unit, unit)


def _other(excerpt: Excerpt, name: str | None) -> Metric:
    """Return the metric that `--x` names, by default the length of the completions on the same benchmarks."""
    table = excerpt.table
    if name:
        return excerpt.metrics([name], "--x")[0]
    others = [m for m in table.metrics.values() if m.datasets == table.metric.datasets and m != table.metric]
    scored = [metric for metric in others if any(metric.name in row.scores for row in table.rows)]
    for metric in scored:
        if metric.base == LENGTH:
            return metric
    hint = f", such as {listed((metric.name for metric in scored), most=3)}" if scored else ""
    raise UserError(f"tradeoff needs a second metric; name it with --x{hint}")


def _on_the_arms(excerpt: Excerpt) -> Iterator[str]:
    """Yield what the table says beside an arm's name, and which arms the figure leaves out."""
    table, names = excerpt.table, excerpt.names
    for row in excerpt.rows:
        obstacle = table.obstacle(row, table.baseline)
        notes = [
            remarks(table, row, names, in_full=True, with_flags=False),
            f"not comparable, since {obstacle.cause}" if obstacle else "",
        ]
        if any(notes):
            yield f"{names.arm(row.name)}: {', '.join(filter(None, notes))}."
    yield from excerpt.on_unshown()
    yield from excerpt.on_flags()


def _problems(messages: list[str]) -> Iterator[str]:
    """Yield matplotlib's warnings, in words that say what to do."""
    glyphs = [re.match(r"Glyph (\d+) ", message) for message in messages]
    lacking = dict.fromkeys(chr(int(glyph[1])) for glyph in glyphs if glyph)
    if lacking:
        yield f"The font lacks {listed(lacking)}, and shows boxes for them. Set display_names without them."
    for message in dict.fromkeys(text for text, glyph in zip(messages, glyphs, strict=True) if not glyph):
        if "constrained_layout" in message:
            yield f"The labels leave no room for the plot. {_MAKE_ROOM}"
        else:
            yield message
