import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.tasks.loading import build_task

SMALL = ("task=reasoning_gym", "task.train_size=12", "task.eval_size=6")


@pytest.fixture(scope="session")
def make_task(tmp_path_factory):
    composer = Composer(tmp_path_factory.mktemp("empty"))

    def make(*overrides):
        return build_task(composer.config(single_changes([*SMALL, *overrides], composer.groups)).task)

    return make
