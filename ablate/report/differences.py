"""What differs between nested settings."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ablate.spec.plan import Arm

UNSET = "(unset)"
_NOT_OF_THE_ARM = {"root", "name", "sweep", "seed", "seeds", "baseline", "by", "launcher", "tracking"}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, with each value as text."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        elif value is not None:
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            flat[f"{prefix}{key}"] = (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
    return flat


def config_differences(arms: Iterable[Arm]) -> dict[str, dict[str, str]]:
    """For each key on which the arms' configs disagree, each arm's value."""
    configs = {
        arm.name: flatten(
            {key: value for key, value in arm.setup.config.items() if key not in _NOT_OF_THE_ARM}
        )
        for arm in arms
        if arm.setup
    }
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    values = {key: {name: config.get(key, UNSET) for name, config in configs.items()} for key in keys}
    return {key: by_arm for key, by_arm in values.items() if len(set(by_arm.values())) > 1}
