"""A model with absolute positions is trained on the log-probabilities that it sampled from."""

import pytest
import torch

from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.tiny_models import build_model, save_model


@pytest.mark.parametrize("shared_prompt", [False, True])
def test_padding_changes_no_log_probability(project, monkeypatch, preflight_in_process, shared_prompt):
    rows = [{"question": "1+" * n + "1=", "answer": n + 1} for n in (1, 4, 8, 12)]
    project.write_rows("train.jsonl", rows)
    log_probs, plain, gaps = EpisodeTrainer._get_per_token_logps_and_entropies, build_model("gpt2"), []

    def compared(trainer, model, ids, mask, width, *arguments, **options):
        found = log_probs(trainer, model, ids, mask, width, *arguments, **options)
        assert not mask[:, 0].all()
        for row, real, given in zip(ids, mask.bool(), found[0].detach(), strict=True):
            tokens, length = row[real], int(real[-width:].sum())
            with torch.no_grad():
                alone = plain(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
            gaps.append(float((alone[-length:, 0] - given[:length]).abs().max()))
        return found

    monkeypatch.setattr(EpisodeTrainer, "_get_per_token_logps_and_entropies", compared)
    shape = ("train.max_steps=1", "train.prompts_per_step=4", "train.micro_batch=16", "train.trl.beta=0.1")
    model = save_model(project.path / "model", "gpt2")
    execute(project.plan("task=toy", f"model={model}", *shape, f"train.fast.shared_prompt={shared_prompt}"))
    assert len(gaps) == 32  # of the policy and of the reference
    assert max(gaps) < 1e-4
