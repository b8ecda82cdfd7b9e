"""Live progress: a table on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from ablate.cli.console import duration, plain, say, shown
from ablate.cli.standing import progress_lines
from ablate.launch.backends.base import OnPoll
from ablate.scheduling.graph import Job
from ablate.scheduling.scheduler import States, needs_of, outstanding, shown_state
from ablate.spec.plan import State
from ablate.store.jobs import CheckFolder, Progress
from ablate.store.study import Study

REFRESH_SECONDS = 0.5
LINE_SECONDS = 30  # between two lines about the same job, where there is no terminal


def describe(unit: str, progress: Progress | None) -> str:
    if progress is None:
        return "starting"
    parts = [f"{unit} {progress.done}/{progress.total}"]
    if progress.reward is not None:
        parts.append(f"reward {progress.reward:.3f}")
    if progress.seconds_left is not None:
        parts.append(f"{duration(progress.seconds_left)} left")
    return "  ".join(parts)


class ProgressDisplay:
    """Shows each job that it finds outstanding, and the choices and looks of `study` as they are made."""

    def __init__(self, console: Console, study: Study | None = None) -> None:
        self._console = console
        self._needs = needs_of(study) if study and study.plan.is_adaptive else None
        self._standing = progress_lines(self._needs.standing()) if self._needs else []
        self._latest: States = {}
        self._states: dict[Job, State] = {}
        self._restarts_told: dict[str, int] = {}
        self._told: dict[str, float] = {}
        self._refreshed = 0.0
        self._live = (
            Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised is None:
            self._refresh()
        if self._live:
            self._live.stop()

    def poll(self, now: States) -> None:
        for job in outstanding(now):
            if job not in self._states:
                self._states[job] = "pending"
                self._restarts_told[job.key] = len(job.folder.record().restarts)
        self._latest = now
        if time.monotonic() - self._refreshed >= REFRESH_SECONDS:
            self._refresh()

    def _refresh(self) -> None:
        self._refreshed = time.monotonic()
        for job, state in self._states.items():
            if state in ("pending", "running"):
                self._follow(job)
        if self._needs:
            before, self._standing = self._standing, progress_lines(self._needs.standing())
            for line in (line for line in self._standing if line not in before):
                say(self._console, line, "bold")
        if self._live:
            self._live.update(self._table(), refresh=True)

    def _follow(self, job: Job) -> None:
        state = self._states[job] = shown_state(self._latest[job])
        if state != "pending":
            self._tell_restarts(job)
        if state in ("failed", "diverged"):
            cause = job.folder.record().error
            say(self._console, f"{job.label} {state}: {cause}\n  log: {shown(job.folder.log)}", "red")
        elif state == "cancelled" or (state == "done" and (job.stage != "evaluate" or not self._live)):
            say(self._console, f"{job.label} {state}", "green" if state == "done" else "yellow")
        elif state == "running":
            progress = job.folder.progress()
            due = time.monotonic() - self._told.get(job.key, -LINE_SECONDS) >= LINE_SECONDS
            if not self._live and due and progress and progress.seconds_left is not None:
                self._told[job.key] = time.monotonic()
                say(self._console, f"{job.label}  {describe(job.unit, progress)}")

    def _tell_restarts(self, job: Job) -> None:
        """Name the cause of each restart. Whole attempts may have come and gone since the last look."""
        for cause in job.folder.record().restarts[self._restarts_told[job.key] :]:
            self._restarts_told[job.key] += 1
            say(self._console, f"{job.label} continues after this problem: {cause}", "yellow")

    def _table(self) -> Group:
        table = Table.grid(padding=(0, 2))
        for job, state in self._states.items():
            if state == "running":
                progress = job.folder.progress()
                done, total = (progress.done, progress.total) if progress else (0, 1)
                bar = ProgressBar(total, done, width=24)
                table.add_row(plain(job.label), bar, plain(describe(job.unit, progress)))
        counts = []
        for name, stage in (("runs", "train"), ("evaluations", "evaluate")):
            states = [state for job, state in self._states.items() if job.stage == stage]
            counts.append(f"{name} {states.count('done')}/{len(states)}")
        return Group(table, plain("  ".join(counts), "dim"))


@dataclass
class CheckDisplay:
    console: Console

    @contextmanager
    def warm_start(self) -> Iterator[OnPoll]:
        say(self.console, "Making the start policy first. The sweep will use it too.", "dim")
        with ProgressDisplay(self.console) as display:
            yield display.poll

    @contextmanager
    def sampling(self, folders: list[CheckFolder]) -> Iterator[Callable[[], None]]:
        def state() -> str:
            for progress in (folder.progress() for folder in folders):
                if progress and progress.done < progress.total:
                    return f"sampling  {describe('group', progress)}"
            return "sampling, scoring and timing"

        told = time.monotonic()

        def poll() -> None:
            nonlocal told
            status.update(plain(state(), "dim"))
            if not self.console.is_terminal and time.monotonic() - told >= LINE_SECONDS:
                told = time.monotonic()
                say(self.console, state())

        with self.console.status("") as status:
            yield poll
