"""The config behind `ablate score`."""

from pathlib import Path
from typing import Any

from ablate.evaluate.predictions import score_file
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.planning.preflight.prompts import load_codec
from ablate.planning.resolve import Resolver
from ablate.planning.validate import with_all_weights
from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.store.root import Store
from ablate.tasks.loading import build_task
from ablate.tasks.scorer import Scorer


def score_predictions(path: Path, overrides: list[str], project: Path) -> dict[str, Any]:
    """Score a file of predictions with the task that the overrides choose, and return the summary."""
    composer = Composer(project)
    config = composer.config(single_changes(overrides, composer.groups, project))
    config = Resolver(Store(project / config.root), project, quick_test=False).on_disk(config)
    usercode.import_from(project)
    scorer = Scorer(build_task(config.task), reward=config.reward)
    if not scorer.directions:
        raise UserError("the task has nothing to score with; set task.rewards=rewards.py")
    codec = load_codec(config) if scorer.added and config.model.name else None
    return score_file(path, scorer, with_all_weights(config, scorer.components), codec)
