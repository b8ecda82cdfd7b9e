"""Writes all of a report's files."""

import json
from pathlib import Path

import xxhash

from ablate.report.build import Report
from ablate.report.render import spreadsheet
from ablate.report.render.latex import latex, methods_latex
from ablate.report.render.markdown import markdown, methods_markdown
from ablate.report.results import evaluations_of
from ablate.report.selection import View
from ablate.scores.metrics import block_metrics
from ablate.spec.errors import UserError
from ablate.spec.version import __version__
from ablate.store.files import json_text, replacing, write_text
from ablate.store.reports import ReportFolder
from ablate.store.study import Study


def publish(
    study: Study, *, figures: bool = True, view: View | None = None, out: Path | None = None
) -> Report:
    """Compare the arms and write the report into `out`, by default the study's folder.

    The files always show one view: they replace those of any report before.
    """
    report = Report.of(study, view or View())
    folder = ReportFolder(out or study.path)
    try:
        _write(report, folder, figures)
    except OSError as error:
        message = f"cannot write the report to {folder.path}: {error.strerror}; try --out DIR"
        raise UserError(message) from None
    return report


def _write(report: Report, folder: ReportFolder, figures: bool) -> None:
    texts = {folder.summary: json_text(report.summary)}
    for suffix, render in (("md", markdown), ("tex", latex), ("csv", spreadsheet.table_csv)):
        texts[folder.table(suffix)] = render(report)
    texts[folder.methods("md")], texts[folder.methods("tex")] = (
        methods_markdown(report),
        methods_latex(report),
    )
    curves = _curves(report, folder)
    # The traces are read twice, since there may be too many to hold.
    columns = spreadsheet.probe_columns(report)
    folder.require_own([*texts, *curves, folder.page, *([folder.trajectories] if columns else [])])

    for path, text in (texts | curves).items():
        write_text(path, text)
    if columns:
        with (
            replacing(folder.trajectories) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace") as lines,
        ):
            spreadsheet.write_csv(lines, columns, spreadsheet.trajectory_records(report))
    stamp = _stamp(report)
    drawn, undrawn = f"{stamp} with plots", f"{stamp} without plots"
    if folder.stamp() in ([drawn] if figures else [drawn, undrawn]):
        return
    images = _write_page(report, folder, figures)
    folder.settle(drawn if figures else undrawn, [*curves, *images])


def _write_page(report: Report, folder: ReportFolder, figures: bool) -> list[Path]:
    # Jinja and matplotlib are imported only when there is something new to draw.
    from ablate.report.render.page import page

    drawn = {}
    if figures:
        from ablate.report.render.plots import plots

        drawn = {table: plots(table) for table in report.tables}
    images = {
        folder.plot(table.block.label, plot.name, suffix): content
        for table, table_plots in drawn.items()
        for plot in table_plots
        for suffix, content in (("png", plot.png), ("svg", plot.svg))
    }
    folder.require_own(images)
    folder.unsettle(images)
    for path, content in images.items():
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    write_text(folder.page, page(report, drawn))
    return list(images)


def _stamp(report: Report) -> str:
    """Return a hash that changes with anything that the plots or the page show."""
    plan = report.study.plan
    stamp = xxhash.xxh3_128(json.dumps([__version__, report.summary, plan.command, plan.versions]).encode())
    for table in report.tables:
        stamp.update(json.dumps([table.differences, report.methods[table]]).encode())
        for results in table.runs:
            cells = [(e.cell.id, e.summary.metrics, e.summary.tables) for e in results.evaluations]
            browsed = filter(None, [results.start, table.selection.chosen.get(results)])
            traces = [
                e.folder.traces_file for checkpoint in browsed for e in table.metric.evaluations(checkpoint)
            ]
            sizes = [path.stat().st_size for path in traces if path.exists()]
            kept = results.folder.trajectories.steps()
            stamp.update(json.dumps([results.training, cells, sizes, kept]).encode())
    return stamp.hexdigest()


def _curves(report: Report, folder: ReportFolder) -> dict[Path, str]:
    curves = {}
    for table in report.tables:
        metrics = list(block_metrics(table.block, evaluations_of(table.runs)).values())
        for results in table.runs:
            if results.checkpoints:
                curves[folder.curve(results.run)] = spreadsheet.curve_csv(results, metrics)
    return curves
