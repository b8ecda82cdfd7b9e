"""`train.trainer` chooses a module of `ablate.trainers`, and changes nothing while it is unset."""

import subprocess
import sys

import pytest

from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import identity
from ablate.spec.schema import validate
from ablate.trainers.base import trainer_for
from tests.project import CHECKOUT

SETTINGS = {"task": {"_target_": "none"}, "model": {"name": "none"}}


def config(**train):
    return validate(Config, SETTINGS | {"train": train})


def test_the_default_follows_from_the_command():
    assert all(vars(trainer_for(config()).can).values())
    assert not any(vars(trainer_for(config(command="python own.py")).can).values())


def test_naming_the_default_changes_no_stored_config():
    assert config(trainer="trl") == config()
    assert config(trainer="command", command="own") == config(command="own")
    assert "trainer" not in config().model_dump()["train"]


def test_another_trainer_is_stored_and_enters_the_id():
    stored = Config.model_validate(config(trainer="mine").model_dump())
    assert identity(stored.train, {}) == {"trainer": "mine"}


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"trainer": "verl"}, "train.trainer=verl: no such trainer; choose from command, trl$"),
        ({"trainer": "batches"}, "no such trainer"),
        ({"trainer": "../x.py"}, "no such trainer"),
        ({"trainer": "command"}, "set train.command"),
        ({"trainer": "trl", "command": "own"}, "would ignore train.command"),
    ],
)
def test_a_trainer_that_cannot_be_is_refused(train, message):
    with pytest.raises(UserError, match=message):
        trainer_for(config(**train))


def test_asking_what_a_trainer_can_do_imports_no_torch():
    code = "import sys, ablate.trainers.trl, ablate.trainers.command; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True)
