"""Follows a project that was moved or copied together with its root."""

import json
from pathlib import Path

from ablate.spec.plan import Plan
from ablate.store.study import Study


def relocated(plan: Plan, study: Study) -> Plan:
    """`plan` with its paths below the project where `study` now lies, if all its files are there."""
    if plan.standalone or not plan.project:
        return plan
    was, root = Path(plan.project), Path(plan.setup_of(plan.runs[0]).config["root"])
    if root == study.store.root or not root.is_relative_to(was):
        return plan
    depth = len(root.relative_to(was).parts)
    now = [study.store.root, *study.store.root.parents][min(depth, len(study.store.root.parents))]
    old, new = (json.dumps(f"{path}/")[1:-1] for path in (was, now))
    text = (
        json.dumps(plan.model_dump(mode="json")).replace(f'"{old}', f'"{new}').replace(f":{old}", f":{new}")
    )
    moved = Plan.model_validate_json(text).model_copy(update={"project": str(now)})
    setups = [moved.setup_of(run) for run in moved.runs]
    references = {key.partition(":")[2] for setup in setups for key in setup.inputs | setup.eval_inputs}
    files = (Path(reference.partition(".py:")[0] + ".py" * (".py:" in reference)) for reference in references)
    return moved if all(file.exists() for file in files if file.is_relative_to(now)) else plan
