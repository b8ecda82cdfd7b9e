"""Shows a plan without starting it."""

from rich.console import Console
from rich.table import Table

from ablate.cli.announcing import announce
from ablate.cli.console import listing, plain, print_within, say, shown
from ablate.launch.slurm.submission import write_scripts
from ablate.planning.planner import Planned, save
from ablate.spec.schema import flatten
from ablate.store.study import Study

MOST_ROWS = 60
_NO_DIFFERENCE = ("reward.default_weight", "launcher.", "seed")


def dry_run(console: Console, planned: Planned) -> int:
    announce(console, planned)
    study = save(planned)
    print_within(console, [_arms_table(study)])
    if planned.launcher.kind == "slurm":
        say(console, f"sbatch scripts: {shown(write_scripts(study, planned.launcher)[0].parent)}")
    say(console, f"Nothing was started. Each run's config.json is under {shown(study.path)}", "dim")
    return 0


def _arms_table(study: Study) -> Table:
    plan = study.plan
    settings = {(arm.block, arm.name): flatten(arm.setup.config) for arm in plan.arms if arm.setup}
    baselines = {block.label: settings[block.label, block.baseline] for block in plan.blocks}
    table = listing("arm", "done", "differs from the baseline in")
    for arm in plan.arms[:MOST_ROWS]:
        own, baseline = settings[arm.block, arm.name], baselines[arm.block]
        keys = [key for key in {**baseline, **own} if own.get(key) != baseline.get(key)]
        differences = " ".join(
            f"{key}={_short(own.get(key))}" for key in keys if not key.startswith(_NO_DIFFERENCE)
        )
        weights = " ".join(
            f"{k.rpartition('.')[2]}={v:g}" for k, v in own.items() if k.startswith("reward.weights.")
        )
        runs = [run for run in plan.runs if (run.block, run.arm) == (arm.block, arm.name)]
        done = sum(study.state(run)[0] == "done" for run in runs)
        text = plain(f"(baseline) {weights}", "dim") if own is baseline else plain(differences or "nothing")
        table.add_row(plain("/".join(filter(None, [arm.block, arm.name]))), f"{done}/{len(runs)}", text)
    if len(plan.arms) > MOST_ROWS:
        table.add_row(f"and {len(plan.arms) - MOST_ROWS} more")
    return table


def _short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "null" if value is None else str(value)
