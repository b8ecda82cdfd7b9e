"""What goes into the id of a start policy, a run and an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from ablate.spec.config import Config, TaskConfig
from ablate.spec.ids import digest, identity, input_key
from ablate.spec.plan import Cell, Stage, Trait
from ablate.spec.schema import Role
from ablate.study.facts import Facts
from ablate.tasks.loading import benchmarks, built_in_class, trained_part
from ablate.train.batches import split_identity

Inputs = Mapping[str, str]


def with_traits(parts: dict[str, Any], traits: Sequence[Trait], *stages: Stage) -> dict[str, Any]:
    """`parts` with the traits that concern any of `stages`."""
    found = {trait.name: trait.value for trait in traits if set(trait.stages) & set(stages)}
    return parts | {"traits": found} if found else parts


def start_identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    model = identity(config.model, inputs)
    parts: dict[str, Any] = {
        "model": {key: value for key, value in model.items() if key not in ("lora", "dropout")}
    }
    if config.has_warm_start:
        parts["task"] = _task(config.task, inputs, Role.SCORING, Role.EVAL_ONLY)
        parts["warm_start"] = identity(config.warm_start, inputs)
        parts["precision"] = config.train.precision
    return parts


def run_identity(
    config: Config, inputs: Inputs, quick_test: bool, router_loss: bool = False
) -> dict[str, Any]:
    """All that decides a run's result but its seed."""
    parts: dict[str, Any] = {
        "task": _task(trained_part(config.task), inputs, Role.EVAL_ONLY),
        **{
            name: identity(getattr(config, name), inputs)
            for name in ("model", "reward", "curriculum", "train")
        },
    }
    parts["train"] |= split_identity(config, router_loss)
    if advantage := identity(config.advantage, inputs):
        parts["advantage"] = advantage
    if config.has_warm_start:
        parts["warm_start"] = identity(config.warm_start, inputs)
    if config.train.command:
        parts["variables"] = config.variables  # the script may read any of them
    return parts | ({"quick_test": True} if quick_test else {})


def evaluation_identity(
    config: Config, inputs: Inputs, traits: Sequence[Trait] = (), seed: int | None = None
) -> list[Any]:
    """What all of a config's cells share. `seed` is given where it decides the samples, as in a probe."""
    return [
        with_traits(_task(config.task, inputs, Role.TRAIN_ONLY), traits, "evaluate"),
        identity(config.eval if seed is None else config.eval.model_copy(update={"seed": seed}), inputs),
        config.train.precision,
    ]


def plan_cells(
    config: Config, inputs: Inputs, facts: Facts, shared: list[Any], policy: str, steps: list[int], last: int
) -> list[Cell]:
    """A cell for each step and benchmark, under the `evaluation_identity` that is `shared`."""
    cells = []
    for step in steps:
        limits = [config.eval.limit, config.eval.intermediate_limit if 0 < step < last else None]
        for dataset, source in benchmarks(config).items():
            limit = min((size for size in limits if size and size < facts.eval_rows[dataset]), default=None)
            data = source and inputs[input_key(Role.DATA, source)]
            cells.append(
                Cell(id=digest([policy, step, data, limit, shared]), step=step, dataset=dataset, limit=limit)
            )
    return cells


def _task(task: TaskConfig, inputs: Inputs, *without: Role) -> dict[str, Any]:
    parts = identity(task, inputs, without)
    # Options such as a timeout leave nothing behind, and then neither does their entry.
    components = {name: options for name, options in parts.pop("components", {}).items() if options}
    return (
        parts
        | ({"components": components} if components else {})
        | {"version": built_in_class(task.target).version}
    )
