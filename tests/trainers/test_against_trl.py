"""On the same rollouts, `task=prompts` gives the stock trainer's loss and gradients."""

import dataclasses

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from ablate.planning.hydra.overrides import TRL_ALIASES
from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.trainers.trl import fields as trl_fields
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import TOY
from tests.tiny_models import save_model

REWARDS = """
def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def correct(completions, answer, **kwargs):
    return [float(len(text_of(completion)) == truth) for completion, truth in zip(completions, answer)]

def brevity(completion_ids, completions, **kwargs):
    return [-len(ids) / 10 for ids in completion_ids]

def sometimes(completions, **kwargs):
    return [None if len(text) % 3 == 0 else ord(text[0]) % 5 for text in map(text_of, completions)]
"""


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
        self.steps.append(torch.cat([parameter.grad.flatten() for parameter in trained]))


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({}, False),
        ({"loss_type": "grpo", "beta": 0.1, "temperature": 0.7, "scale_rewards": "batch"}, True),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True}, False),
        ({"multi_objective_aggregation": "normalize_then_sum", "num_iterations": 2}, False),
    ],
)
def test_loss_and_gradients(project, monkeypatch, fields, chat):
    project.write("rewards.py", REWARDS)
    model = save_model(project.path / "model")
    # A favoured end token, so that some completions end and others are cut off.
    settings = fields | {"generation_kwargs": "{sequence_bias:[[[0],4.0]]}"}
    study = project.plan(
        *("task=toy", f"model={model}", f"task.chat={chat}", "reward.weights.brevity=0.3", "train.threads=1"),
        *("train.max_steps=2", "train.prompts_per_step=8", "train.learning_rate=1e-3"),
        *(
            "train.trl.shuffle_dataset=false",
            *(f"train.trl.{name}={value}" for name, value in settings.items()),
        ),
    )
    batches, ours, play_batch = [], Gradients(), EpisodeTrainer.play_batch

    def recording(trainer):
        if not batches:
            trainer.add_callback(ours)
        batches.append(play_batch(trainer))
        return batches[-1]

    monkeypatch.setattr(EpisodeTrainer, "play_batch", recording)
    (folder,) = execute(study)
    assert {episode.truncated for episode in batches[0]} == {True, False}

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            episodes = batches.pop(0)
            assert prompt_ids == [episode.prompt_ids for episode in episodes]
            return [episode.completion_ids for episode in episodes], None, None

    AcceleratorState._reset_state(reset_partial_state=True)
    rewards, theirs = usercode.load(str(project.path / "rewards.py")), Gradients()
    rows = [{"prompt": episode.prompt, "answer": episode.row["answer"]} for episode in batches[0][::4]]
    arguments = GRPOConfig(
        output_dir=str(project.path / "stock"),
        **{
            "use_cpu": True,
            "bf16": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "shuffle_dataset": False,
        },
        **{
            "max_steps": 2,
            "learning_rate": 1e-3,
            "lr_scheduler_type": "constant",
            "max_completion_length": 4,
        },
        **{"num_generations": 4, "per_device_train_batch_size": 32, "reward_weights": [1, 0.3, 1]},
        **fields,
    )
    functions = [rewards.correct, rewards.brevity, rewards.sometimes]
    stock = Replaying(str(model), functions, arguments, Dataset.from_list(rows), callbacks=[theirs])
    stock.train()

    assert len(ours.steps) == len(theirs.steps) == 2
    for step, record in enumerate(folder.read_metrics()):
        expected = stock.state.log_history[step]
        assert theirs.steps[step].norm() > 0.01
        torch.testing.assert_close(ours.steps[step], theirs.steps[step], atol=2e-5, rtol=1e-3)
        assert record["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert record["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        if "reward" in expected:
            assert record["reward_mean"] == pytest.approx(expected["reward"], abs=1e-5)


def test_each_field_is_honoured_or_refused_by_name():
    names = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert names > trl_fields.HONOURED
    for name in names - trl_fields.HONOURED - TRL_ALIASES.keys():
        with pytest.raises(UserError, match=rf"train\.trl\.{name} is refused"):
            trl_fields.check_fields({name: 1})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("betta=0.1", "did you mean beta?"),
        ("max_prompt_length=9", "is not a field of GRPOConfig"),
        ("beta=0.o1", "train.trl.beta=0.o1: expected float"),
        ("loss_type=dr_grop", "did you mean dr_grpo?"),
        ("data_seed=1", "set seed"),
        ("sync_ref_model=true", "needs train.trl.beta"),
        ("lr_scheduler_type=cosin", "cosin"),
        ("generation_kwargs.num_beams=2", "num_beams is refused"),
    ],
)
def test_a_bad_field_is_refused_while_planning(project, override, message):
    with pytest.raises(UserError) as refusal:
        project.plan(*TOY, f"train.trl.{override}")
    assert message in str(refusal.value)


def test_a_field_that_the_others_leave_idle_is_warned_of(project):
    (notice,) = project.plan(*TOY, "train.trl.epsilon=0.3").plan.warnings
    assert (notice.code, "num_iterations" in notice.message) == ("inert_setting", True)
    assert not project.plan(*TOY, "train.trl.epsilon=0.3", "train.trl.num_iterations=2").plan.warnings


@pytest.mark.parametrize("field", ["top_k=1", "top_p=0.001", "min_p=1.0", "temperature=0.0001"])
def test_sampling_fields_reach_the_rollouts(project, field):
    (narrow,), (free,) = (
        execute(project.plan(*TOY, "train.max_steps=2", *extra)) for extra in ([f"train.trl.{field}"], [])
    )
    assert [record["frac_reward_zero_std"] for record in narrow.read_metrics()] == [1, 1]
    assert [record["frac_reward_zero_std"] for record in free.read_metrics()] != [1, 1]
