"""How many of the planned cells have a score, and which do not."""

from ablate.report.collect import RunResults, is_number
from ablate.report.metrics import Metric
from ablate.report.model import Coverage, Missing
from ablate.spec.plan import Cell, Run
from ablate.store.study import Study

UNREADABLE = "unreadable"


def coverage(study: Study, results: list[RunResults], metric: Metric) -> Coverage:
    """A cell that runs share, as they do the start policy's, counts once."""
    cells: set[object] = set()
    checkpoints: set[object] = set()
    datasets: set[str] = set()
    missing = []
    for found in results:
        run = found.run
        reasons = [(gap.cell, gap.path, UNREADABLE if gap.damaged else "not evaluated") for gap in found.gaps]
        for e in found.evaluations:
            scored = e.cell.dataset not in metric.datasets or is_number(e.summary.metrics.get(metric.base))
            reasons.append((e.cell, e.folder.path, "" if scored else f"no {metric.base}"))
        for cell, path, reason in reasons:
            if path in cells:
                continue
            cells.add(path)
            datasets.add(cell.dataset)
            checkpoints.add((run.start if cell.step == 0 and run.start else run.path, cell.step))
            if reason:
                missing.append(
                    Missing(_owner(run, cell), cell.step, cell.dataset, reason, shown_path(study, run, cell))
                )
    return Coverage(len(cells), len(checkpoints), len(datasets), missing)


def shown_path(study: Study, run: Run, cell: Cell) -> str:
    return study.cell_view(run, cell).relative_to(study.path).as_posix()


def _owner(run: Run, cell: Cell) -> str:
    return "start policy" if cell in run.start_cells else run.label
