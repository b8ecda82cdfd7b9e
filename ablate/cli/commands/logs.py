"""`ablate logs RUN`"""

import re
import time
from collections import deque
from pathlib import Path

from ablate.arguments import Arguments, Parser
from ablate.cli.console import shown, without_controls
from ablate.report.render.grid import printable
from ablate.scheduling.scheduler import needed_runs, run_state
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.store.files import require_within
from ablate.store.study import Study, find_runs, policy_of

FOLLOW_SECONDS = 0.5


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="an id, STUDY/ARM/seedN, STUDY/ARM or STUDY")
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="only the last N lines of each log")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the runs end")
    parser.add_root()


def main(arguments: Arguments) -> int:
    study, runs = find_runs(arguments.run, arguments.root)
    printed: dict[Path, int] = {}
    latest = None
    while True:
        over = not (arguments.follow and _is_at_work(study, runs))
        logs = list(dict.fromkeys(log for run in runs for log in _logs(study, run) if log.exists()))
        for log in logs:
            require_within(log, study.results)
            with log.open("rb") as text:
                text.seek(printed.get(log, 0))
                last = None if log in printed or arguments.lines is None else abs(arguments.lines)
                lines = deque(text, last)
                printed[log] = text.tell()
            if lines and len(logs) > 1 and log != latest:
                print(f"==> {printable(shown(log))} <==")
                latest = log
            # Libraries write colours and redraw progress bars even in a file.
            new = re.sub(r"\r\n?", "\n", b"".join(lines).decode(errors="replace"))
            print(without_controls(new), end="", flush=True)
        if over and not logs:
            raise UserError(f"{arguments.run} has no log, since it has not started; see `ablate status`")
        if over:
            return 0
        time.sleep(FOLLOW_SECONDS)


def _is_at_work(study: Study, runs: list[Run]) -> bool:
    def any_unfinished(some: list[Run]) -> bool:
        return any(run_state(study, run)[0] in ("pending", "running") for run in some)

    # A run that is not needed yet may come to be, but only while another is at work.
    return any_unfinished(runs) and any_unfinished(needed_runs(study))


def _logs(study: Study, run: Run) -> list[Path]:
    """Return the run's own log, and that of whatever else holds it up."""
    if study.plan.standalone:
        return [study.run_folder(run).log]
    warm_start = study.store.start(run.start or "")
    steps = dict.fromkeys(cell.step for cell in (*run.start_cells, *run.cells))
    evaluations = (study.store.evaluation(policy_of(run, step), step) for step in steps)
    troubled = [job.log for job in evaluations if job.record().error or not run.steps]
    return [*([] if warm_start.done else [warm_start.log]), study.run_folder(run).log, *troubled]
