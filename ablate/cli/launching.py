"""What every command that starts work does once it has a plan: a dry run, or a launch with its table."""

import shlex

from rich.console import Console
from rich.table import Table

from ablate.cli.console import listing, make_console, plain, print_within, say, shown
from ablate.cli.sharing import saving_lines
from ablate.cli.standing import outlook, size
from ablate.launch.backends.base import backend_for
from ablate.planning.placement import placement
from ablate.planning.planner import Planned, notices, save
from ablate.report.cost import cost_line, costs
from ablate.report.units import counted, listed
from ablate.scheduling.needs import run_range
from ablate.scheduling.scheduler import States, is_finished, needed_runs
from ablate.spec.schema import flatten
from ablate.store.study import Study

MOST_ROWS = 60
_NO_DIFFERENCE = ("reward.default_weight", "launcher.", "seed")


def carry_out(planned: Planned, in_background: bool) -> int:
    """Do what is missing and show the table, or only show a dry run. Return the exit status."""
    console = make_console()
    _announce(console, planned)
    if planned.study.plan.dry_run:
        _dry_run(console, planned)
        return 0
    return _launch(console, planned, in_background)


def _launch(console: Console, planned: Planned, in_background: bool) -> int:
    from ablate import api  # only now, since a dry run has no use for the report, NumPy or SciPy
    from ablate.cli.progress import ProgressDisplay
    from ablate.cli.table import show
    from ablate.launch.session import detach

    launch = api.start(planned)
    name = shlex.quote(shown(planned.study.path))
    told: set[str] = set()

    def tell_notes() -> None:
        for note in api.new_notes(launch, told) if launch else ():
            say(console, note, "yellow")

    def poll(now: States) -> None:
        display.poll(now)
        tell_notes()

    tell_notes()
    if launch and in_background:
        detach(launch)
        say(console, f"Running in the background. Follow it with `ablate status {name} --watch`.")
        return 0
    if launch:
        try:
            with ProgressDisplay(console, launch.study) as display:
                api.follow(launch, poll)
        except KeyboardInterrupt:
            message = "Stopped. Run the same command to continue from here."
            if backend_for(planned.launcher).has_queue:
                message = f"Stopped watching; the jobs go on. To stop them: ablate cancel {name}"
            say(console, message, "yellow")
            raise
    ending = api.finish(planned, launch)
    show(console, ending.report)
    if spent := cost_line(costs(planned.study)):
        say(console, spent, "dim")
    for note in ending.notes:
        say(console, note, "yellow")
    say(console, f"Written to {shown(planned.study.path)}", "dim")
    return 1 if ending.failures else 0


def _announce(console: Console, planned: Planned) -> None:
    plan = planned.study.plan
    needed, (fewest, most) = needed_runs(planned.study), run_range(plan)
    done = sum(is_finished(planned.study, run) for run in needed)
    metrics = listed(dict.fromkeys(block.metric for block in plan.blocks))
    runs = ("at least " if plan.margin and done < len(needed) < most else "") + counted(
        max(len(needed), fewest), "run"
    )
    say(console, f"{plan.name}: {size(plan)} on {metrics}, {done} of {runs} done", "bold")
    for line in (
        [*outlook(plan, len(needed)), *placement(planned)] if plan.dry_run or done < len(needed) else []
    ):
        say(console, line)
    for line in saving_lines(planned.study, planned.train) if done < len(needed) else []:
        say(console, line)
    for severity, message in notices(planned):
        line = message if severity == "note" else f"{severity}: {message}"
        say(console, line, "dim" if severity == "info" else "yellow")


def _dry_run(console: Console, planned: Planned) -> None:
    study = save(planned)
    print_within(console, [_arms_table(study)])
    scripts = backend_for(planned.launcher).write_scripts(study, planned.launcher)
    if scripts:
        say(console, f"sbatch scripts: {shown(scripts)}")
    say(console, f"Nothing was started. Each run's config.json is under {shown(study.path)}", "dim")


def _arms_table(study: Study) -> Table:
    plan, needed = study.plan, needed_runs(study)
    settings = {(arm.block, arm.name): flatten(arm.setup.config) for arm in plan.arms if arm.setup}
    baselines = {block.label: settings[block.label, block.baseline] for block in plan.blocks}
    table = listing("arm", "done", "differs from the baseline in")
    for arm in plan.arms[:MOST_ROWS]:
        own, baseline = settings[arm.block, arm.name], baselines[arm.block]
        keys = [key for key in {**baseline, **own} if own.get(key) != baseline.get(key)]
        keys = [key for key in keys if not key.startswith(_NO_DIFFERENCE)]
        differences = " ".join(f"{key}={_short(own.get(key))}" for key in keys)
        weights = " ".join(
            f"{k.rpartition('.')[2]}={v:g}" for k, v in own.items() if k.startswith("reward.weights.")
        )
        runs = [run for run in needed if (run.block, run.arm) == (arm.block, arm.name)]
        done = sum(is_finished(study, run) for run in runs)
        text = plain(f"(baseline) {weights}", "dim") if own is baseline else plain(differences or "nothing")
        table.add_row(plain("/".join(filter(None, [arm.block, arm.name]))), f"{done}/{len(runs)}", text)
    if len(plan.arms) > MOST_ROWS:
        table.add_row(f"and {len(plan.arms) - MOST_ROWS} more")
    return table


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "null" if value is None else str(value)
