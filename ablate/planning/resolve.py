"""Step 2 of planning: pins the inputs of each config, runs the preflight, and refuses what cannot work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ablate.dependencies.present import Present, presumed_journal
from ablate.planning.designs import with_full_reward
from ablate.planning.identity.ids import (
    Dependencies,
    beginning_of,
    run_identity,
    training_stages,
    with_traits,
)
from ablate.planning.identity.matcher import Matcher
from ablate.planning.identity.results import ResolvedConfig
from ablate.planning.identity.servers import describe_services, with_passage_counts
from ablate.planning.memory.estimate import loss_bytes
from ablate.planning.preflight.client import Facts, run_preflight
from ablate.planning.preflight.harness import check_harness_settings, with_harness
from ablate.planning.sweep import ComposedStudy, Request, store_of
from ablate.planning.validate import complete, describe_block, require_few_cells, require_rankable
from ablate.planning.variants import Variant, baseline_among
from ablate.rollout.generators import why_not_vllm
from ablate.spec.config import Config, DesignConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.ids import identity as identity_of
from ablate.spec.ids import input_key, map_inputs
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import Block, Setup
from ablate.spec.reader import read_json
from ablate.spec.schema import ModelT, Role
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.tasks.loading import trained_part
from ablate.trainers.batches import has_router_loss, require_token_limit_to_count, split_dependence


@dataclass
class ResolvedStudy:
    arms: dict[Variant, ResolvedConfig]  # at the first seed
    configs: dict[tuple[Variant, int], ResolvedConfig]  # as in `ComposedStudy`
    blocks: list[Block]
    resolver: "Resolver"  # for further configs, such as those of the study's forks


def resolve_study(request: Request, study: ComposedStudy, shown: dict[str, Any]) -> ResolvedStudy:
    """Resolve the configs of all arms, and group the arms into blocks that share a table."""
    resolver = Resolver(study.store, request.project, request.quick_test, study.launcher, shown)
    resolved = resolver.resolve(list(study.configs.values()), study.trains)
    configs = dict(zip(study.configs, resolved, strict=True))
    arms = {variant: configs[variant, study.seeds.all[0]] for variant in study.settings}
    require_few_cells(len(study.seeds.all) * sum(map(_cells_of_a_run, arms.values())))
    labels = dict.fromkeys(variant.block for variant in arms)
    blocks = [_block(label, arms, study.baseline, picked=bool(request.experiments)) for label in labels]
    return ResolvedStudy(arms, configs, blocks, resolver)


def complete_weights(request: Request, configs: Sequence[Config]) -> list[dict[str, float]]:
    """Return each config's weight for every component that the preflight finds."""
    store = store_of(configs[0], request.project)
    resolver = Resolver(store, request.project, request.quick_test, configs[0].launcher)
    # Only the arms that a design makes may have no reward, and not one that it starts from.
    plain = [config.model_copy(update={"design": DesignConfig()}) for config in configs]
    return [resolved.config.reward.weights for resolved in resolver.resolve(plain)]


class Resolver:
    """Resolves configs for one command. Code is imported from `project`.

    `shown` has the earlier results. Relative paths start from `given_from`, if that is elsewhere.
    """

    def __init__(
        self,
        store: Store,
        project: Path,
        quick_test: bool,
        launcher: LauncherConfig | None = None,
        shown: dict[str, Any] | None = None,
        given_from: Path | None = None,
    ) -> None:
        self._present = Present(store, project, launcher or LauncherConfig())
        self.matcher = Matcher(self._present, shown or {})
        self._store, self._quick_test = store, quick_test
        self._inputs = self._present.planned.inputs
        self._anchor = Inputs(store, given_from or project).anchor

    def resolve(self, configs: Sequence[Config], trains: bool = True) -> list[ResolvedConfig]:
        """Fingerprint the inputs of these configs, run one preflight for all, and complete each."""
        configs = [self.anchored(config) for config in configs]
        for config in configs:
            check_harness_settings(config)
        fingerprints = [self._fingerprints(config, trains) for config in configs]
        inputs = [train | evaluation for train, evaluation in fingerprints]
        planned = self._present.planned
        named = planned.names_behind({key for known in inputs for key in known})
        answers = run_preflight(configs, inputs, trains, self._present)
        resolved = []
        for config, (train, evaluation), facts in zip(configs, fingerprints, answers, strict=True):
            facts = with_passage_counts(facts, config, self._store)
            facts = with_harness(facts, config, self._present)
            config = complete(config, facts, self._quick_test, trains)
            folder = self._inputs.localize(config.model, train).name
            router_loss = bool(folder and has_router_loss(Path(folder)))
            if trains:
                require_token_limit_to_count(config, router_loss)
                _require_room_in_vllm(config, facts)
                identity = run_identity(config, train, self._quick_test, router_loss)
                identity = with_traits(identity, facts.traits, *training_stages(config))
            else:
                identity = {"probe": identity_of(config.task, evaluation, [Role.TRAIN_ONLY])}
            services = describe_services(config, self._store, self._present.project)
            needs = Dependencies(
                config, facts, train | evaluation, services, planned, self._quick_test, router_loss
            )
            setup = Setup(
                config=config.model_dump(mode="json"),
                inputs=train,
                eval_inputs=evaluation,
                identity=identity,
                train_rows=facts.train_rows,
                has_choices=facts.choices is not None,
                eval_rows=facts.eval_rows,
                longest_prompt=facts.longest_prompt,
                loss_bytes=loss_bytes(config, facts, router_loss) if trains else {},
                split_dependence=split_dependence(config, router_loss),
                component_code=needs.component_code(),
                harness=facts.harness,
                beginning=beginning_of(config, facts, identity) if trains else None,
            )
            self.matcher.reasons |= {trait.name: trait.reason for trait in (*facts.traits, *services)}
            self.matcher.loaded |= {name: copy for kind, name, copy in facts.used if kind == "code"}
            own_keys = {planned.name(path) for paths in facts.task_paths.values() for path in paths}
            presumed = cache(partial(presumed_journal, facts.used, named | own_keys, self._present))
            resolved.append(ResolvedConfig(config, facts, setup, trains, needs, self.matcher, presumed))
        return resolved

    def anchored(self, config: Config) -> Config:
        """Return `config` with absolute paths. An adapter given as the model becomes one on its base."""
        config = map_inputs(config, self._anchor)
        folder = Path(config.model.name or "")
        has_adapter = folder.is_absolute() and (folder / "adapter_config.json").exists()
        if not has_adapter or (folder / "config.json").exists():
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
        """Return `config` with the task's data and models fetched, for use in this process."""
        config = self.anchored(config)
        return self._inputs.localize(config, self._of(config.task, config), weights=True)

    def _fingerprints(self, config: Config, trains: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Return the fingerprints of what training reads, and of what evaluation reads."""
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


def _require_room_in_vllm(config: Config, facts: Facts) -> None:
    limit, longest = config.train.trl.get("vllm_max_model_length"), facts.longest_training_prompt or 0
    on_gpu = config.train.device != "cpu"
    if limit and limit <= longest and why_not_vllm(config, "train", on_gpu, bool(facts.choices)) is None:
        raise UserError(
            f"train.trl.vllm_max_model_length={limit} leaves no room after a training prompt of {longest} "
            "tokens; leave it out, and the context follows from the task"
        )


def _cells_of_a_run(arm: ResolvedConfig) -> int:
    steps = arm.config.train.max_steps if arm.trains else 1
    return math.ceil(steps / (arm.config.eval.every or steps)) * len(arm.facts.eval_rows | arm.facts.harness)


def _harness_tasks(arm: ResolvedConfig) -> dict[str, str | None]:
    return {name: settings.task or settings.file for name, settings in arm.config.eval.lm_eval.items()}


def _block(label: str, arms: dict[Variant, ResolvedConfig], baseline: str | None, picked: bool) -> Block:
    """Return the block `label`. With `picked`, `--experiments` may have left its baseline out."""
    variants = [variant for variant in arms if variant.block == label]
    chosen = baseline_among(variants, baseline)
    if baseline and baseline not in chosen.spellings and not picked:
        raise UserError(f"baseline={baseline}: no such arm; {suggest(baseline, (v.name for v in variants))}")
    # A negative weight tells which way a component is better, also where the baseline leaves it out.
    full = with_full_reward(arms[chosen].config, chosen)
    block = describe_block(label, chosen.name, full, arms[chosen].facts)
    for variant in variants:
        own = describe_block(label, chosen.name, arms[variant].config, arms[variant].facts)
        has_other_tasks = _harness_tasks(arms[variant]) != _harness_tasks(arms[chosen])
        if own.datasets != block.datasets or block.columns[0] not in own.directions or has_other_tasks:
            raise UserError(
                f"the arms {chosen.name} and {variant.name} differ in benchmarks or metrics, so they share "
                "no table; name the key that separates them as by=KEY"
            )
    if arms[chosen].trains:
        require_rankable(block, arms[chosen].config, arms[chosen].facts, len(variants))
    return block
