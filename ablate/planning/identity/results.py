"""A resolved config, which plans its runs and cells under the ids that the `Matcher` chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ablate.dependencies.planned import runs_users_code
from ablate.dependencies.records import Record
from ablate.planning.identity.ids import Dependencies, evaluation_identity, start_identity, with_traits
from ablate.planning.identity.matcher import Matcher, Progress, Wanted
from ablate.planning.preflight.client import Facts
from ablate.planning.validate import require_few_cells
from ablate.spec.config import Config
from ablate.spec.ids import digest, input_key
from ablate.spec.plan import Cell, Lineage, Run, Setup
from ablate.spec.schema import Role, flatten
from ablate.store.files import try_json
from ablate.store.runs import RunFolder
from ablate.tasks.loading import benchmarks, for_benchmark
from ablate.trainers.resume import family_of


@dataclass
class ResolvedConfig:
    """A complete config with pinned inputs. It serves any number of seeds."""

    config: Config
    facts: Facts
    setup: Setup
    trains: bool
    dependencies: Dependencies
    matcher: Matcher
    presumed_journal: Callable[[], list[Any]]  # for a result that was stored without one

    def __post_init__(self) -> None:
        self._store = self.matcher.present.store
        self._runs_users_code = runs_users_code(self.setup.eval_inputs)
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
        require_few_cells(run.steps // every * len(self.facts.eval_rows | self.facts.harness))
        steps = [*(step for step in range(every, run.steps, every) if step > forked_at), run.steps]
        cells, start_cells = self._cells(run.id, steps, again), self._cells(run.start, [0], again)
        return run.model_copy(update={"cells": cells, "start_cells": start_cells})

    def first_cells(self, policy: str, steps: list[int], last: int, seed: int | None = None) -> list[Cell]:
        """Return a cell for each step and benchmark, with the id that it has in an empty store."""
        config, inputs, cells = self.config, self.setup.eval_inputs, []
        shared = {dataset: self._shared_by_cells(dataset, seed) for dataset in benchmarks(config)}
        for step in steps:
            limits = [config.eval.limit, config.eval.intermediate_limit if 0 < step < last else None]
            for dataset, source in benchmarks(config).items():
                limit = min((n for n in limits if n and n < self.facts.eval_rows[dataset]), default=None)
                data = source and inputs[input_key(Role.DATA, source)]
                cell_id = digest([policy, step, data, limit, shared[dataset]])
                cells.append(Cell(id=cell_id, step=step, dataset=dataset, limit=limit))
            for dataset, facts in self.facts.harness.items():
                given = [*limits, config.eval.lm_eval[dataset].limit]
                limit = min((n for n in given if n and n < max(facts.sizes)), default=None)
                cell_id = digest([policy, step, limit, self._record_of(dataset, None)[1]])
                cells.append(Cell(id=cell_id, step=step, dataset=dataset, limit=limit))
        return cells

    @cached_property
    def evaluation(self) -> list[Any]:
        return evaluation_identity(self.config, self.setup.eval_inputs, self.facts.traits)

    def _shared_by_cells(self, dataset: str, seed: int | None) -> list[Any]:
        config = for_benchmark(self.config, dataset)
        if config is self.config and seed is None:
            return self.evaluation
        return evaluation_identity(config, self.setup.eval_inputs, self.facts.traits, seed)

    @cached_property
    def start_id(self) -> str:
        """The id of the start policy."""
        identity, record = start_identity(self.config, self.setup.inputs), self.dependencies.of_start()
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
        return self.dependencies.of_run()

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
        scores = self._store.evals.glob(f"{policy}/*/*/summary.json")
        if policy in self.matcher.evaluated and any(scores) and not folder.checkpoints():
            return Progress.LOST
        has_begun = folder.log.exists() or folder.config.exists() or folder.offers.exists()
        return Progress.BEGUN if has_begun else Progress.NONE

    def _cells(self, policy: str, steps: list[int], again: bool, seed: int | None = None) -> list[Cell]:
        cells = self.first_cells(policy, steps, steps[-1], seed)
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

        record, settings = self._record_of(cell.dataset, seed)
        if not (record.data or record.files or self.dependencies.services or self._runs_users_code):
            return self.matcher.choose_plain(cell.id, lambda found: progress(found) > Progress.NONE, again)
        key = digest([policy, cell.step, cell.limit, settings])
        if cell.dataset in self.facts.harness:
            return self.matcher.choose(Wanted(cell.id, key, record, progress), again)
        wanted = Wanted(cell.id, key, record, progress, accepts, self.presumed_journal)
        return self.matcher.choose(wanted, again)

    def _record_of(self, dataset: str, seed: int | None) -> tuple[Record, str]:
        """Return the record of a benchmark's cells, and the hash of its settings."""
        if (dataset, seed) not in self._evaluations:
            if dataset in self.facts.harness:
                record = self.dependencies.of_harness(dataset)
            else:
                record = self.dependencies.of_evaluation(dataset, seed)
            self._evaluations[dataset, seed] = record, digest(record.settings)
        return self._evaluations[dataset, seed]

    def _verdicts(self, again: bool) -> dict[str, str]:
        def progress(verdicts: str) -> Progress:
            return Progress.DONE if self._store.verdicts(verdicts).exists() else Progress.NONE

        found = {}
        for name, options in self.config.task.components.items():
            if options.cache and name in self.facts.own_components:
                record = self.dependencies.of_verdicts(name)
                first_id = digest([record.settings, list(record.code.values()), list(record.files.values())])
                wanted = Wanted(first_id, digest(record.settings), record, progress)
                found[name] = self.matcher.choose(wanted, again)
        return found

    def _has_the_same_servers(self, stored: dict[str, Any] | None, stage: str) -> bool:
        """Return whether a result without a record used today's servers, going by the URLs in its config."""
        if not (stored and self.dependencies.services):
            return True
        before, now = flatten(stored), flatten(self.setup.config)
        keys = [service.name for service in self.dependencies.services if stage in service.stages]
        return all(before.get(key) == now.get(key) for key in keys)
