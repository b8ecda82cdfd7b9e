from functools import partial

import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.tasks.loading import build_task
from tests.recommend.shops import write_category


@pytest.fixture
def shop(project):
    return partial(write_category, project)


@pytest.fixture
def configure(project):
    def compose(*overrides):
        composer = Composer(project.path)
        return composer.config(single_changes(["task=recommend", *overrides], composer.groups))

    return compose


@pytest.fixture
def make_task(configure):
    return lambda *overrides: build_task(configure(*overrides).task)
