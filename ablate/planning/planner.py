"""Turns a request into a plan, and saves it. Every arm is checked before anything starts."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ablate.planning.identity.matcher import Matcher
from ablate.planning.lint.design import Member, lint_study
from ablate.planning.lint.size import size_findings
from ablate.planning.memory.findings import Needs, memory_findings, memory_of
from ablate.planning.replan import relocated
from ablate.planning.resolve import complete_weights, resolve_study
from ablate.planning.runs import plan_runs
from ablate.planning.sweep import Request, compose_study
from ablate.report.results import grouped
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import Finding, Plan, Run
from ablate.store.claims import Claims
from ablate.store.files import remove
from ablate.store.study import META, Study
from ablate.store.view import unlink_replaced, write_configs

DRY_RUN_SUFFIX = "-dry_run"
# Hydra's plugins and parsers, and OmegaConf's resolvers, exist once in a process and have no locks.
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class Planned:
    """A study that is planned, and not yet saved."""

    study: Study
    launcher: LauncherConfig
    matcher: Matcher  # it holds the records of the work to come, until the plan is saved
    before: Plan | None = None  # what the study's folder held
    notes: list[str] = field(default_factory=list)  # on finished runs that it replaces or leaves out
    train: list[str] | None = None  # the ids of the only runs to train; None for all
    arms: list[Member] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # on the design; the plan keeps its warnings
    memory: list[Needs] = field(default_factory=list)


def plan_study(request: Request) -> Planned:
    """Plan a study, or raise `UserError`. Any thread may call this; calls take turns.

    Example:
        study = save(plan_study(Request(["reward=baseline,uniform", "seed=1,2,3"], multirun=True)))
    """
    with _ONE_AT_A_TIME:
        # 1. The sweep becomes arms, each with a validated config.
        composed = compose_study(request, partial(complete_weights, request))
        before = _earlier_plan(composed.path)
        # 2. Their inputs are pinned, and the preflight tries their code, data and model.
        resolved = resolve_study(request, composed, shown_results(before) if before else {})
        # 3. Each run and evaluation gets the id of a stored result that is still good, or a new one.
        study, notes = plan_runs(request, composed, resolved, before)
        # 4. What is legal, and probably not meant, becomes a finding.
        arms = [Member(variant, arm, composed.settings[variant]) for variant, arm in resolved.arms.items()]
        findings = [*lint_study(arms, study.plan), *size_findings(arms, _ranked_on_the_task(study.plan))]
        findings += _of_trials(arms)
        # 5. So does the GPU memory that each arm needs. It depends on the machine, so the plan leaves it out.
        memory = memory_of(arms, composed.launcher, request.dry_run)
        findings += memory_findings(memory, arms)
    matcher, launcher = resolved.resolver.matcher, composed.launcher
    return Planned(study, launcher, matcher, before, notes, arms=arms, findings=findings, memory=memory)


def notices(planned: Planned) -> Iterator[tuple[str, str]]:
    """Yield what to tell before a launch, each message with `warning`, `info` or `note` before it."""
    warnings = [notice.message for notice in planned.study.plan.warnings]
    yield from (("warning", message) for message in warnings)
    yield from ((f.severity, f.message) for f in planned.findings if f.message not in warnings)
    yield from (("note", note) for note in planned.notes)


def save(planned: Planned) -> Study:
    """Write the plan to the study's folder, and return the study.

    A dry run goes beside a study that was really launched, and leaves that one as it is.
    """
    with Claims(planned.study.store.path / "saving" / planned.study.path.name).held():
        return _save(planned)


def shown_results(plan: Plan) -> dict[str, dict[str, Any]]:
    """Return the config behind each result of a plan, by the result's id."""
    shown: dict[str, dict[str, Any]] = {}
    for run in plan.runs:
        results = [run.id, run.start, *(cell.id for cell in (*run.start_cells, *run.cells))]
        shown |= dict.fromkeys(filter(None, results), plan.setup_of(run).config)
    return shown


def _of_trials(arms: list[Member]) -> list[Finding]:
    """Return what the trials of the components found. The plan leaves it out: real completions will tell."""
    warned = grouped((message, arm.label) for arm in arms for message in arm.frozen.facts.trial_warnings)
    return [Finding(code="component_trial", arms=own, message=message) for message, own in warned.items()]


def _ranked_on_the_task(plan: Plan) -> Plan:
    """Return the plan without the blocks whose verdicts do not rest on the task's own questions."""
    return plan.model_copy(update={"blocks": [b for b in plan.blocks if not b.is_ranked_by_harness]})


def _earlier_plan(path: Path) -> Plan | None:
    if not (path / META).exists():
        return None
    study = Study.open(path)
    if study.plan.standalone or study.is_copy:
        kind = "an imported study" if study.plan.standalone else "a copy of a study, with its results"
        raise UserError(f"{path} holds {kind}; choose another with name=")
    return relocated(study.plan, study)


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
            study.write_set_aside(_left_out(study, before))
    if before:
        unlink_replaced(study, before)
    study.save()
    needed = {run.path for run in needed_runs(study)}
    write_configs(
        study, [run for run in study.plan.runs if run.path in needed or (study.path / run.path).exists()]
    )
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


def _left_out(study: Study, before: Plan) -> list[Run]:
    """Return the runs that earlier commands for this study had, and that this one does not ask for.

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
