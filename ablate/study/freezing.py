"""Turns validated configs into planned runs: pinned inputs, ids and cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest, input_key, map_inputs
from ablate.spec.ids import identity as identity_of
from ablate.spec.limits import MAX_CELLS
from ablate.spec.plan import Run, Setup
from ablate.spec.reader import read_json
from ablate.spec.schema import ModelT, Role
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.study.checks import complete
from ablate.study.facts import Facts, gather_facts
from ablate.study.identities import (
    evaluation_identity,
    plan_cells,
    run_identity,
    start_identity,
    trained_part,
)
from ablate.study.serving import with_passage_counts
from ablate.train.batches import has_router_loss, split_dependence


@dataclass
class Frozen:
    """One config with all that is known about it, for any number of seeds."""

    config: Config
    facts: Facts
    setup: Setup
    start_id: str
    trains: bool

    def run(self, seed: int, **place: Any) -> Run:
        if not self.trains:
            run = Run(seed=seed, id=digest([self.start_id, self.setup.identity, seed]), steps=0, **place)
        else:
            run = Run(
                seed=seed, id=digest([self.setup.identity, seed]), steps=self.config.train.max_steps, **place
            )
        return self.evaluated(run.model_copy(update={"start": self.start_id}))

    def evaluated(self, run: Run) -> Run:
        """`run` with the cells that this config's evaluation settings ask of it."""
        assert run.start and run.steps is not None
        known = (self.config, self.setup.eval_inputs, self.facts)
        if not run.steps:
            seed = run.seed if self.config.eval.temperature else None
            shared = evaluation_identity(self.config, self.setup.eval_inputs, seed)
            return run.model_copy(update={"cells": plan_cells(*known, shared, run.start, [0], 0)})
        every, forked_at = self.config.eval.every or run.steps, run.fork.step if run.fork else 0
        if (count := run.steps // every * len(self.facts.eval_rows)) > MAX_CELLS:
            raise too_many_cells(count)
        steps = [*(step for step in range(every, run.steps, every) if step > forked_at), run.steps]
        cells = plan_cells(*known, self.evaluation, run.id, steps, run.steps)
        start_cells = plan_cells(*known, self.evaluation, run.start, [0], 0)
        return run.model_copy(update={"cells": cells, "start_cells": start_cells})

    @property
    def cell_count(self) -> int:
        """Of one run."""
        steps = self.config.train.max_steps if self.trains else 1
        return math.ceil(steps / (self.config.eval.every or steps)) * len(self.facts.eval_rows)

    @cached_property
    def evaluation(self) -> list[Any]:
        return evaluation_identity(self.config, self.setup.eval_inputs)


def too_many_cells(count: int) -> UserError:
    return UserError(
        f"this study has {count:,} evaluations, and may have at most {MAX_CELLS:,}; raise eval.every"
    )


class Freezer:
    def __init__(self, store: Store, project: Path, quick_test: bool, given_from: Path | None = None) -> None:
        """Code is imported from `project`. Relative paths start from `given_from`, if that is elsewhere."""
        self._store, self._project, self._quick_test = store, project, quick_test
        self._inputs = Inputs(store, project)
        self._anchor = Inputs(store, given_from or project).anchor

    def freeze(self, configs: Sequence[Config], trains: bool = True) -> list[Frozen]:
        configs = [self.anchored(config) for config in configs]
        inputs = [self._fingerprints(config, trains) for config in configs]
        questions = [
            (c, train | evaluation, trains) for c, (train, evaluation) in zip(configs, inputs, strict=True)
        ]
        frozen = []
        for config, (train, evaluation), facts in zip(
            configs, inputs, gather_facts(questions, self._store, self._project), strict=True
        ):
            facts = with_passage_counts(facts, config, self._store)
            config = complete(config, facts, self._quick_test, trains)
            folder = self._inputs.localize(config.model, train).name
            router_loss = bool(folder and has_router_loss(Path(folder)))
            identity = (
                run_identity(config, train, self._quick_test, router_loss)
                if trains
                else {"probe": identity_of(config.task, evaluation, [Role.TRAIN_ONLY])}
            )
            setup = Setup(
                config=config.model_dump(mode="json"),
                inputs=train,
                eval_inputs=evaluation,
                identity=identity,
                train_rows=facts.train_rows,
            )
            setup.split_dependence = split_dependence(config, router_loss)
            frozen.append(Frozen(config, facts, setup, digest(start_identity(config, train)), trains))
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
