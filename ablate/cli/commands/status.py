"""`ablate status [STUDY]`"""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style

from ablate.arguments import Arguments, Parser, open_study
from ablate.cli.console import STATE_STYLES, make_console, plain, without_controls
from ablate.cli.progress import describe
from ablate.cli.sharing import sharing_notes
from ablate.cli.standing import comparison_entries, progress_lines
from ablate.launch.prospects import Prospect, prospects
from ablate.report.cost import cost_line, costs
from ablate.report.health import run_entry
from ablate.scheduling.graph import training_key
from ablate.scheduling.scheduler import needs_of, run_state
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.launches import Launch
from ablate.store.study import Study, study_paths

WATCH_SECONDS = 2
WATCH_SECONDS_ON_SLURM = 10
QUEUE_SECONDS = 60  # the controller is shared by the whole cluster


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "study", nargs="?", metavar="STUDY", help="a folder or a name; all studies if left out"
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep updating until no job is running or queued"
    )
    parser.add_root()
    parser.add_json()


def main(arguments: Arguments) -> int:
    named = [open_study(arguments)] if arguments.study else []
    studies = named or list(map(Study.open, study_paths(arguments.root)))
    if not studies:
        raise UserError(f"no studies under {arguments.root}; give a study's folder, or --root")
    console = make_console()
    if arguments.watch and not arguments.json:
        _watch(console, studies)
    if arguments.json:
        print(json.dumps(_document(studies), indent=2))
    else:
        console.print(Group(*map(_view, studies, prospects(studies))), crop=False)
    return 0


def _document(studies: list[Study]) -> dict[str, list[dict[str, Any]]]:
    runs, comparisons, wholes = [], [], []
    for study, prospect in zip(studies, prospects(studies), strict=True):
        standing, named = needs_of(study).standing(), {"study": study.plan.name}
        runs += [run_entry(study, run) | named for run in standing.runs]
        comparisons += comparison_entries(study.plan, standing)
        spent = list(map(asdict, costs(study)))
        wholes.append(named | {"notes": prospect.notes, "stalled": prospect.stalled, "cost": spent})
    return {"runs": runs, "comparisons": comparisons, "studies": wholes}


def _watch(console: Console, studies: list[Study]) -> None:
    """Return once nothing is at work. Only a terminal is shown the states on the way."""
    names, store = {study.path.name for study in studies}, studies[0].store
    found, asked = prospects(studies), time.monotonic()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            if time.monotonic() - asked >= QUEUE_SECONDS:
                found, asked = prospects(studies), time.monotonic()
            launches = [launch for launch in Launch.all(store) if launch.order.study in names]
            on_slurm = any(launch.open_submissions() for launch in launches) and any(
                p.is_queued for p in found
            )
            running = (run_state(study, run)[0] == "running" for study in studies for run in study.plan.runs)
            if not (on_slurm or any(launch.driver_alive() for launch in launches) or any(running)):
                return
            if console.is_terminal:
                live.update(Group(*map(_view, studies, found)), refresh=True)
            time.sleep(WATCH_SECONDS_ON_SLURM if on_slurm else WATCH_SECONDS)


def _view(study: Study, prospect: Prospect) -> RenderableType:
    queued, sharing = prospect.by_job(), sharing_notes(study)
    lines = [("run", "id", "state", "progress", "notes")]
    states: Counter[str] = Counter()
    standing = needs_of(study).standing()
    for run in standing.runs:
        entry = run_entry(study, run)
        state = entry["state"]
        states[state] += 1
        notes = [entry["error"], *(f"{flag['code']} from step {flag['step']}" for flag in entry["health"])]
        if run.fork:
            notes.append(f"forked from {run.fork.arm} at step {run.fork.step}")
        notes.append(sharing.get(run.id))
        notes += [run.reused and "reused", "tuning" if run.seed in study.plan.tuning_seeds else None]
        if state == "running" and (holder := study.run_folder(run).claims.holder()):
            notes.append(holder.slurm_job and f"SLURM job {holder.slurm_job}")
        elif state == "pending" and (held := queued.get(training_key(run.id))):
            reason = f" ({held.why.partition(':')[0]})" if held.why else ""
            notes.append(f"SLURM job {held.entry.slurm_job}{reason}")
        lines.append((run.label, run.id, state, _progress(study, run, state), "; ".join(filter(None, notes))))
    counts = ", ".join(f"{number} {state}" for state, number in states.items())
    title = f"{study.plan.name} (dry run)" if study.plan.dry_run else study.plan.name
    below = [*progress_lines(standing), *prospect.notes, cost_line(costs(study))]
    stalled = [plain(prospect.stalled, "yellow")] if prospect.stalled else []
    return Group(
        plain(f"{title}: {counts}", "bold"), _aligned(lines), *map(plain, filter(None, below)), *stalled
    )


def _aligned(lines: Sequence[Sequence[str]]) -> RenderableType:
    """Lay lines out in columns. A Rich table would take half a second for a thousand rows."""
    widths, segments = [max(map(cell_len, column)) + 3 for column in zip(*lines, strict=True)], []
    for number, (run, run_id, state, progress, notes) in enumerate(lines):
        padded = [set_cell_size(*pair) for pair in zip((run, run_id, state, progress), widths, strict=False)]
        rest = (padded[3] + notes).rstrip()
        parts = (padded[0] + padded[1], padded[2] if rest else state, rest + "\n")
        styles = ("", STATE_STYLES.get(state, ""), "") if number else ("bold",) * 3
        segments += [
            Segment(without_controls(part), Style.parse(style))
            for part, style in zip(parts, styles, strict=True)
        ]
    return Segments(segments)


def _progress(study: Study, run: Run, state: str) -> str:
    folder = study.run_folder(run)
    if not run.steps or study.plan.standalone:
        return ""
    if folder.done:
        evaluated = sum(study.is_evaluated(run, cell) for cell in run.cells)
        cells = f"  evaluated {evaluated}/{len(run.cells)}" if evaluated < len(run.cells) else ""
        return f"step {run.steps}/{run.steps}{cells}"
    if state == "running":
        return describe("step", folder.progress())
    saved = folder.last_saved_step()
    if saved:
        return f"saved at step {saved}/{run.steps}"
    warm_start = study.store.start(run.start or "")
    return f"warm start: {describe('step', warm_start.progress())}" if warm_start.claims.holder() else ""
