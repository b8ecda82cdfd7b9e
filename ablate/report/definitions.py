"""What defines a metric in an arm: its function, model and arguments, or the task that computes it."""

import re
from typing import Any

from ablate.spec.ids import digest, input_key
from ablate.spec.plan import Setup
from ablate.spec.schema import Role, flatten

ONE_FUNCTION = "add an eval_only component that is the same in every arm, and name it as eval.metric"


def scoring_of(setup: Setup, metric: str) -> dict[str, str]:
    """The settings that define a metric in one arm, each with a digest of its value or its content."""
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


def scoring_differences(one: Setup, other: Setup, metric: str) -> list[str]:
    """The keys under which two arms define a metric differently."""
    ours, theirs = scoring_of(one, metric), scoring_of(other, metric)
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]


def without_pass(metric: str) -> str:
    """The metric that a pass@k is computed from."""
    return re.sub(r"_pass@\d+$", "", metric)
