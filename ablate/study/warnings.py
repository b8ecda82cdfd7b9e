"""What is legal in a design, and probably not meant."""

import json
import re
from collections.abc import Iterator, Sequence

from ablate.spec.config import CurriculumConfig
from ablate.spec.plan import Notice
from ablate.study.freezing import Frozen
from ablate.study.tree import Tree
from ablate.train.trl_fields import inert_fields


def design_warnings(arms: Sequence[Frozen], settings: Sequence[Tree]) -> list[Notice]:
    notices = [notice for arm, tree in zip(arms, settings, strict=True) for notice in _of_arm(arm, tree)]
    curricula = [arm.config.curriculum for arm in arms]
    if not any(curriculum.components or curriculum.points for curriculum in curricula):
        for key in ("steps", "factor", "interpolation"):
            if any(getattr(curriculum, key) != getattr(CurriculumConfig(), key) for curriculum in curricula):
                message = f"curriculum.{key} has no effect: name what to hold back in curriculum.components"
                notices.append(Notice(code="inert_curriculum", message=message))
    return list({notice.message: notice for notice in notices}.values())


def _of_arm(arm: Frozen, settings: Tree) -> Iterator[Notice]:
    config = arm.config
    yield from arm.facts.warnings
    if config.train.command:
        return
    if config.train.num_generations == arm.facts.choices and arm.trains:
        message = (
            f"the task allows {arm.facts.choices} completions, so every group is all of them, and no more"
        )
        yield Notice(code="few_choices", message=message)
    for message in inert_fields(config.train.trl):
        yield Notice(code="inert_setting", message=message)
    for name in config.variables:
        if not re.search(rf"\$\{{[^\"]*\b{re.escape(name)}\b", json.dumps(settings, default=str)):
            message = f"nothing reads {name}; refer to it as ${{{name}}}, or check its spelling"
            yield Notice(code="unused_key", message=message)
