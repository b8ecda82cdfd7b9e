"""Freezes validated configs: pins their inputs, and asks the preflight what only their code can tell."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from ablate.dependencies.adoption import presumed_journal
from ablate.dependencies.present import Present
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import identity as identity_of
from ablate.spec.ids import input_key, map_inputs
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import Setup
from ablate.spec.reader import read_json
from ablate.spec.schema import ModelT, Role
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.study.checks import complete
from ablate.study.facts import gather_facts
from ablate.study.frozen import Frozen
from ablate.study.identities import run_identity, with_traits
from ablate.study.matcher import Matcher
from ablate.study.needs import Needs, training_stages
from ablate.study.service_identity import describe_services
from ablate.study.serving import with_passage_counts
from ablate.tasks.loading import trained_part
from ablate.train.batches import has_router_loss, split_dependence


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
