"""Step 3 of planning: lists the runs and evaluations of each arm, and gives each its id."""

import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from ablate.dependencies.planned import runs_users_code
from ablate.planning.deciding import require_decidable
from ablate.planning.identity.matcher import Matcher
from ablate.planning.replan import History
from ablate.planning.resolve import ResolvedStudy
from ablate.planning.sweep import ComposedStudy, Request
from ablate.planning.variants import Variant
from ablate.report.units import counted
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Arm, Plan, Setup, run_path
from ablate.spec.version import library_versions
from ablate.store.study import META, START, Study

# A study's own files and folders, which an arm's folder would clash with.
_RESERVED = (START, "csv", "plots", "sbatch", "wandb", "report.html", "summary.csv", META)


def plan_runs(
    request: Request, composed: ComposedStudy, resolved: ResolvedStudy, before: Plan | None
) -> tuple[Study, list[str]]:
    """Return the study with all its runs, and notes on the results of its earlier plan, `before`."""
    arms, resolver = resolved.arms, resolved.resolver
    places = [
        (v, seed, resolved.configs.get((v, seed), arms[v])) for v in arms for seed in composed.seeds.all
    ]
    again = _to_retrain(request.retrain, list(arms), before)
    # These go first, so that no other arm takes what they share, such as the start policy's scores.
    for variant, seed, config in places:
        if again(variant.block, variant.name):
            config.run(seed, again=True, arm=variant.name, path="")
    runs = []
    for variant, seed, config in places:
        path = run_path(variant.block, variant.name, seed)
        setup = None if config is arms[variant] else config.setup
        runs.append(config.run(seed, arm=variant.name, block=variant.block, path=path, setup=setup))

    plan = Plan(
        name=composed.name,
        command=request.command,
        project=str(request.project),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=library_versions(),
        dry_run=request.dry_run,
        quick_test=request.quick_test,
        seeds=composed.seeds.counted,
        margin=composed.margin,
        tuning_seeds=composed.seeds.tuning,
        blocks=resolved.blocks,
        arms=[_arm(variant, config.setup) for variant, config in arms.items()],
        runs=runs,
        display_names=composed.display_names,
    )
    require_decidable(plan)
    study = Study(composed.path, plan)
    notes = History(study, before, resolver, request.reuse, again).carry_over() if before else []
    return study, notes + _unwatched(study, resolver.matcher)


def _to_retrain(
    names: list[str] | None, variants: list[Variant], before: Plan | None
) -> Callable[[str, str], bool]:
    """Return a test of whether `--retrain` means an arm, which is given by its block and its name."""
    arms = [(variant.block, variant.name) for variant in variants]
    arms += [(run.block, run.arm) for run in before.runs if run.fork] if before else []
    rows = {(variant.block, variant.name): variant.row_name for variant in variants}
    short = {(variant.block, variant.name): variant.short_names for variant in variants}

    def spellings(block: str, name: str) -> set[str]:
        own = (name, rows.get((block, name), name), *short.get((block, name), ()))
        return {*own, *(f"{block}/{each}".removeprefix("/") for each in own)}

    known = {spelling for arm in arms for spelling in spellings(*arm)}
    for name in names or ():
        if name not in known:
            raise UserError(f"--retrain {name}: no such arm; {suggest(name, sorted(known))}")
    return lambda block, name: names == [] or bool(spellings(block, name).intersection(names or ()))


def require_free_name(arm: str, block: str) -> None:
    if not block and arm in _RESERVED:
        raise UserError(f"an arm cannot be called {arm}, which a study's folder uses; rename it")


def _arm(variant: Variant, setup: Setup) -> Arm:
    require_free_name(variant.name, variant.block)
    overrides = [str(change) for change in variant.changes]
    return Arm(
        name=variant.name,
        block=variant.block,
        overrides=overrides,
        swept=variant.swept,
        setup=setup,
        control=variant.control,
        tuned=variant.tuned,
        candidate_for=variant.row_name if variant.tuned else None,
    )


def _unwatched(study: Study, matcher: Matcher) -> list[str]:
    """Return notes on what may change without a later command noticing."""
    plan, notes = study.plan, []
    own = [run for run in plan.runs if runs_users_code(plan.setup_of(run).inputs)]
    count = sum(run.id in matcher.adopted for run in own)
    if count:
        notes.append(
            f"{counted(count, 'run')} of this study came from ablate 0.1, which did not record what a "
            "reward reads. From now on, ablate notices changes to the files and variables that the code "
            "names literally; after you change any other, give --retrain"
        )
    commands = {
        plan.setup_of(run).config["train"]["command"] for run in own if not study.run_folder(run).done
    }
    if any(command and "python" not in Path(shlex.split(command)[0]).name for command in commands):
        notes.append(
            "train.command: ablate notices changes to the files that its Python processes read or its shell "
            "scripts name. It does not see what other programs read; list such files in task.files"
        )
    return notes
