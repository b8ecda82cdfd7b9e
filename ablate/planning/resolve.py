"""Resolves a config: pins its inputs, asks the preflight about its code, and lists its runs and cells."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from ablate.dependencies.adoption import presumed_journal
from ablate.dependencies.planned import runs_users_code
from ablate.dependencies.present import Present
from ablate.dependencies.records import Record
from ablate.planning.identity.ids import (
    Needs,
    evaluation_identity,
    plan_cells,
    run_identity,
    start_identity,
    training_stages,
    with_traits,
)
from ablate.planning.identity.matcher import Matcher, Progress, Wanted
from ablate.planning.identity.servers import describe_services, with_passage_counts
from ablate.planning.preflight.client import Facts, gather_facts
from ablate.planning.validate import complete
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest, input_key, map_inputs
from ablate.spec.ids import identity as identity_of
from ablate.spec.launcher import LauncherConfig
from ablate.spec.limits import MAX_CELLS
from ablate.spec.plan import Cell, Lineage, Run, Setup
from ablate.spec.reader import read_json
from ablate.spec.schema import ModelT, Role, flatten
from ablate.store.files import try_json
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.store.runs import RunFolder
from ablate.tasks.loading import trained_part
from ablate.trainers.batches import has_router_loss, split_dependence
from ablate.trainers.resume import family_of


@dataclass
class Frozen:
    """It serves any number of seeds."""

    config: Config
    facts: Facts
    setup: Setup
    trains: bool
    needs: Needs
    matcher: Matcher
    presumed_journal: Callable[[], list[Any]]  # for a result that was stored without one

    def __post_init__(self) -> None:
        self._store = self.matcher.present.store
        self._evaluations: dict[tuple[str, int | None], tuple[Record, str]] = {}

    def run(
        self,
        seed: int,
        again: bool = False,
        fork: Lineage | None = None,
        start: str | None = None,
        **place: Any,
    ) -> Run:
        """Plan the run at `seed`. With `again`, it is trained and evaluated anew whatever is stored."""
        start = start or self.start_id
        if not self.trains:
            run_id, steps = digest([start, self.setup.identity, seed]), 0
        else:
            run_id, steps = self._run_id(seed, again, fork, start), self.config.train.max_steps
        return self.evaluated(Run(seed=seed, id=run_id, steps=steps, start=start, fork=fork, **place), again)

    def evaluated(self, run: Run, again: bool = False) -> Run:
        """Return `run` with the cells that this config's evaluation settings ask of it."""
        assert run.start and run.steps is not None
        self.setup.verdicts = self._verdicts(again)
        if not run.steps:
            seed = run.seed if self.config.eval.temperature else None
            return run.model_copy(update={"cells": self._cells(run.start, [0], again, seed)})
        every, forked_at = self.config.eval.every or run.steps, run.fork.step if run.fork else 0
        count = run.steps // every * len(self.facts.eval_rows)
        if count > MAX_CELLS:
            raise too_many_cells(count)
        steps = [*(step for step in range(every, run.steps, every) if step > forked_at), run.steps]
        cells, start_cells = self._cells(run.id, steps, again), self._cells(run.start, [0], again)
        return run.model_copy(update={"cells": cells, "start_cells": start_cells})

    @property
    def cell_count(self) -> int:
        """Of one run."""
        steps = self.config.train.max_steps if self.trains else 1
        return math.ceil(steps / (self.config.eval.every or steps)) * len(self.facts.eval_rows)

    @cached_property
    def evaluation(self) -> list[Any]:
        return evaluation_identity(self.config, self.setup.eval_inputs, self.facts.traits)

    @cached_property
    def start_id(self) -> str:
        identity, record = start_identity(self.config, self.setup.inputs), self.needs.of_start()
        if self.config.has_warm_start:
            identity = with_traits(identity, self.facts.traits, "warm_start")

        def progress(start: str) -> Progress:
            if self.config.has_warm_start:
                return self._progress(self._store.start(start))
            return Progress.DONE if start in self.matcher.evaluated else Progress.NONE

        presumed = self.presumed_journal if record.code else list
        return self.matcher.choose(
            Wanted(digest(identity), digest(record.settings), record, progress, presumed_journal=presumed)
        )

    @cached_property
    def _run_record(self) -> Record:
        return self.needs.of_run()

    def _run_id(self, seed: int, again: bool, fork: Lineage | None, start: str) -> str:
        past = {"fork": {"run": fork.run, "step": fork.step}} if fork else {}
        settings = self._run_record.settings | past | {"start": start}
        family = family_of(self.config, settings, seed)
        record = self._run_record.model_copy(update={"settings": settings, "family": family})

        def accepts(run_id: str) -> bool:
            folder = self._store.run(run_id)
            same_start = folder.provenance().get("start", start) == start
            return same_start and self._has_the_same_servers(try_json(folder.config), "train")

        wanted = Wanted(
            first_id=digest([self.setup.identity | past, seed]),
            key=digest([settings, seed]),
            record=record,
            progress=lambda run_id: self._progress(self._store.run(run_id)),
            accepts=accepts,
            presumed_journal=self.presumed_journal,
        )
        return self.matcher.choose(wanted, again)

    def _progress(self, folder: RunFolder) -> Progress:
        policy = folder.path.name
        if folder.done:
            return Progress.DONE
        is_scored = policy in self.matcher.evaluated and any(
            self._store.evals.glob(f"{policy}/*/*/summary.json")
        )
        if is_scored and not folder.checkpoints():
            return Progress.LOST
        return Progress.BEGUN if folder.log.exists() or folder.config.exists() else Progress.NONE

    def _cells(self, policy: str, steps: list[int], again: bool, seed: int | None = None) -> list[Cell]:
        inputs = self.setup.eval_inputs
        shared = self.evaluation
        if seed is not None:
            shared = evaluation_identity(self.config, inputs, self.facts.traits, seed)
        cells = plan_cells(self.config, inputs, self.facts, shared, policy, steps, steps[-1])
        for cell in cells:
            cell.id = self._cell_id(policy, cell, again, seed)
        return cells

    def _cell_id(self, policy: str, cell: Cell, again: bool, seed: int | None) -> str:
        def progress(cell_id: str) -> Progress:
            if policy not in self.matcher.evaluated:
                return Progress.NONE
            folder = self._store.cell(policy, cell.step, cell_id)
            if folder.summary_file.exists():
                return Progress.DONE
            return Progress.BEGUN if folder.path.exists() else Progress.NONE

        def accepts(cell_id: str) -> bool:
            # Only the study's plan tells which server gave these scores, and that plan is about to go.
            if not self._has_the_same_servers(self.matcher.shown.get(cell_id), "evaluate"):
                self.matcher.retire([cell_id])
            return not self.matcher.records.is_retired(cell_id)

        if (cell.dataset, seed) not in self._evaluations:
            record = self.needs.of_evaluation(cell.dataset, seed)
            self._evaluations[cell.dataset, seed] = record, digest(record.settings)
        record, settings = self._evaluations[cell.dataset, seed]
        if not (record.data or record.files or self.needs.services or self._runs_users_code):
            return self.matcher.choose_plain(cell.id, lambda found: progress(found) > Progress.NONE, again)
        key = digest([policy, cell.step, cell.limit, settings])
        return self.matcher.choose(
            Wanted(cell.id, key, record, progress, accepts, self.presumed_journal), again
        )

    @cached_property
    def _runs_users_code(self) -> bool:
        return runs_users_code(self.setup.eval_inputs)

    def _verdicts(self, again: bool) -> dict[str, str]:
        def progress(verdicts: str) -> Progress:
            return Progress.DONE if self._store.verdicts(verdicts).exists() else Progress.NONE

        found = {}
        for name, options in self.config.task.components.items():
            if options.cache and name in self.facts.own_components:
                record = self.needs.of_verdicts(name)
                first_id = digest([record.settings, list(record.code.values()), list(record.files.values())])
                found[name] = self.matcher.choose(
                    Wanted(first_id, digest(record.settings), record, progress), again
                )
        return found

    def _has_the_same_servers(self, stored: dict[str, Any] | None, stage: str) -> bool:
        """For a result without a record, the URLs in its config are all that tells."""
        if not (stored and self.needs.services):
            return True
        before, now = flatten(stored), flatten(self.setup.config)
        keys = [service.name for service in self.needs.services if stage in service.stages]
        return all(before.get(key) == now.get(key) for key in keys)


def too_many_cells(count: int) -> UserError:
    return UserError(
        f"this study has {count:,} evaluations, and may have at most {MAX_CELLS:,}; raise eval.every"
    )


class Freezer:
    def __init__(
        self,
        store: Store,
        project: Path,
        quick_test: bool,
        launcher: LauncherConfig | None = None,
        given_from: Path | None = None,
    ) -> None:
        """Code is imported from `project`. Relative paths start from `given_from`, if that is elsewhere."""
        self._store, self._project, self._quick_test = store, project, quick_test
        self._present = Present(store, project, launcher or LauncherConfig())
        self._inputs = self._present.planned.inputs
        self._anchor = Inputs(store, given_from or project).anchor
        self.matcher = Matcher(self._present)

    def freeze(self, configs: Sequence[Config], trains: bool = True) -> list[Frozen]:
        configs = [self.anchored(config) for config in configs]
        inputs = [self._fingerprints(config, trains) for config in configs]
        questions = [
            (c, train | evaluation, trains) for c, (train, evaluation) in zip(configs, inputs, strict=True)
        ]
        planned = self._present.planned
        named = planned.names_behind({key for _, known, _ in questions for key in known})
        frozen = []
        for config, (train, evaluation), facts in zip(
            configs, inputs, gather_facts(questions, self._present), strict=True
        ):
            facts = with_passage_counts(facts, config, self._store)
            config = complete(config, facts, self._quick_test, trains)
            folder = self._inputs.localize(config.model, train).name
            router_loss = bool(folder and has_router_loss(Path(folder)))
            if trains:
                identity = run_identity(config, train, self._quick_test, router_loss)
                identity = with_traits(identity, facts.traits, *training_stages(config))
            else:
                identity = {"probe": identity_of(config.task, evaluation, [Role.TRAIN_ONLY])}
            setup = Setup(
                config=config.model_dump(mode="json"),
                inputs=train,
                eval_inputs=evaluation,
                identity=identity,
                train_rows=facts.train_rows,
            )
            setup.split_dependence = split_dependence(config, router_loss)
            services = describe_services(config, self._store, self._project)
            self.matcher.reasons |= {trait.name: trait.reason for trait in (*facts.traits, *services)}
            needs = Needs(config, facts, train | evaluation, services, planned, self._quick_test, router_loss)
            setup.component_code = needs.component_code()
            self.matcher.loaded |= {name: copy for kind, name, copy in facts.used if kind == "code"}
            own_keys = {planned.name(path) for paths in facts.task_paths.values() for path in paths}
            presumed = partial(presumed_journal, facts.used, named | own_keys, self._present)
            frozen.append(Frozen(config, facts, setup, trains, needs, self.matcher, cache(presumed)))
        return frozen

    def anchored(self, config: Config) -> Config:
        """With absolute paths. An adapter's folder given as the model becomes an adapter on its base."""
        config = map_inputs(config, self._anchor)
        folder = Path(config.model.name or "")
        if (
            not (folder.is_absolute() and (folder / "adapter_config.json").exists())
            or (folder / "config.json").exists()
        ):
            return config
        adapter = read_json(folder / "adapter_config.json")
        if not adapter.get("base_model_name_or_path") or config.model.adapter:
            raise UserError(
                f"{folder} is an adapter; give its base as the model, and the folder as model.adapter"
            )
        base = self._anchor(Role.MODEL, adapter["base_model_name_or_path"], f"{folder}'s base model")
        update = {"name": base, "adapter": str(folder), "revision": adapter.get("revision"), "lora": None}
        return config.model_copy(update={"model": config.model.model_copy(update=update)})

    def on_disk(self, config: Config) -> Config:
        """With the task's data and models fetched, for use in this process."""
        config = self.anchored(config)
        return self._inputs.localize(config, self._of(config.task, config), weights=True)

    def _fingerprints(self, config: Config, trains: bool) -> tuple[dict[str, str], dict[str, str]]:
        """What training reads, and what evaluation does."""
        model = self._of(config.model, config)
        evaluation = model | self._of(config.task, config, Role.TRAIN_ONLY) | self._of(config.eval, config)
        if not (trains or config.has_warm_start):
            return model, evaluation
        task = self._of(trained_part(config.task), config, Role.EVAL_ONLY)
        return model | task | self._of(config.advantage, config) | self._of(config.train, config), evaluation

    def _of(self, section: ModelT, config: Config, *without: Role) -> dict[str, str]:
        found = {}

        def note(role: Role, reference: str, key: str) -> str:
            revision = config.model.revision if section is config.model and key == "name" else None
            found[input_key(role, reference)] = self._inputs.fingerprint(role, reference, revision)
            return reference

        map_inputs(section, note, without)
        return found
