"""What every command that starts work does once it has a plan."""

import shlex

from rich.console import Console

from ablate.cli.announcing import announce
from ablate.cli.console import say, shown
from ablate.cli.progress import ProgressDisplay
from ablate.cli.table import show
from ablate.launch import session
from ablate.launch.jobs import jobs_of
from ablate.launch.wrap_up import wrap_up
from ablate.planning.planner import Planned, save, shown_results
from ablate.store.study import Study


def launch(console: Console, planned: Planned, detach: bool) -> int:
    """Do what is missing, show the table, and return the exit status."""
    session.check_launcher(planned.study, planned.launcher)
    announce(console, planned)
    study, train = save(planned), planned.train
    started = session.begin(study, planned.launcher, train, planned.matcher.sources())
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
    status = conclude(console, study, train)
    if started and (changes := planned.matcher.changed_since(shown_results(study.plan))):
        advice = "The table is of the inputs as they were; run the command again to bring it up to date"
        say(console, f"Since this command began, {'; '.join(changes[:4])}. {advice}", "yellow")
    return status


def conclude(console: Console, study: Study, train: list[str] | None) -> int:
    report, tracked = wrap_up(study)
    show(console, report)
    if tracked:
        say(console, tracked, "yellow")
    say(console, f"Written to {shown(study.path)}", "dim")
    wanted = [job for job in jobs_of(study, train) if job.wanted and not job.done()]
    # A checkpoint that was never saved cannot be evaluated. The report lists it; it is nobody's failure.
    return int(any(job.folder.ended() or job.outstanding() for job in wanted))
