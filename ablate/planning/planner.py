"""Turns a request into a frozen study, and saves it. Every arm is checked before anything starts."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ablate.dependencies.planned import runs_users_code
from ablate.planning.hydra.compose import Composer, depends_on_seed
from ablate.planning.hydra.overrides import Change
from ablate.planning.identity.matcher import Matcher
from ablate.planning.launchers import compose_launcher
from ablate.planning.lint.design import Member, design_warnings
from ablate.planning.lint.power import size_advice
from ablate.planning.replan import History, relocated
from ablate.planning.resolve import Freezer, Frozen, too_many_cells
from ablate.planning.sweep import Request, Variant, expand, require_few_runs
from ablate.planning.validate import describe_block, require_rankable
from ablate.report.units import counted
from ablate.spec.config import Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.launcher import LauncherConfig
from ablate.spec.libraries import require_extra
from ablate.spec.limits import MAX_CELLS
from ablate.spec.plan import Arm, Block, Finding, Notice, Plan, Run, escape, run_path
from ablate.spec.version import library_versions
from ablate.store.claims import Claims
from ablate.store.files import remove
from ablate.store.root import Store
from ablate.store.study import META, START, Study
from ablate.store.view import unlink_replaced, write_configs

# A study's own files and folders, which an arm's folder would clash with.
_RESERVED = (START, "csv", "plots", "sbatch", "wandb", "report.html", "summary.csv", META)


@dataclass
class Planned:
    study: Study
    launcher: LauncherConfig
    matcher: Matcher  # it holds the records of the work to come, until the plan is saved
    before: Plan | None = None  # what the study's folder held
    notes: list[str] = field(default_factory=list)  # on finished runs that it replaces or leaves out
    train: list[str] | None = None  # the ids of the only runs to train; None for all
    arms: list[Member] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # on the design; the plan keeps its warnings


def plan_study(request: Request) -> Planned:
    composer = Composer(request.project)
    design = expand(request, composer)
    launcher = compose_launcher(design.launcher, request.project)
    shared = [
        Change("launcher", launcher.model_dump()),
        *([Change("seeds", design.seeds)] if design.seeds else []),
    ]
    settings = [composer.settings([*variant.changes, *shared]) for variant in design.variants]
    first = composer.resolve(settings[0])
    if first.tracking.backend == "wandb":
        require_extra("wandb", "tracking=wandb")
    seeds = list(dict.fromkeys(first.seeds))
    require_few_runs(len(settings) * len(seeds))
    name = (first.name or design.name) + "-quick" * request.quick_test
    store = Store(request.project / Path(first.root).expanduser())
    store.create()

    # Each arm is resolved once, unless its config reads the seed.
    configs: dict[tuple[int, int], Config] = {}
    for number, tree in enumerate(settings):
        tree |= {"name": name, "seeds": seeds, "root": str(store.root)}
        for seed in seeds if depends_on_seed(tree) else seeds[:1]:
            configs[number, seed] = composer.resolve(tree, seed)
    path = store.root / escape(name)
    before = _earlier_plan(path)
    freezer = Freezer(store, request.project, request.quick_test, launcher)
    freezer.matcher.shown = shown_results(before) if before else {}
    frozen = dict(zip(configs, freezer.freeze(list(configs.values()), trains=not design.probe), strict=True))

    _require_few_cells([frozen[number, seeds[0]] for number in range(len(settings))], len(seeds))
    leading = [(variant, frozen[number, seeds[0]]) for number, variant in enumerate(design.variants)]
    members = [Member(*arm, tree) for arm, tree in zip(leading, settings, strict=True)]
    blocks = _blocks(leading, first.baseline, picked=bool(request.experiments))
    findings = design_warnings(members, blocks, request.project)
    places = [
        (variant, seed, frozen.get((number, seed), own), own)
        for number, (variant, own) in enumerate(leading)
        for seed in seeds
    ]
    again = _to_retrain(request.retrain, design.variants, before)
    # These go first, so that no other arm takes what they share, such as the start policy's scores.
    for variant, seed, config, _ in places:
        if again(variant.block, variant.name):
            config.run(seed, again=True, arm=variant.name, path="")
    plan = Plan(
        name=name,
        command=request.command,
        project=str(request.project),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=library_versions(),
        dry_run=request.dry_run,
        quick_test=request.quick_test,
        seeds=seeds,
        blocks=blocks,
        arms=[_arm(variant, own) for variant, own in leading],
        runs=[
            _run(variant, seed, config, shares_setup=config is own) for variant, seed, config, own in places
        ],
        warnings=[Notice(code=f.code, message=f.message) for f in findings if f.severity == "warning"],
    )
    study, notes = Study(path, plan), []
    if before:
        history = History(study, before, freezer, request.reuse, lambda run: again(run.block, run.arm))
        notes = history.carry_over()
    notes += unwatched(study, freezer.matcher)
    findings += size_advice(plan, members)
    return Planned(study, launcher, freezer.matcher, before, notes, arms=members, findings=findings)


def shown_results(plan: Plan) -> dict[str, dict[str, Any]]:
    """Return the config behind each result of a plan, by the result's id."""
    shown: dict[str, dict[str, Any]] = {}
    for run in plan.runs:
        results = [run.id, run.start, *(cell.id for cell in (*run.start_cells, *run.cells))]
        shown |= dict.fromkeys(filter(None, results), plan.setup_of(run).config)
    return shown


def unwatched(study: Study, matcher: Matcher) -> list[str]:
    """Return notes on what may change without a later command noticing."""
    plan, notes = study.plan, []
    own = [run for run in plan.runs if runs_users_code(plan.setup_of(run).inputs)]
    if count := sum(run.id in matcher.adopted for run in own):
        notes.append(
            f"{counted(count, 'run')} of this study came from ablate 0.1, which did not watch what a reward "
            "reads. The files and variables that its code spells out count from now on; after you change "
            "another, give --retrain"
        )
    commands = {
        plan.setup_of(run).config["train"]["command"] for run in own if not study.run_folder(run).done
    }
    if any(command and "python" not in Path(shlex.split(command)[0]).name for command in commands):
        notes.append(
            "train.command: what its Python processes read counts, and the files that its shell scripts "
            "name. What other programs read does not; list such files in task.files"
        )
    return notes


def _earlier_plan(path: Path) -> Plan | None:
    if not (path / META).exists():
        return None
    study = Study.open(path)
    if study.plan.standalone or study.is_copy:
        kind = "an imported study" if study.plan.standalone else "a copy of a study, with its results"
        raise UserError(f"{path} holds {kind}; choose another with name=")
    return relocated(study.plan, study)


def _to_retrain(
    names: list[str] | None, variants: list[Variant], before: Plan | None
) -> Callable[[str, str], bool]:
    """Return a test of whether `--retrain` means an arm, which is given by its block and its name."""
    arms = [(variant.block, variant.name) for variant in variants]
    arms += [(run.block, run.arm) for run in before.runs if run.fork] if before else []
    known = {spelling for block, name in arms for spelling in (name, f"{block}/{name}".removeprefix("/"))}
    for name in names or ():
        if name not in known:
            raise UserError(f"--retrain {name}: no such arm; {suggest(name, sorted(known))}")
    return lambda block, name: (
        names is not None and (not names or name in names or f"{block}/{name}" in names)
    )


def require_free_name(arm: str, block: str) -> None:
    if not block and arm in _RESERVED:
        raise UserError(f"an arm cannot be called {arm}, which a study's folder uses; rename it")


def _require_few_cells(arms: list[Frozen], seeds: int) -> None:
    if (cells := seeds * sum(arm.cell_count for arm in arms)) > MAX_CELLS:
        raise too_many_cells(cells)


def _arm(variant: Variant, frozen: Frozen) -> Arm:
    require_free_name(variant.name, variant.block)
    overrides = [str(change) for change in variant.changes]
    return Arm(
        name=variant.name, block=variant.block, overrides=overrides, swept=variant.swept, setup=frozen.setup
    )


def _run(variant: Variant, seed: int, frozen: Frozen, shares_setup: bool) -> Run:
    path = run_path(variant.block, variant.name, seed)
    setup = None if shares_setup else frozen.setup
    return frozen.run(seed, arm=variant.name, block=variant.block, path=path, setup=setup)


def _blocks(arms: list[tuple[Variant, Frozen]], baseline: str | None, picked: bool) -> list[Block]:
    blocks = []
    for label in dict.fromkeys(variant.block for variant, _ in arms):
        members = {variant.name: (variant, frozen) for variant, frozen in arms if variant.block == label}
        named = (n for n, (variant, _) in members.items() if baseline in (n, variant.swept.get("arm", n)))
        chosen = next(named, None)
        if baseline and not chosen and not picked:
            raise UserError(f"baseline={baseline}: no such arm; {suggest(baseline, members)}")
        chosen = chosen or next(iter(members))
        block = describe_block(label, chosen, members[chosen][1].config, members[chosen][1].facts)
        for name, (_, frozen) in members.items():
            own = describe_block(label, chosen, frozen.config, frozen.facts)
            if own.datasets != block.datasets or block.columns[0] not in own.directions:
                raise UserError(
                    f"the arms {chosen} and {name} differ in benchmarks or metrics, so they share no table; "
                    "name the key that separates them as by=KEY"
                )
        if members[chosen][1].trains:
            require_rankable(block, members[chosen][1].config, members[chosen][1].facts, len(members))
        blocks.append(block)
    return blocks


DRY_RUN_SUFFIX = "-dry_run"


def save(planned: Planned) -> Study:
    """A dry run goes beside a study that was really launched, and leaves that one as it is."""
    study = planned.study
    with Claims(study.store.path / "saving" / study.path.name).held():
        return _save(planned)


def _save(planned: Planned) -> Study:
    study, before = planned.study, planned.before
    beside = study.path.with_name(study.path.name + DRY_RUN_SUFFIX)
    if (beside / META).exists() and Study.open(beside).plan.dry_run:
        remove(beside)
    if not study.plan.dry_run:
        planned.matcher.commit()
    if before and not before.dry_run:
        if study.plan.dry_run:
            study, before = Study(beside, study.plan), None
        else:
            _keep_new_forks(study, before)
            study.write_set_aside(left_out(study, before))
    if before:
        unlink_replaced(study, before)
    study.save()
    write_configs(study)
    return study


def _keep_new_forks(study: Study, before: Plan) -> None:
    """Take into the plan the forks that other commands have saved while this one was planning."""
    if not (study.path / META).exists():
        return
    plan, saved = study.plan, Study.open(study.path).plan
    known = {run.path for run in (*before.runs, *plan.runs)}
    blocks = {block.label for block in plan.blocks}
    for run in saved.runs:
        if run.fork and run.path not in known and run.block in blocks:
            plan.runs.append(run.model_copy(update={"setup": saved.setup_of(run)}))
            if all((arm.block, arm.name) != (run.block, run.arm) for arm in plan.arms):
                plan.arms.append(saved.arm_of(run))


def left_out(study: Study, before: Plan) -> list[Run]:
    """What earlier commands for this study had, and this one does not ask for.

    Running a few arms, or leaving out a benchmark, narrows the table. It must not hand the rest to `gc`. A
    finished run that is being replaced stays too, until the new one is finished.
    """
    # A fork whose folder the user has deleted is given up.
    shown = [run for run in before.runs if not run.fork or (study.path / run.path).is_dir()]
    earlier = [*study.set_aside(), *(run.model_copy(update={"setup": before.setup_of(run)}) for run in shown)]
    now = {run.path: run for run in study.plan.runs}
    kept = []
    for old in earlier:
        new = now.get(old.path)
        if new is None:
            if study.run_folder(old).path.exists() or not old.steps:
                kept.append(old)
        elif new.id == old.id:
            asked = {(cell.step, cell.dataset) for cell in (*new.start_cells, *new.cells)}
            own = [cell for cell in old.cells if (cell.step, cell.dataset) not in asked]
            start = [cell for cell in old.start_cells if (cell.step, cell.dataset) not in asked]
            if own or start:
                kept.append(old.model_copy(update={"cells": own, "start_cells": start}))
        elif study.run_folder(old).done and not study.run_folder(new).done:
            kept.append(old)
    return kept
