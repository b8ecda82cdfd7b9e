import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import single_changes
from ablate.tasks.loading import build_task


@pytest.fixture(scope="session")
def configure(tmp_path_factory):
    composer = Composer(tmp_path_factory.mktemp("empty"))
    return lambda *overrides: composer.config(single_changes(["task=verify", *overrides], composer.groups))


@pytest.fixture(scope="session")
def make_task(configure):
    return lambda *overrides: build_task(configure(*overrides).task)


@pytest.fixture(scope="session")
def real_file(shared_data):
    return shared_data / "candidates" / "gsm8k_model_solutions.jsonl"
