"""Rows without a gradient are left out of the loss's passes, and the run is the same."""

import pytest
import torch
from safetensors.torch import load_file

from ablate.report.health import training_flags
from ablate.trainers.token_tree import Tree
from ablate.trainers.trl.fields import LOSS_TYPES
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.tiny_models import save_model
from tests.trainers.test_against_trl import Gradients

# Three of the eight groups vary, except in the second step, where none does.
REWARDS = """
def correct(completions, answer, trainer_state, **_):
    varies = [truth in (1, 3) and trainer_state.global_step != 1 for truth in answer]
    return [float(n % 4 == 0) if on else 0.1 for n, on in enumerate(varies)]
"""
KEPT = 3 / 8


@pytest.fixture
def train(project, monkeypatch, preflight_in_process):
    """Returns a run's gradients, log and weights, and the rows of each tree after the first rollout."""
    project.write("rewards.py", REWARDS)
    model = save_model(project.path / "model")
    play_batch, log_probs, seen = EpisodeTrainer.play_batch, Tree.log_probs, {}

    def playing(trainer):
        if not trainer.state.global_step:
            trainer.add_callback(seen["gradients"])
            seen["rows"].clear()
        return play_batch(trainer)

    def counting(tree, model, wanted):
        seen["rows"].append(len(tree.rows))
        return log_probs(tree, model, wanted)

    monkeypatch.setattr(EpisodeTrainer, "play_batch", playing)
    monkeypatch.setattr(Tree, "log_probs", counting)

    def run(skips, *settings):
        seen.update(gradients=Gradients(), rows=[])
        words = ["task=toy", f"model={model}", f"root={skips}", f"train.fast.skip_zero_rows={skips}"]
        words += [
            "train.max_steps=2",
            "train.prompts_per_step=8",
            "train.threads=1",
            "train.learning_rate=0.01",
        ]
        words += [
            "train.trl={adam_epsilon:0.1,weight_decay:0.1,generation_kwargs:{sequence_bias:[[[0],4.0]]}}"
        ]
        (folder,) = execute(project.plan(*words, *settings))
        (weights,) = folder.final.glob("*.safetensors")
        return seen["gradients"].steps, folder.read_metrics(), load_file(weights), seen["rows"]

    return run


def same_run(train, *settings):
    """Returns the logs with and without skipping, and the rows of the trees with it."""
    plain, plain_log, plain_weights, _ = train(False, *settings)
    fast, log, weights, rows = train(True, *settings)
    assert plain[0].norm() > 1e-3
    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-3)
    torch.testing.assert_close(weights, plain_weights, atol=1e-5, rtol=1e-4)
    assert [r["loss"] for r in log] == pytest.approx([r["loss"] for r in plain_log], abs=1e-5)
    return log, plain_log, rows


@pytest.mark.parametrize(
    "loss_type",
    [pytest.param(n, marks=[] if n in ("grpo", "bnpo") else pytest.mark.soak) for n in LOSS_TYPES],
)
def test_flat_groups_take_no_pass_and_a_flat_step_still_updates(train, loss_type):
    log, plain_log, rows = same_run(train, f"train.trl.loss_type={loss_type}")
    assert sum(rows) == 12 + 1  # the flat step reads one token of one row
    assert loss_type == "bnpo" or rows == [8, 4, 1]
    assert [record["frac_rows_in_loss"] for record in log] == [KEPT, 0]
    assert log[0]["entropy"] == pytest.approx(plain_log[0]["entropy"], rel=0.05)
    assert (log[1]["entropy"], log[1]["grad_norm"]) == (None, 0)
    assert log[1].keys() == log[0].keys() == plain_log[0].keys() | {"frac_rows_in_loss"}
    assert training_flags(log) == training_flags(plain_log)


def test_the_old_policy_does_not_score_them(train):
    settings = ("train.trl.num_iterations=2", "train.trl.importance_sampling_level=sequence")
    *_, rows = same_run(train, *settings, "model.lora=true")
    assert rows == [8, 4] * 3


def test_the_correction_for_a_sampler_is_logged_of_the_computed_rows(train, monkeypatch):
    rollouts = EpisodeTrainer.rollouts

    def with_a_sampler(trainer):
        """The sampler's chances are far below the policy's, so each ratio is cut at the upper bound."""
        trainer.use_vllm = False
        prompts, played = rollouts(trainer)
        trainer.use_vllm = True
        return prompts, played | {"logprobs": [[-20.0] * len(ids) for ids in played["completion_ids"]]}

    monkeypatch.setattr(EpisodeTrainer, "rollouts", with_a_sampler)
    log, plain_log, _ = same_run(train, "train.micro_batch=32")
    assert [record["sampling/importance_sampling_ratio/min"] for record in log] == [3, None]
    gap = "sampling/sampling_logp_difference/mean"
    assert log[0][gap] == pytest.approx(plain_log[0][gap], rel=0.1)


def test_padded_rows_are_left_out_too(train):
    log, *_ = same_run(train, "train.fast.shared_prompt=false", "train.micro_batch_tokens=20")
    assert log[0]["frac_rows_in_loss"] == KEPT


def test_a_kl_term_needs_each_row_that_has_a_loss(train):
    log, _, rows = same_run(train, "train.trl.beta=0.1", "train.trl.mask_truncated_completions=true")
    kept = [1 - record["completions/clipped_ratio"] for record in log]
    assert [record["frac_rows_in_loss"] for record in log] == kept
    assert sum(rows) == 2 * 32 * sum(kept) < 2 * 64


@pytest.mark.parametrize("term", ["entropy_coef=0.1", "top_entropy_quantile=0.5"])
def test_an_entropy_term_needs_all_rows(train, term):
    _, log, _, rows = train(True, f"train.trl.{term}", "train.max_steps=1")
    assert (sum(rows), "frac_rows_in_loss" in log[0]) == (32, False)
