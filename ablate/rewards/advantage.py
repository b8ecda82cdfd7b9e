"""From a batch's scores to its advantages. Training and `ablate check` both call `advantages`."""

import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ablate.rewards.controls import paid_scores
from ablate.rewards.weights import Scores, total_reward
from ablate.spec import usercode
from ablate.spec.config import AdvantageConfig, Config
from ablate.spec.errors import ComponentError, UserError, one_line

EPSILON = 1e-4  # added to every SD, as TRL does

Tokens = Sequence[int]


@dataclass(frozen=True)
class Advantages:
    values: list[float]
    rewards: list[float | None]  # what each episode was paid: under a control, not its own reward
    logs: dict[str, float] = field(default_factory=dict)  # further entries for the step's log


def advantages(
    config: Config,
    scores: Sequence[Scores],
    weights: Mapping[str, float],
    tokens: Sequence[Tokens],
    step: int,
) -> Advantages:
    """Return the advantage of each episode of whole, adjacent groups. `tokens` holds what the model chose.

    An episode without a reward gets 0, and the others are compared as if it were not there. `step` counts
    the finished updates, and seeds a control.
    """
    settings, size = config.advantage, config.train.num_generations
    scores, weights = paid_scores(config, scores, weights, step)
    rewards = [total_reward(score, weights, config.reward) for score in scores]
    if config.train.scales_each_component:
        return Advantages(_component_wise(scores, weights, size), rewards)
    groups = _groups(rewards, size)
    batch_sd = sample_sd([reward for group in groups for reward in group.values()])
    values, branches = [0.0] * len(scores), 0
    siblings: list[float] = []
    for group in groups:
        own, paths = list(group.values()), [tokens[place] for place in group]
        if settings.function:
            found = _call_own(settings, own, paths, [scores[place] for place in group])
        else:
            sd = {"group": sample_sd(own), "batch": batch_sd, "none": None}[settings.scale]
            found = centred(own, sd)
        if settings.kind == "sibling":
            contrasts, children = sibling_advantages(own, paths)
            pairs = zip(found, contrasts, strict=True)
            found = [settings.alpha * a + (1 - settings.alpha) * b for a, b in pairs]
            siblings, branches = siblings + contrasts, branches + children
        for place, value in zip(group, found, strict=True):
            values[place] = value
    logs = {
        "sibling_advantage_std": sample_sd(siblings),
        "sibling_group_count": branches * size / len(scores),
    }
    return Advantages(values, rewards, logs if settings.kind == "sibling" else {})


def sample_sd(values: Sequence[float]) -> float:
    return math.hypot(*centred(values)) / math.sqrt(len(values) - 1) if len(values) > 1 else 0.0


def centred(values: Sequence[float], sd: float | None = None) -> list[float]:
    """Return each value less the mean, in units of `sd` if that is given. Equal values give exact zeros."""
    mean = fmean(values) if len(set(values)) > 1 else next(iter(values), 0.0)
    return [(value - mean) / (1.0 if sd is None else sd + EPSILON) for value in values]


def standardized(values: Sequence[float]) -> list[float]:
    return centred(values, sample_sd(values))


def sibling_advantages(rewards: Sequence[float], paths: Sequence[Tokens]) -> tuple[list[float], int]:
    """Return each path's mean contrast with its siblings over all depths, and the children compared."""
    depths = max(map(len, paths), default=0)
    totals, compared = [0.0] * len(rewards), 0
    for children in _forks(paths, list(range(len(paths))), depths):
        contrasts = standardized([fmean(rewards[member] for member in child) for child in children])
        for child, contrast in zip(children, contrasts, strict=True):
            for member in child:
                totals[member] += contrast / depths
        compared += len(children)
    return totals, compared


def _forks(paths: Sequence[Tokens], members: list[int], depths: int) -> Iterator[list[list[int]]]:
    """Yield the children of each prefix that has several. Paths that end there form a child of their own."""
    parents = [members]
    for depth in range(depths):
        deeper = []
        for parent in parents:
            children = defaultdict(list)
            for member in parent:
                children[paths[member][depth] if depth < len(paths[member]) else None].append(member)
            if len(children) > 1:
                yield list(children.values())
            deeper += [child for child in children.values() if len(child) > 1]
        parents = deeper


def _groups(values: Sequence[float | None], size: int) -> list[dict[int, float]]:
    """Return the known values of each group that has any, by their place in the batch."""
    groups: dict[int, dict[int, float]] = defaultdict(dict)
    for place, value in enumerate(values):
        if value is not None:
            groups[place // size][place] = value
    return list(groups.values())


def _component_wise(scores: Sequence[Scores], weights: Mapping[str, float], size: int) -> list[float]:
    """Standardize each component in its group, and their sum over the batch: TRL's `normalize_then_sum`."""
    totals: dict[int, float] = defaultdict(float)
    for name in sorted(weights):
        for group in _groups([score[name] for score in scores], size):
            for place, value in zip(group, standardized(list(group.values())), strict=True):
                totals[place] += weights[name] * value
    found = dict(zip(totals, standardized(list(totals.values())), strict=True))
    return [found.get(place, 0.0) for place in range(len(scores))]


def own_function(settings: AdvantageConfig) -> Callable[..., Any]:
    """Return the user's function, wrapped to take `tokens` and `components` whether or not it names them."""
    function = usercode.load(settings.function or "")
    if not callable(function):
        raise UserError(f"advantage.function={settings.function} must name a function, as in FILE.py:NAME")
    signature = inspect.signature(function)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    wanted = [name for name in ("tokens", "components") if takes_all or name in signature.parameters]
    try:
        signature.bind([], **dict.fromkeys(wanted), **settings.args)
    except TypeError as error:
        raise UserError(
            f"advantage.function={settings.function}: {error}; "
            "it gets a group's rewards, then advantage.args, and may ask for tokens and components"
        ) from None
    return lambda rewards, **extras: function(rewards, **{n: extras[n] for n in wanted}, **settings.args)


def _call_own(
    settings: AdvantageConfig, rewards: list[float], tokens: list[Tokens], components: list[Scores]
) -> list[float]:
    function = own_function(settings)
    try:
        answer = function(list(rewards), tokens=tokens, components=components)
    except Exception as error:
        raise ComponentError(f"advantage.function={settings.function} raised {one_line(error)}") from error
    values = answer.tolist() if hasattr(answer, "tolist") else answer
    counted = isinstance(values, list | tuple) and len(values) == len(rewards)
    if not counted or not all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
        raise ComponentError(
            f"advantage.function={settings.function} returned {answer!r:.60} for the rewards {rewards}; "
            "return one finite number for each"
        )
    return [float(value) for value in values]
