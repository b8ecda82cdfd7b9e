"""Which settings differ between arms: in their whole configs, and in what defines a metric."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ablate.report.units import as_text
from ablate.spec.ids import digest, input_key
from ablate.spec.plan import Arm, Setup
from ablate.spec.schema import Role, flatten

ONE_FUNCTION = "add an eval_only component that is the same in every arm, and name it as eval.metric"
UNSET = "(unset)"
_NOT_OF_THE_ARM = {"root", "name", "sweep", "seed", "seeds", "baseline", "by", "launcher", "tracking"}


def config_differences(arms: Iterable[Arm]) -> dict[str, dict[str, str]]:
    """Return each arm's value of every key on which the arms' configs disagree."""
    configs = {}
    for arm in arms:
        if arm.setup:
            own = {key: value for key, value in arm.setup.config.items() if key not in _NOT_OF_THE_ARM}
            configs[arm.name] = as_texts(own)
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    values = {key: {name: config.get(key, UNSET) for name, config in configs.items()} for key in keys}
    return {key: by_arm for key, by_arm in values.items() if len(set(by_arm.values())) > 1}


def scoring_differences(one: Setup, other: Setup, metric: str) -> list[str]:
    """Return the keys under which two arms define a metric differently."""
    ours, theirs = scoring_of(one, metric), scoring_of(other, metric)
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]


def scoring_of(setup: Setup, metric: str) -> dict[str, str]:
    """Return the settings that define a metric in one arm, each as a digest of its value or content."""
    name = without_pass(metric)
    if name in setup.scoring:
        return setup.scoring[name]
    task = setup.config.get("task", {})
    options, prefix = task.get("components", {}).get(name, {}), f"task.components.{name}"

    def content(role: Role, reference: str | None) -> str | None:
        return reference and setup.eval_inputs.get(input_key(role, reference), reference)

    parts: dict[str, Any] = {f"{prefix}.args.{key}": [v] for key, v in options.get("args", {}).items()}
    parts[f"{prefix}.label"] = options.get("label")
    parts[f"{prefix}.model"] = content(Role.MODEL, options.get("model"))
    code_key = f"{prefix}.function" if options.get("function") else "task.rewards"
    if setup.component_code is None:  # an older plan knows only whole files, and not whose the metric is
        code = content(Role.CODE, options.get("function") or task.get("rewards"))
        may_be_the_tasks = not (options.get("model") or options.get("function"))
    else:
        code, may_be_the_tasks = setup.component_code.get(name), name not in setup.component_code
    if not options.get("model"):
        parts[code_key] = code
    if may_be_the_tasks:
        parts["task._target_"] = content(Role.CODE, task.get("_target_"))
        parts["task.judge.model"] = flatten(task).get("judge.model")
        if name == "cost":  # verify charges it at the arm's own prices
            parts["task.charged_weights"] = task.get("charged_weights")
    return {key: digest(value) for key, value in parts.items() if value is not None}


def without_pass(metric: str) -> str:
    """Return the name of the metric that a pass@k is computed from."""
    return re.sub(r"_pass@\d+$", "", metric)


def as_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that have a value as text, under dotted keys. 1.0 and 1 give the same text."""
    return {
        key: as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
        for key, value in flatten(settings).items()
        if value is not None
    }
