"""A recipe of TRL's in conf/train/."""

import re

import pytest
import yaml

from ablate.spec.errors import UserError

RECIPE = {
    "learning_rate": 5e-6,
    "max_steps": -1,
    "num_train_epochs": 3,
    "beta": 0.04,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 6,
    "output_dir": "out",
    "dataset_name": "mine",
}


@pytest.mark.parametrize(("more", "steps"), [({}, 8), ({"max_steps": 5}, 5)])
def test_one_error_spells_every_key_and_following_it_gives_the_recipes_run(
    project, preflight_in_process, more, steps
):
    project.write("conf/train/recipe.yaml", yaml.safe_dump(RECIPE | more))
    with pytest.raises(UserError) as refusal:
        project.plan("task=toy", "train=recipe")
    assert set(re.findall(r"(\w+) →", str(refusal.value))) >= RECIPE.keys()

    plan = project.plan("task=toy", *re.findall(r"[\w.]+=\S+", str(refusal.value))).plan
    train = plan.config_of(plan.runs[0]).train
    assert (train.learning_rate, train.trl["beta"], train.max_steps) == (5e-6, 0.04, steps)
    assert (train.num_generations, train.prompts_per_step, train.micro_batch) == (8, 3, 4)
