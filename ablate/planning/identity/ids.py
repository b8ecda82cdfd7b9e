"""What a start policy, a run and an evaluation each depend on, and so what goes into their ids.

An identity gives a new result its id, and changes with every byte of its inputs. A `Record` changes only
with what can decide the result, and so tells which stored results are still good.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.dependencies.behaviour import Use, behaviour
from ablate.dependencies.planned import Collector, PlannedInputs
from ablate.dependencies.records import Record
from ablate.planning.preflight.client import Facts
from ablate.spec import usercode
from ablate.spec.config import Config, TaskConfig
from ablate.spec.ids import digest, identity, input_key
from ablate.spec.plan import Stage, Trait
from ablate.spec.schema import Role
from ablate.tasks.components.verl import SCORE
from ablate.tasks.loading import benchmarks, built_in_class, for_benchmark, trained_part
from ablate.trainers.base import trainer_for
from ablate.trainers.batches import split_identity
from ablate.trainers.resume import depends_on_end

Inputs = Mapping[str, str]


def with_traits(parts: dict[str, Any], traits: Sequence[Trait], *stages: Stage) -> dict[str, Any]:
    """Return `parts` with the traits that concern any of `stages`."""
    found = {trait.name: trait.value for trait in traits if set(trait.stages) & set(stages)}
    return parts | {"traits": found} if found else parts


def training_stages(config: Config) -> list[Stage]:
    return ["warm_start", "train"] if config.has_warm_start else ["train"]


def start_identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    model = identity(config.model, inputs)
    model = {key: value for key, value in model.items() if key not in ("lora", "dropout")}
    parts: dict[str, Any] = {"model": model}
    if config.has_warm_start:
        parts["task"] = _task(config.task, inputs, Role.SCORING, Role.EVAL_ONLY)
        parts["warm_start"] = identity(config.warm_start, inputs)
        parts["precision"] = config.train.precision
    return parts


def run_identity(
    config: Config, inputs: Inputs, quick_test: bool, router_loss: bool = False
) -> dict[str, Any]:
    """Return all that decides a run's result but its seed."""
    parts = {"task": _task(trained_part(config.task), inputs, Role.EVAL_ONLY)}
    for name in ("model", "reward", "curriculum", "train"):
        parts[name] = identity(getattr(config, name), inputs)
    parts["train"] |= split_identity(config, router_loss)
    advantage = identity(config.advantage, inputs)
    if advantage:
        parts["advantage"] = advantage
    if config.has_warm_start:
        parts["warm_start"] = identity(config.warm_start, inputs)
    if not trainer_for(config).can.use_rollouts:
        parts["variables"] = config.variables  # such a trainer may read any of them
    return parts | ({"quick_test": True} if quick_test else {})


def beginning_of(config: Config, facts: Facts, settings: dict[str, Any]) -> str | None:
    """Return a hash of all that decides a run's steps and files, but its seed, weights and length.

    `settings` is the run's identity. None means that the run must train all of its steps itself.
    """
    # An environment lives on from one episode to the next, and no checkpoint has it.
    has_environment = getattr(config.task, "environment", None)
    if has_environment or not (trainer_for(config).can.share_beginning and config.train.fast.chosen()):
        return None
    length = set() if depends_on_end(config) else {"max_steps", "epochs"}
    return digest(
        [
            {name: part for name, part in settings.items() if name not in ("reward", "curriculum", "train")},
            # These have the keys that are in no id too, such as threads, sizes and when to save.
            config.train.model_dump(mode="json", exclude=length),
            config.task.model_dump(mode="json", exclude={"late_components"}),
            config.reward.model_dump(mode="json", exclude={"weights", "default_weight"}),
            [config.curriculum.order_by, config.curriculum.levels, config.eval.every, facts.longest_prompt],
            # The user's component of weight 0 draws on chance of its own, and may go without its columns.
            [bool(config.reward.weights.get(name)) for name in facts.own_components],
            sorted(config.steering_scores),
        ]
    )


def evaluation_identity(
    config: Config, inputs: Inputs, traits: Sequence[Trait] = (), seed: int | None = None
) -> list[Any]:
    """Return what all of a config's cells share. Give `seed` where it decides the samples, as in a probe."""
    return [
        with_traits(_task(config.task, inputs, Role.TRAIN_ONLY), traits, "evaluate"),
        identity(config.eval if seed is None else config.eval.model_copy(update={"seed": seed}), inputs),
        config.train.precision,
    ]


def _task(task: TaskConfig, inputs: Inputs, *without: Role) -> dict[str, Any]:
    parts = identity(task, inputs, without)
    # Options such as a timeout leave nothing behind, and then neither does their entry.
    components = {name: options for name, options in parts.pop("components", {}).items() if options}
    if components:
        parts["components"] = components
    return parts | {"version": built_in_class(task.target).version}


@dataclass
class Dependencies:
    """Builds the `Record` of each result of one config."""

    config: Config
    facts: Facts
    fingerprints: dict[str, str]  # of all inputs, by `ids.input_key`
    services: list[Trait]
    planned: PlannedInputs
    quick_test: bool
    router_loss: bool

    def of_start(self) -> Record:
        inputs = Collector(self.planned, self.fingerprints)
        settings = start_identity(self.config, inputs)
        if self.config.has_warm_start:
            self._apply_roles(settings["task"], inputs, Role.SCORING, Role.EVAL_ONLY)
            settings = with_traits(settings, self.facts.traits, "warm_start")
        return inputs.record(settings)

    def of_run(self) -> Record:
        config, unweighted = self.config, self._unweighted()
        inputs = Collector(self.planned, self.fingerprints)
        needed = set(self.facts.own_components) - unweighted - set(self.facts.parts)
        components = {name: options for name, options in config.task.components.items() if name in needed}
        listed = {name for name, options in components.items() if options.function or options.model}
        rewards = config.task.rewards if needed - listed else None
        weights = {name: weight for name, weight in config.reward.weights.items() if name not in unweighted}
        update = {
            "task": config.task.model_copy(update={"components": components, "rewards": rewards}),
            "reward": config.reward.model_copy(update={"weights": weights}),
        }
        settings = run_identity(config.model_copy(update=update), inputs, self.quick_test, self.router_loss)
        self._apply_roles(settings["task"], inputs, Role.EVAL_ONLY)
        settings = with_traits(settings, [*self.facts.traits, *self.services], *training_stages(config))
        return inputs.record(settings, unweighted=self._places_of(unweighted))

    def of_evaluation(self, dataset: str, seed: int | None) -> Record:
        """Return the record of a cell. Give `seed` where it decides the samples, as in a probe."""
        inputs, source = Collector(self.planned, self.fingerprints), benchmarks(self.config)[dataset]
        task, decoding, precision = evaluation_identity(
            for_benchmark(self.config, dataset), inputs, seed=seed
        )
        self._apply_roles(task, inputs, Role.TRAIN_ONLY)
        settings = {
            "task": task,
            "eval": decoding,
            "train": {"precision": precision},
            "benchmark": source and inputs[input_key(Role.DATA, source)],
            "components": self.facts.own_components,
        }
        return inputs.record(with_traits(settings, [*self.facts.traits, *self.services], "evaluate"))

    def of_harness(self, name: str) -> Record:
        """Return the record of a cell of lm-eval. Neither the task nor its decoding has a part in it."""
        options, facts = self.config.eval.lm_eval[name], self.facts.harness[name]
        own = identity(options, {}, [Role.FILE])
        if facts.samples:  # a batch's rows share their random numbers
            own["batch_size"] = options.batch_size
        # The journal tells the files. Any edit counts, since it is not known which parts the harness uses.
        read: dict[str, list[Any]] = {}
        for kind, source, value in sorted(facts.used, key=str):
            if value and kind in ("code", "bytes", "text", "variable"):
                read.setdefault(source, []).append(value)
        used = {source: digest([source, values]) for source, values in read.items()}
        settings = {
            "lm_eval": own | {"version": facts.version, "used": used, "data": facts.data},
            "train": {"precision": self.config.train.precision},
        }
        of_model = [trait for trait in self.facts.traits if trait.name == "evaluation_kwargs"]
        names = {found: source for source, found in used.items()} | {facts.data: f"the data of {name}"}
        return Record(settings=with_traits(settings, of_model, "evaluate"), data=names)

    def of_verdicts(self, name: str) -> Record:
        task, inputs = self.config.task, Collector(self.planned, self.fingerprints)
        options = task.components[name]
        is_listed = options.function or options.model
        settings = {
            "verdicts": name,
            "options": identity(options.model_copy(update={"eval_only": False}), inputs),
            "rewards": None if is_listed or not task.rewards else inputs[input_key(Role.CODE, task.rewards)],
            "files": [inputs[input_key(Role.FILE, file)] for file in task.files],
            **({"function": self.facts.verl_names[name]} if name in self.facts.verl_names else {}),
        }
        others = {other for other in self.facts.own_components if other != name}
        return inputs.record(settings, unweighted=self._places_of(others))

    def component_code(self) -> dict[str, str]:
        """Return a digest of each of the user's components, without its file's name or the other ones."""
        own, digests = set(self.facts.own_components), {}
        for name in (name for name in self.facts.own_components if name not in self.facts.parts):
            options = self.config.task.components.get(name)
            reference = (options and (options.model or options.function)) or self.config.task.rewards
            if not reference or (options and options.model):
                digests[name] = ""
                continue
            files = self.planned.files_behind(Role.CODE, reference)
            sources = {self.planned.name(file): file.read_bytes() for file in files if file.suffix == ".py"}
            function = usercode.split_file(reference)[1] if options and options.function else name
            function = self.facts.verl_names.get(name, function)
            use = Use(frozenset(re.findall(r"\w+", function)), frozenset(self._places_of(own - {name})))
            digests[name] = digest([function, sorted(behaviour(sources, use).values())])
        whole = self.config.task.components.get(SCORE)
        return digests | {name: digest([digests[SCORE], whole and whole.args]) for name in self.facts.parts}

    def _unweighted(self) -> set[str]:
        """Return the user's components that have no say in training."""
        config, own = self.config, self.facts.own_components
        if config.advantage.function or not trainer_for(config).can.use_rollouts:
            return {name for name in own if name not in config.reward.weights}  # they see all of the reward
        unweighted = {name for name in own if not config.reward.weights.get(name)} - config.steering_scores
        return unweighted - {SCORE} if set(self.facts.parts) - unweighted else unweighted

    def _places_of(self, components: set[str]) -> list[tuple[str, str]]:
        """Return where each of these components may be defined: its files, and its name there."""
        places = []
        for name in sorted(components - set(self.facts.parts)):
            options = self.config.task.components.get(name)
            reference = options and options.function
            function = usercode.split_file(reference)[1].replace(":", ".") if reference else None
            defined = name if function is None else function.rpartition(".")[2]
            if not (options and options.model):
                files = self.planned.files_behind(Role.CODE, reference or self.config.task.rewards)
                places += [(self.planned.name(file), defined) for file in files]
        return places

    def _apply_roles(self, task: dict[str, Any], inputs: Collector, *without: Role) -> None:
        """Treat the own keys of a user's task as its `Config` marks them."""
        for key, marks in self.facts.task_roles.items():
            if set(marks) & {Role.UNHASHED, *without}:
                task.pop(key, None)
            elif self.facts.task_paths.get(key):
                stand_ins = [inputs.add_file(Path(path)) for path in self.facts.task_paths[key]]
                if isinstance(task.get(key, ""), str):
                    task[key] = stand_ins[0]
