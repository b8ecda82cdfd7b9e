"""The config behind `ablate score`."""

from pathlib import Path
from typing import Any

from ablate.evaluate.predictions import score_file
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.planning.resolve import Freezer
from ablate.planning.validate import with_all_weights
from ablate.rollout.codec import Codec
from ablate.spec import usercode
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line
from ablate.store.root import Store
from ablate.tasks.loading import build_task
from ablate.tasks.scorer import Scorer


def score_predictions(path: Path, overrides: list[str], project: Path) -> dict[str, Any]:
    composer = Composer(project)
    config = composer.config(single_changes(overrides, composer.groups))
    config = Freezer(Store(project / config.root), project, quick_test=False).on_disk(config)
    usercode.import_from(project)
    scorer = Scorer(build_task(config.task), reward=config.reward)
    if not scorer.directions:
        raise UserError("the task has nothing to score with; set task.rewards=rewards.py")
    codec = _codec(config) if scorer.added and config.model.name else None
    return score_file(path, scorer, with_all_weights(config, scorer.components), codec)


def _codec(config: Config) -> Codec:
    from ablate.rollout.policy import Policy

    try:
        return Policy.given(config).load_codec()
    except (OSError, ValueError) as error:
        raise UserError(f"model.name={config.model.name} cannot be loaded: {one_line(error)}") from None
