"""What GRPO can tell apart in two configs. It sees differences within a group, and mostly not their scale."""

import math
from collections.abc import Mapping
from typing import Any

from ablate.planning.identity.results import ResolvedConfig
from ablate.rewards.weights import phases, weights_at
from ablate.spec.config import Config
from ablate.spec.ids import digest
from ablate.spec.schema import flatten
from ablate.trainers.base import trainer_for

_DIGITS = 9
# Each of these is one choice of a design, however many keys it takes. Other sections count key by key.
_CHOICES = {
    "reward": "reward",
    "task.rewards": "reward",
    "task.components": "reward",
    "curriculum": "curriculum",
    "advantage": "advantage",
    "model.lora": "model.lora",
    "train.refill_groups": "train.refill_groups",
    "model": "model",
    "warm_start": "warm_start",
}

Weights = dict[str, float]


def key_of(arm: ResolvedConfig, identity: dict[str, Any]) -> str:
    """Return a hash of `identity` with the arm's start policy, servers and evaluations."""
    every, last = arm.config.eval.every, arm.config.train.max_steps
    steps = [0, every] if arm.trains and every and every < last else [0]  # one step stands for a whole curve
    services = {service.name: service.value for service in arm.dependencies.services}
    return digest([arm.start_id, identity, services, [cell.id for cell in arm.first_cells("", steps, last)]])


def scale_free_identity(arm: ResolvedConfig) -> dict[str, Any]:
    """Return the identity of an arm's runs, with the `course` of its weights in place of their values."""
    config = arm.config
    if not arm.trains or not trainer_for(config).can.use_rollouts:
        return arm.setup.identity
    order = [config.curriculum.order_by, config.curriculum.levels] if config.curriculum.order_by else None
    reward = [config.reward.model_dump(exclude={"weights", "default_weight"}), course(config)]
    return arm.setup.identity | {"reward": reward, "curriculum": order}


def course(config: Config) -> list[tuple[int, list[Weights]]]:
    """Return the weights over a run, without a scale that has no effect: each phase's start and 3 samples.

    Weights move in a line within a phase, so two that are proportional at three steps are so throughout.
    """
    weights = config.reward.weights
    stretches = [
        (phase.start, [weights_at(weights, config.curriculum, phase[i]) for i in (0, len(phase) // 2, -1)])
        for phase in phases(config.curriculum, config.train.max_steps)
    ]
    common = max(_size(sample) for _, samples in stretches for sample in samples)
    each_step, whole_run = _scale_drops_out(config), _adam_undoes_scale(config)
    result: list[tuple[int, list[Weights]]] = []
    for start, samples in stretches:
        units = [_divided(w, _size(w) if each_step else common if whole_run else 1.0) for w in samples]
        if not result or any(unit != units[0] for unit in (*result[-1][1], *units)):
            result.append((start, units))
    return result


def choices(arm: ResolvedConfig) -> dict[str, str]:
    """Return a digest of each choice behind an arm's training, such as its reward or its model."""
    grouped: dict[str, dict[str, Any]] = {}
    for key, value in flatten(arm.setup.identity).items():
        grouped.setdefault(choice_of(key), {})[key] = value
    return {name: digest(values) for name, values in grouped.items()}


def choice_of(key: str) -> str:
    return next((name for prefix, name in _CHOICES.items() if f"{key}.".startswith(f"{prefix}.")), key)


def scale_counts(config: Config) -> bool:
    """Return whether training would change if every total reward were multiplied by one number."""
    return not (_advantage_undoes_scale(config) or _adam_undoes_scale(config))


def _scale_drops_out(config: Config) -> bool:
    return config.reward.normalize or _advantage_undoes_scale(config)


def _advantage_undoes_scale(config: Config) -> bool:
    if config.train.scales_each_component:
        return True
    return config.advantage.scale != "none" and not (config.reward.caps or config.advantage.function)


def _adam_undoes_scale(config: Config) -> bool:
    """Return whether the reward's scale only scales the whole gradient, which Adam undoes."""
    trl, advantage = config.train.trl, config.advantage
    other_terms = trl.get("beta") or trl.get("entropy_coef") or advantage.kind == "sibling"
    is_linear = not (other_terms or config.reward.caps or advantage.function)
    return is_linear and "adam" in trl.get("optim", "adam")


def _size(weights: Mapping[str, float]) -> float:
    return math.fsum(map(abs, weights.values()))


def _divided(weights: Mapping[str, float], scale: float) -> Weights:
    return {name: float(f"{weight / scale:.{_DIGITS}g}") for name, weight in weights.items() if weight}
