"""What every command that starts work does once it has a plan."""

import shlex

from rich.console import Console

from ablate.cli.console import count, say, shown
from ablate.cli.progress import ProgressDisplay
from ablate.cli.table import show
from ablate.launch import session
from ablate.launch.jobs import jobs_of
from ablate.launch.wrap_up import wrap_up
from ablate.store.study import Study
from ablate.study.planner import Planned
from ablate.study.saving import save


def announce(console: Console, planned: Planned) -> None:
    study = planned.study
    plan, done = study.plan, sum(study.state(run)[0] == "done" for run in study.plan.runs)
    size = f"{count(len(plan.arms), 'arm')} × {count(len(plan.seeds), 'seed')}"
    say(console, f"{plan.name}: {size}, {done} of {count(len(plan.runs), 'run')} done", "bold")
    for notice in plan.warnings:
        say(console, f"warning: {notice.message}", "yellow")
    warned = {notice.message for notice in plan.warnings}
    for finding in (finding for finding in planned.findings if finding.message not in warned):
        style = "yellow" if finding.severity == "warning" else "dim"
        say(console, f"{finding.severity}: {finding.message}", style)
    for note in planned.notes:
        say(console, note, "yellow")


def launch(console: Console, planned: Planned, detach: bool) -> int:
    """Do what is missing, show the table, and return the exit status."""
    session.check_launcher(planned.study, planned.launcher)
    announce(console, planned)
    study, train = save(planned), planned.train
    started = session.begin(study, planned.launcher, train)
    name = shlex.quote(shown(study.path))
    if started and detach:
        session.detach(started)
        say(console, f"Running in the background. Follow it with `ablate status {name} --watch`.")
        return 0
    if started:
        try:
            with ProgressDisplay(console, jobs_of(study, train)) as display:
                session.follow(started, display.poll)
        except KeyboardInterrupt:
            if planned.launcher.kind == "slurm":
                say(
                    console, f"Stopped watching; the jobs go on. To stop them: ablate cancel {name}", "yellow"
                )
            else:
                say(console, "Stopped. The same command carries on from here.", "yellow")
            raise
    return conclude(console, study, train)


def conclude(console: Console, study: Study, train: list[str] | None) -> int:
    report, tracked = wrap_up(study)
    show(console, report)
    if tracked:
        say(console, tracked, "yellow")
    say(console, f"Written to {shown(study.path)}", "dim")
    wanted = [job for job in jobs_of(study, train) if job.wanted and not job.done()]
    # A checkpoint that was never saved cannot be evaluated. The report lists it; it is nobody's failure.
    return int(any(job.folder.ended() or job.outstanding() for job in wanted))
