"""The first lines about a study that has been planned."""

from rich.console import Console

from ablate.cli.console import say
from ablate.planning.planner import Planned
from ablate.report.units import counted, listed


def announce(console: Console, planned: Planned) -> None:
    study = planned.study
    plan, done = study.plan, sum(study.state(run)[0] == "done" for run in study.plan.runs)
    size = f"{counted(len(plan.arms), 'arm')} × {counted(len(plan.seeds), 'seed')}"
    metrics = listed(dict.fromkeys(block.metric for block in plan.blocks))
    say(console, f"{plan.name}: {size} on {metrics}, {done} of {counted(len(plan.runs), 'run')} done", "bold")
    for notice in plan.warnings:
        say(console, f"warning: {notice.message}", "yellow")
    warned = {notice.message for notice in plan.warnings}
    for finding in (finding for finding in planned.findings if finding.message not in warned):
        style = "yellow" if finding.severity == "warning" else "dim"
        say(console, f"{finding.severity}: {finding.message}", style)
    for note in planned.notes:
        say(console, note, "yellow")
