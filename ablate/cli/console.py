"""Where output goes, and how text that is not ours gets there unharmed."""

import re
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ablate.report.render.grid import printable, written_out

STATE_STYLES = {"done": "green", "running": "cyan", "failed": "red", "diverged": "red", "cancelled": "yellow"}
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def make_console() -> Console:
    """Return the console. In a pipe or a log, lines are plain and as long as they are."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # COLUMNS would be that of some terminal elsewhere
    return console


def listing(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def plain(text: object, style: str = "") -> Text:
    return Text(written_out(str(text)), style=style)


def escaped(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def without_controls(text: object) -> str:
    """Return a job's output without the colours and redraws of its libraries."""
    return _CONTROL.sub("", str(text))


def say(console: Console, text: object, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_within(console: Console, parts: list[RenderableType], width: int | None = None) -> None:
    """Print at `width` or the console's, without the spaces that Rich pads a table's lines with."""
    options = console.options.update_width(width or console.width)
    for part in parts:
        for segments in console.render_lines(part, options, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def shown(path: Path) -> str:
    """Return a path as short as it can be typed from here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
