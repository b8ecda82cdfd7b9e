"""Step 1 of planning: expands a request into arms and seeds, and composes each arm's config."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ablate.planning import folders
from ablate.planning.deciding import Seeds, add_tuning_benchmarks, seeds_of
from ablate.planning.designs import AskedArms, Weigh, control_arms, stated_weights, with_design
from ablate.planning.exported import exported_variants, require_same_inputs
from ablate.planning.hydra.compose import NEWER_KEYS, Composer
from ablate.planning.hydra.groups import setting_type
from ablate.planning.hydra.interpolation import refers_to
from ablate.planning.hydra.overrides import Axis, Change, from_file, parse
from ablate.planning.hydra.tree import Tree
from ablate.planning.launchers import compose_launcher, is_launcher_key
from ablate.planning.variants import Variant, give_short_names, grid_of, keys_in, picked
from ablate.spec.config import Config, DecideConfig
from ablate.spec.errors import UserError, errors_at
from ablate.spec.exported import ExportedStudy
from ablate.spec.launcher import LauncherConfig
from ablate.spec.names import DisplayNames
from ablate.spec.plan import MAX_RUNS, escape
from ablate.spec.reader import read_json, read_yaml
from ablate.spec.schema import Number, Section, Whole, expected_type, flatten, validate
from ablate.spec.version import require_extra
from ablate.store.inputs import Inputs
from ablate.store.root import Store

DEFAULT_SWEEP = "reward_weights"
# They say where and how a study runs, and have one value for all of it.
_STUDY_KEYS = ("root", "name", "sweep", "baseline", "by", "tune", "decide", "tracking")
_ARM_MAKERS = ("design", "controls")  # study keys too
_SEED_KEYS = ("seed", "seeds")


@dataclass
class Request:
    """What a command asks for. Relative paths start from `project`, which must be absolute."""

    overrides: list[str] = field(default_factory=list)
    multirun: bool = False
    dry_run: bool = False
    quick_test: bool = False
    reuse: bool = False
    retrain: list[str] | None = None  # the arms to train again; empty for all
    probe: bool = False  # evaluate the model as it is, and train nothing
    experiments: list[str] = field(default_factory=list)
    base_model: str | None = None
    reward_config: Path | None = None
    command: list[str] = field(default_factory=list)
    project: Path = field(default_factory=Path.cwd)


@dataclass
class Expansion:
    name: str  # unless the config gives one
    variants: list[Variant]
    seeds: list[Any] | None  # None leaves them to the config
    launcher: list[Change]
    probe: bool
    display_names: DisplayNames | None = None
    exported: ExportedStudy | None = None


@dataclass
class ComposedStudy:
    name: str
    path: Path  # its folder
    store: Store
    launcher: LauncherConfig
    seeds: Seeds
    margin: float | None
    baseline: str | None
    trains: bool
    settings: dict[Variant, Tree]  # with their interpolations still in them
    configs: dict[tuple[Variant, int], Config]  # by arm and seed; only the first, unless it reads the seed
    display_names: DisplayNames | None = None


class SweepFile(Section):
    overrides: list[str] | dict[str, Any] = []
    arms: dict[str, list[str] | dict[str, Any] | None] = {}
    baseline: str | None = None
    seeds: list[Whole] | None = None
    by: dict[str, list[Any]] | list[str] | str = []
    design: dict[str, Any] | str | None = None
    controls: list[str] | str = []
    tune: list[str] | str = []
    decide: DecideConfig = DecideConfig()
    probe: bool = False  # train nothing, as with `ablate eval MODEL`
    display_names: DisplayNames | None = None
    exported: ExportedStudy | None = None  # in place of `arms`


class RewardFile(Section):
    weights: dict[str, Number] = {}
    curriculum_steps: Whole | None = None


def compose_study(request: Request, weigh: Weigh) -> ComposedStudy:
    """Return the arms that a request asks for, each with a validated config."""
    composer = Composer(request.project)
    sweep = expand(request, composer, weigh)
    launcher = compose_launcher(sweep.launcher, request.project)
    shared = [Change("launcher", launcher.model_dump())]
    if sweep.seeds:
        shared.append(Change("seeds", sweep.seeds))
    settings = {variant: variant.settings(composer, shared) for variant in sweep.variants}

    first = composer.validated(settings[sweep.variants[0]])
    if first.tracking.backend == "wandb":
        require_extra("wandb", "tracking=wandb")
        project_name = first.tracking.project
        if len(project_name) > 128 or set(project_name) & set("/\\#?%:"):
            raise UserError(
                f"tracking.project={project_name}: W&B accepts at most 128 characters, and none of /\\#?%:"
            )
    seeds = seeds_of(first, sweep.variants[0].changes, request.quick_test, trains=not sweep.probe)
    _require_few_runs(len(settings) * len(seeds.all))
    name = (first.name or sweep.name) + ("-quick" if request.quick_test else "")
    store = store_of(first, request.project)
    if sweep.exported:
        require_same_inputs(sweep.exported, Inputs(store, request.project), request.project)

    configs, of_study = {}, {"name": name, "seeds": seeds.counted, "root": str(store.root)}
    for variant, tree in settings.items():
        tree |= of_study
        if first.tune:
            add_tuning_benchmarks(tree, composer.validated(tree))
        for seed in seeds.all if refers_to(tree, "seed") else seeds.all[:1]:
            configs[variant, seed] = composer.validated(tree, seed)
        for seed in seeds.all if variant.stored and None not in variant.stored else ():
            configs[variant, seed] = composer.validated(
                variant.settings(composer, shared, seed) | of_study, seed
            )
        variant.control = configs[variant, seeds.all[0]].reward.control  # also where an arm sets it by hand
    path, trains = store.root / escape(name), not sweep.probe
    return ComposedStudy(
        name,
        path,
        store,
        launcher,
        seeds,
        first.decide.margin,
        first.baseline,
        trains,
        settings,
        configs,
        sweep.display_names,
    )


def store_of(config: Config, project: Path) -> Store:
    """Return the store at the config's root, which is made if need be."""
    store = Store(project / Path(config.root).expanduser())
    store.create()
    return store


def expand(request: Request, composer: Composer, weigh: Weigh = stated_weights) -> Expansion:
    """Return the arms and seeds of the grid that the overrides, the flags and the sweep file span.

    `weigh` tells a `design` the components of a reward.
    """
    given = [parse(text, composer.groups, composer.project) for text in request.overrides]
    sweep_name, sweep = _sweep(request, given, composer)
    request = replace(request, probe=request.probe or sweep.probe)
    several = [axis.key for axis in given if axis.swept]
    if several and not (request.multirun or sweep_name):
        raise UserError(
            f"{several[0]} has several values; add -m to sweep them, or quote a value with a comma"
        )
    given = _reward_file_axes(request) + given  # the overrides may refine its weights
    if request.base_model:
        if "model" in several:
            raise UserError("--base_model would make every swept model the same one; give one of the two")
        key = "model" if request.base_model in composer.groups["model"] else "model.name"
        given.append(Axis.fixed(key, request.base_model))
    axes, arms = _merge(sweep_name, sweep, given, composer)
    axes = _with_sweeper_params(axes, request.multirun, composer)

    seeds = _take_seeds(axes)
    for axis in axes:
        if axis.swept and _is_for_the_study(axis, composer):
            raise UserError(f"{axis.key} cannot be swept: it has one value for the whole study")
    launcher = [axis.choices[0] for axis in axes if is_launcher_key(axis.key)]
    axes = [axis for axis in axes if not is_launcher_key(axis.key)]
    if sweep.exported:
        if sweep.arms:
            raise UserError(f"sweep={sweep_name} has both `arms` and `exported`; keep one of them")
        variants = exported_variants(sweep.exported, axes, composer.project)
        give_short_names(variants)
        chosen = picked(variants, request.experiments)
        name = Path(str(sweep_name)).stem
        return Expansion(name, chosen, seeds, launcher, request.probe, sweep.display_names, sweep.exported)
    axes = [*axes, *_task_axes(axes, next(iter(arms.values())), composer)]
    _require_few_runs(math.prod(len(axis.choices) for axis in axes) * len(arms) * len(seeds or [0]))

    variants = grid_of(axes, arms, composer, lambda changes: _sole_name(changes, request, composer))
    if seeds is None and all(axis.key != "seeds" for axis in axes):
        _require_same_seeds(variants, composer)
    swept = [axis.key for axis in axes if axis.swept]
    task = composer.choice("task", variants[0].changes)
    words = [*([] if "task" in swept else [task]), *swept, *(["probe"] if request.probe else [])]
    name = Path(sweep_name).stem if sweep_name else "-".join(words)

    def compose(changes: Sequence[Change]) -> Config:
        where = Change("launcher", compose_launcher(launcher, composer.project).model_dump())
        return composer.config([*changes, where])

    asked = composer.part(AskedArms, variants[0].changes)
    if request.probe and (asked.design.kind or asked.controls):
        raise UserError(
            "design and controls change what training pays, and a probe trains nothing; drop them"
        )
    variants = with_design(variants, asked.design, compose, weigh)
    give_short_names(variants)
    controls = control_arms(variants, asked, compose)
    give_short_names([*variants, *controls])  # a control was copied from its baseline
    if asked.design.kind and not (sweep.design and all(axis.key != "design" for axis in given)):
        name += f"-{asked.design.kind}"
    chosen = picked([*variants, *controls], request.experiments)
    # `--experiments` picks among a sweep file's controls. Those that the command itself asks for stay.
    if any(axis.key == "controls" for axis in given) and not set(chosen) & set(controls):
        chosen += [control for control in controls if any(arm.block == control.block for arm in chosen)]
    return Expansion(name, chosen, seeds, launcher, request.probe, sweep.display_names)


def _require_few_runs(size: int) -> None:
    if size > MAX_RUNS:
        raise UserError(
            f"this sweep has {size:,} runs, and a study holds at most {MAX_RUNS:,}; sweep fewer values"
        )


def is_study_key(key: str) -> bool:
    return key.partition(".")[0] in (*_STUDY_KEYS, *_ARM_MAKERS)


def _has_one_value(key: str) -> bool:
    return is_study_key(key) or is_launcher_key(key)


def _is_for_the_study(axis: Axis, composer: Composer) -> bool:
    """Return whether this sets a key with one value, and not a group of the user's that has its name."""
    return _has_one_value(axis.key) and not (axis.key in NEWER_KEYS and composer.is_group(axis.choices[0]))


def _sweep(request: Request, given: list[Axis], composer: Composer) -> tuple[str | None, SweepFile]:
    name = next((axis.choices[0].value for axis in reversed(given) if axis.key == "sweep"), None)
    makers = {axis.key.partition(".")[0] for axis in given if not composer.is_group(axis.choices[0])}
    makers &= set(_ARM_MAKERS)
    bare = not (request.reward_config or makers) and all(_is_for_the_study(axis, composer) for axis in given)
    has_grid = "design" in makers or any(axis.swept and axis.key not in _SEED_KEYS for axis in given)
    only_tries = bare and (request.dry_run or request.quick_test)
    if name is None and (only_tries or (request.experiments and not has_grid)):
        name = DEFAULT_SWEEP
    if name is None:
        return None, SweepFile()
    path = folders.find("sweeps", "sweep", str(name), composer.project)
    try:
        return str(name), validate(SweepFile, read_yaml(path, _sweep_type))
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _sweep_type(keys: tuple[str, ...]) -> type | None:
    match keys:
        case ("overrides" | "by", _, *_):
            return setting_type(keys[1:])
        case ("arms", _, _, *_):
            return setting_type(keys[2:])
    return expected_type(SweepFile, keys)


def _reward_file_axes(request: Request) -> list[Axis]:
    if not request.reward_config:
        return []
    # Errors name the file as it was typed, where that is enough to find it.
    path = request.reward_config if request.project == Path.cwd() else request.project / request.reward_config
    content = read_json(path)
    if not isinstance(content, dict):
        raise UserError(f'{path}: expected weights by component, as in {{"format": 1, "outcome": 3}}')
    if "weights" not in content:
        content = {"curriculum_steps": content.pop("curriculum_steps", None), "weights": content}
    with errors_at(path):
        reward = validate(RewardFile, content)
    axes = [Axis.fixed(f"reward.weights.{name}", weight) for name, weight in reward.weights.items()]
    steps = reward.curriculum_steps
    return axes if steps is None else [*axes, Axis.fixed("curriculum.steps", steps)]


def _merge(
    name: str | None, sweep: SweepFile, given: list[Axis], composer: Composer
) -> tuple[list[Axis], dict[str, list[Change]]]:
    """Return the shared axes and each arm's changes. An arm wins, then the command line, then the file."""
    shared = from_file(sweep.overrides, composer.groups, composer.project)
    if isinstance(sweep.by, dict):
        shared += [
            Axis(tuple(Change(key, value) for value in values), True) for key, values in sweep.by.items()
        ]
    by = [sweep.by] if isinstance(sweep.by, str) else list(sweep.by)
    settings: dict[str, Any] = {"sweep": name, "baseline": sweep.baseline, "by": by}
    settings |= {"design": sweep.design, "controls": sweep.controls, "tune": sweep.tune}
    settings |= flatten(sweep.decide.model_dump(exclude_unset=True), "decide.")
    if not any(axis.key in _SEED_KEYS for axis in given):
        settings["seeds"] = sweep.seeds
    shared += [Axis.fixed(key, value) for key, value in settings.items() if value]

    for earlier, later in itertools.combinations(given, 2):
        if earlier.key == later.key and earlier.swept:
            raise UserError(f"{earlier.key} is swept and then set again; give it once")
    axes = [axis for axis in shared if all(axis.key != other.key for other in given)] + given
    for axis in (*shared, *given):
        composer.refuse_own_variable(axis.choices[0])

    arms: dict[str, list[Change]] = {}
    for arm, entries in sweep.arms.items():
        own = from_file(entries, composer.groups, composer.project)
        for axis in own:
            composer.refuse_own_variable(axis.choices[0])
            if axis.swept or axis.key in _SEED_KEYS or _is_for_the_study(axis, composer):
                raise UserError(
                    f"sweep={name}: the arm {arm} cannot set or sweep {axis.key}; move it to `overrides`"
                )
        arms[arm] = [axis.choices[0] for axis in own]
    for axis in given:
        if arms and all(any(change.key == axis.key for change in own) for own in arms.values()):
            raise UserError(f"every arm of sweep={name} sets {axis.key} itself; pick arms with --experiments")
    return axes, arms or {"": []}


def _with_sweeper_params(axes: list[Axis], multirun: bool, composer: Composer) -> list[Axis]:
    """Add the sweep that a chosen option holds in `hydra.sweeper.params`. The command line wins over it."""
    hydra = composer.hydras_own([a.choices[0] for a in axes if not (a.swept or is_launcher_key(a.key))])
    if not (multirun or hydra.get("mode") == "MULTIRUN"):
        return axes
    params = [
        parse(f"{key}={value}", composer.groups, composer.project)
        for key, value in (hydra.get("sweeper", {}).get("params") or {}).items()
    ]
    given = {axis.key: axis for axis in axes}
    keys = {axis.key for axis in params}
    return [*(given.get(axis.key, axis) for axis in params), *(a for a in axes if a.key not in keys)]


def _require_same_seeds(variants: list[Variant], composer: Composer) -> None:
    first = composer.seeds(variants[0].changes)
    for variant in variants[1:]:
        if composer.seeds(variant.changes) != first:
            raise UserError(
                f"the configs of {variants[0].name} and {variant.name} give different seeds, and all arms "
                "of a study have the same; give them on the command line, as in seed=1,2,3"
            )


def _take_seeds(axes: list[Axis]) -> list[Any] | None:
    """Remove the seeds from `axes`, and return them. `seed` wins over `seeds`; either may be a sweep."""
    listed = [a for a in axes if a.key == "seed" or (a.key == "seeds" and a.swept)]
    axes[:] = [axis for axis in axes if axis not in listed]
    if not listed:
        return None
    values = [change.value for change in max(reversed(listed), key=lambda axis: axis.key == "seed").choices]
    return [seed for value in values for seed in (value if isinstance(value, list) else [value])]


def _task_axes(axes: list[Axis], arm: list[Change], composer: Composer) -> Iterator[Axis]:
    """Yield the values that the task lists, such as its data sets, for each key in `by` that has none."""
    changes = [*(axis.choices[0] for axis in axes), *arm]
    for key in map(str, keys_in("by", axes)):
        if key.startswith("task.") and all(change.key != key for change in changes):
            task = composer.as_written(composer.settings(changes)).task
            values = task.blocks_by(key.removeprefix("task."), composer.project)
            if values:
                yield Axis(tuple(Change(key, value) for value in values), swept=values != [None])


def _sole_name(changes: list[Change], request: Request, composer: Composer) -> str:
    if request.probe:
        return "model"
    if request.reward_config:
        return request.reward_config.stem
    return composer.choice("reward", changes)
