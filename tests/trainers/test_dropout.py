"""The model's own dropout is off in GRPO, unless it is asked for."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ablate.spec.errors import UserError
from ablate.trainers.model_setup import has_dropout, switch_off_dropout
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.tiny_models import build_model, checked, save_model

ONE_STEP = ("task=toy", "train.max_steps=1", "train.prompts_per_step=2", "train.threads=1")


@pytest.mark.parametrize(
    ("architecture", "rates"),
    [
        ("gpt2", {}),  # as layers
        ("llama", {"attention_dropout": 0.5}),  # as a number
        ("falcon", {"hidden_dropout": 0.5}),  # read from the config at each call
    ],
)
def test_training_mode_gives_the_logits_of_evaluation(architecture, rates):
    model, ids = build_model(architecture, **rates), torch.arange(20)[None]
    expected, saved = model(ids).logits, model.config.to_dict()
    assert has_dropout(model.modules())
    assert not torch.allclose(model.train()(ids).logits, expected)
    switch_off_dropout(model)
    assert torch.equal(model(ids).logits, expected)
    assert model.config.to_dict() == saved


@pytest.mark.parametrize("asked", [False, True])
def test_kl_at_the_first_step(project, asked):
    model = save_model(project.path / "model", "gpt2")
    (run,) = execute(
        project.plan(*ONE_STEP, f"model={model}", "train.trl.beta=0.1", f"model.dropout={asked}")
    )
    assert (run.read_metrics()[0]["kl"] > 1e-8) == asked
    assert json.loads((run.final / "config.json").read_text())["resid_pdrop"] == 0.1


def test_a_new_adapter_keeps_the_rate_that_was_asked_for(project, monkeypatch):
    rates, play_batch = set(), EpisodeTrainer.play_batch

    def recording(trainer):
        layers = trainer.model.named_modules()
        rates.update(("lora" in name, m.p) for name, m in layers if isinstance(m, torch.nn.Dropout))
        return play_batch(trainer)

    monkeypatch.setattr(EpisodeTrainer, "play_batch", recording)
    model = save_model(project.path / "model", "gpt2")
    execute(project.plan(*ONE_STEP, f"model={model}", "model.lora={rank:2,dropout:0.3}"))
    assert rates == {(True, 0.3), (False, 0.0)}


def test_only_a_run_that_dropout_would_change_has_the_trait(tmp_path):
    gpt2, llama = (save_model(tmp_path / name, name) for name in ("gpt2", "llama"))
    as_number = save_model(tmp_path / "number", attention_dropout=0.1)
    get_peft_model(build_model(), LoraConfig(lora_dropout=0.1)).save_pretrained(tmp_path / "adapter")
    asked, by_trl = {"dropout": True}, {"trl": {"disable_dropout": True}}
    positions = "positions_from_mask"  # which GPT-2 has anyway
    assert checked(gpt2) == ["dropout_off", positions]
    assert checked(gpt2, asked) == [positions]
    assert checked(gpt2, train=by_trl) == ["inert_setting", positions]
    assert checked(llama, {"adapter": str(tmp_path / "adapter")}) == ["dropout_off"]
    assert checked(llama) == checked(gpt2, trains=False) == []
    assert checked(llama, asked) == ["inert_setting"]
    assert checked(as_number, train=by_trl) == ["inert_setting", "dropout_off"]
    with pytest.raises(UserError, match="contradicts"):
        checked(gpt2, asked, train=by_trl)
