"""`report.html`: one file that works offline."""

import base64
import hashlib
from dataclasses import asdict
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ablate.report.build import Report
from ablate.report.render.appendix import appendix_grids
from ablate.report.render.grid import printable
from ablate.report.render.layout import caption, comparison_grids, main_grid
from ablate.report.table import Table
from ablate.report.traces import disagreements, sample_rollouts

if TYPE_CHECKING:  # a page without plots needs no matplotlib
    from ablate.report.render.plots import Plot

LARGEST = 9_500_000  # bytes
PLOT_BUDGET = 4_000_000
TRACE_BUDGET = 5_000_000


def page(report: Report, plots: dict[Table, list["Plot"]]) -> str:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    script = files(__name__).joinpath("browser.js").read_text(encoding="utf-8")
    sections = [_section(report, table, plots.get(table, [])) for table in report.tables]
    context = {
        "title": report.title,
        "plan": report.study.plan,
        "sections": sections,
        "style": files(__name__).joinpath("page.css").read_text(encoding="utf-8"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    template = environment.get_template("page.html")
    # Traces get the room that the rest leaves.
    room = min(TRACE_BUDGET, LARGEST - len(template.render(context).encode(errors="replace")))
    for section, table in zip(sections, report.tables, strict=True):
        share = room // len(sections)
        rollouts = sample_rollouts(table.runs, share // 2)
        if rollouts.groups or rollouts.unreadable:
            section["rollouts"], share = asdict(rollouts), share // 2
        found = disagreements(table, share)
        if found.policies:
            section["browser"] = asdict(found) | {"metric": table.metric.base, "sign": table.metric.sign}
    return template.render(context)


def _section(report: Report, table: Table, plots: list["Plot"]) -> dict[str, Any]:
    room = PLOT_BUDGET // len(report.tables)
    images, left_out = [], []
    for plot in plots:
        kind, content = ("svg+xml", plot.svg) if len(plot.svg) < 2 * len(plot.png) else ("png", plot.png)
        source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        if len(source) <= room:
            room -= len(source)
            images.append({"title": plot.title, "source": source})
        else:
            left_out.append(plot.name)
    return {
        "label": table.block.label,
        "caption": caption(table),
        "main": main_grid(table),
        "findings": table.findings,
        "methods": report.methods[table],
        "warnings": report.warnings(table),
        "images": images,
        "left_out": left_out,
        "grids": comparison_grids(table, every_benchmark=True),
        "appendix": appendix_grids(table),
        "browser": None,
        "rollouts": None,
    }
