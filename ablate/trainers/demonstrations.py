"""The episodes that a warm start imitates."""

import random
from collections.abc import Sequence

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode


def demonstrated_episodes(task: Task, rows: Sequence[Row], config: Config) -> list[Episode]:
    """The task's demonstrations. Without any, a model from scratch learns the text of the prompts."""
    settings = config.warm_start
    rng = random.Random(derive_seed("demonstrations", settings.seed))
    episodes = [task.replay(row, turns) for row, turns in task.demonstrations(rows, settings.mistakes, rng)]
    if not episodes and not config.model.scratch:
        raise UserError(
            f"warm_start.steps={settings.steps}, but the task has no demonstrations for these rows; "
            "add a column of completions, or set warm_start.steps=0"
        )
    return episodes or [task.begin(row) for row in rows]
