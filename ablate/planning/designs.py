"""The arms that a study gets in one word, such as `design=leave_one_out` or `controls=[random]`.

Each is an arm of the sweep with further overrides, so it has the ids of the same arm written by hand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from ablate.planning.hydra.overrides import Change
from ablate.planning.variants import Variant, baseline_among
from ablate.spec.config import Config, Controls, DesignConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import Section

MOST_FACTORS = 6  # 64 arms

Weights = dict[str, float]
Compose = Callable[[Sequence[Change]], Config]
Weigh = Callable[[Sequence[Config]], list[Weights]]  # gives the weight of every component, for each config


class AskedArms(Section):
    """The keys of a config that add arms to its study."""

    design: DesignConfig = DesignConfig()
    controls: Controls = []
    baseline: str | None = None


@dataclass(frozen=True)
class _Cut:
    """One arm of a design: the full reward without some of its components."""

    name: str
    without: Sequence[str]


def with_design(
    variants: Sequence[Variant], design: DesignConfig, compose: Compose, weigh: Weigh
) -> list[Variant]:
    """Return the arms of the design in place of each arm. A control stays as it is."""
    if design.kind is None:
        return list(variants)
    configs = [compose(variant.changes) for variant in variants]
    if all(config.reward.control for config in configs):
        raise UserError(
            "design: reward.control replaces the reward, so there are no components to vary; add the "
            "control as controls=[KIND]"
        )
    full = weigh(configs)
    _require_rewarded(design, full)
    arms = []
    for variant, config, weights in zip(variants, configs, full, strict=True):
        if config.reward.control:
            arms.append(variant)
            continue
        is_alone = all(
            other.row_name == variant.row_name for other in variants if other.block == variant.block
        )
        varied = _varied(design, weights)
        for cut in _cuts(design, weights, varied):
            arm = replace(
                variant,
                row_name=cut.name if is_alone else f"{variant.row_name},{cut.name}",
                changes=_without(cut.without, variant.changes, weights, compose),
                swept=_place_on_grid(variant, is_alone, design, varied, cut),
                left_out={name: weights[name] for name in cut.without},
                aliases={variant.row_name, cut.name},
            )
            arms.append(arm)
    return arms


def stated_weights(configs: Sequence[Config]) -> list[Weights]:
    """Return the weights that the configs spell out. Only the preflight knows of further components."""
    found = []
    for config in configs:
        listed = [name for name, own in config.task.components.items() if own.enabled and not own.eval_only]
        listed += [*config.design.components, *(config.design.core or ())]
        found.append(dict.fromkeys(listed, config.reward.default_weight) | config.reward.weights)
    return found


def with_full_reward(config: Config, variant: Variant) -> Config:
    """Return an arm's config with the weights that a design has taken from it."""
    reward = config.reward.model_copy(update={"weights": config.reward.weights | variant.left_out})
    return config.model_copy(update={"reward": reward})


def _require_rewarded(design: DesignConfig, full: Sequence[Weights]) -> None:
    """Refuse a name that no arm rewards. An arm that lacks one, as in another task's block, does without."""
    known = dict.fromkeys(name for weights in full for name in weights)
    for key, names in (("core", design.core), ("components", design.components)):
        for name in names or ():
            if name not in known:
                raise UserError(
                    f"design.{key}: {name} is not a component of the reward; {suggest(name, known)}"
                )
            if not any(weights.get(name) for weights in full):
                raise UserError(
                    f"design.{key}: {name} has the weight 0, so there is nothing to switch on or off; "
                    f"give it one, as in reward.weights.{name}=1"
                )
    if design.core and not any(_varied(design, weights) for weights in full):
        raise UserError("design.core holds every rewarded component, so no arm would differ; take one out")


def _varied(design: DesignConfig, weights: Weights) -> list[str]:
    """Return the components that the design switches on and off, in the task's order."""
    chosen = (name for name in weights if not design.components or name in design.components)
    return [name for name in chosen if weights[name] and name not in (design.core or ())]


def _cuts(design: DesignConfig, weights: Weights, varied: Sequence[str]) -> Iterator[_Cut]:
    """Yield the design's arms, its baseline first."""
    if design.kind == "add_one":
        extras = [name for name, weight in weights.items() if weight and name not in (design.core or ())]
        yield _Cut("core", extras)
        for added in varied:
            yield _Cut(f"with_{added}", [name for name in extras if name != added])
        return
    if design.kind == "factorial" and len(varied) > MOST_FACTORS:
        raise UserError(
            f"design=factorial over {len(varied)} components has {2 ** len(varied):,} arms; name at most "
            f"{MOST_FACTORS}, as in design.components=[{varied[0]},{varied[1]}], or use design=leave_one_out"
        )
    yield _Cut("full", [])
    for size in range(1, len(varied) + 1) if design.kind == "factorial" else [1]:
        for names in combinations(varied, size):
            yield _Cut("+".join(f"no_{name}" for name in names), names)


def _without(names: Sequence[str], changes: list[Change], full: Weights, compose: Compose) -> list[Change]:
    """Return `changes` with the weight 0 for these components, and every other weight as it was."""
    wanted = full | dict.fromkeys(names, 0)

    def strays(own: Sequence[Change]) -> list[str]:
        return [n for n, weight in compose(own).reward.weights.items() if weight != wanted.get(n, weight)]

    changes = [*changes, *(_weight(name, 0) for name in names)]
    # One weight may follow another, by an interpolation or by the task's `with_reward`.
    followers = strays(changes) if names else []
    changes += [_weight(name, wanted[name]) for name in followers]
    if followers and strays(changes):
        raise UserError(
            f"design: the task ties the weight of {strays(changes)[0]} to its own settings, so "
            f"{' and '.join(names)} cannot be left out alone; name the others in design.components"
        )
    return changes


def _weight(name: str, weight: float) -> Change:
    return (
        Change("reward.weights", {name: weight}) if "." in name else Change(f"reward.weights.{name}", weight)
    )


def _place_on_grid(
    variant: Variant, is_alone: bool, design: DesignConfig, varied: Sequence[str], cut: _Cut
) -> dict[str, str]:
    """Return an arm's value of each swept key. A factorial has a key for each component."""
    swept = variant.swept or ({} if is_alone else {"arm": variant.row_name})
    if design.kind != "factorial":
        return swept if is_alone else swept | {"design": cut.name}
    taken = {"arm", *swept, *Config.model_fields}
    keys = {name: f"component.{name}" if name in taken else name for name in varied}
    return swept | {key: "off" if name in cut.without else "on" for name, key in keys.items()}


def control_arms(variants: Sequence[Variant], asked: AskedArms, compose: Compose) -> list[Variant]:
    """Return each control for each block: its baseline with another reward, at every tuned value."""
    if not asked.controls:
        return []
    variants = [replace(variant, control=compose(variant.changes).reward.control) for variant in variants]
    arms = []
    for block in dict.fromkeys(variant.block for variant in variants):
        members = [variant for variant in variants if variant.block == block]
        row = baseline_among(members, asked.baseline).row_name
        for kind in dict.fromkeys(asked.controls):
            if any(kind in member.spellings for member in members):
                raise UserError(
                    f"controls=[{kind}] adds an arm {kind}, but the study already has an arm with that "
                    "name; rename your arm"
                )
            for source in (member for member in members if member.row_name == row):
                changes = [*source.changes, Change("reward.control", kind)]
                arms.append(
                    replace(source, row_name=kind, changes=changes, swept={}, control=kind, aliases=set())
                )
    return arms
