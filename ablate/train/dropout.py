"""Finds and switches off a model's own dropout.

Rollouts and the reference model are computed without it, so with it the loss would score another policy.
"""

import copy
import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# Besides `Dropout` layers, models hold such rates as plain numbers. Jitter is the noise of a MoE router.
_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(prob|path|rate)|(^|_)drop$|jitter_(noise|eps)")


def has_dropout(modules: Iterable[Any], count_layers: bool = True) -> bool:
    """Whether any rate of these modules is above 0. Without `count_layers`, `Dropout` layers are ignored."""
    counted = (module for module in modules if count_layers or not isinstance(module, torch.nn.Dropout))
    return any(_rates(module) or _config_rates(module) for module in counted)


def is_rate(name: str, value: Any) -> bool:
    """Whether an attribute or a setting is a rate of dropout above 0."""
    return isinstance(value, float) and value > 0 and bool(_RATE.search(name))


def switch_off_dropout(model: Any) -> None:
    """Set every rate to 0. The config that is saved with the model keeps its rates."""
    for module in model.modules():
        for name in _rates(module):
            setattr(module, name, 0.0)
        names = _config_rates(module)
        if names:
            module.config = copy.copy(module.config)
            for name in names:
                setattr(module.config, name, 0.0)


def _rates(holder: Any) -> list[str]:
    if isinstance(holder, torch.nn.modules.dropout._DropoutNd):
        return ["p"] if holder.p else []
    return [name for name, value in vars(holder).items() if is_rate(name, value)]


def _config_rates(module: Any) -> list[str]:
    """The rates that a layer reads from its config at each call, as Falcon's do."""
    config = vars(module).get("config")
    if not isinstance(config, PreTrainedConfig) or isinstance(module, PreTrainedModel):
        return []
    read = inspect.unwrap(type(module).forward).__code__.co_names
    return [name for name in _rates(config) if name in read]
