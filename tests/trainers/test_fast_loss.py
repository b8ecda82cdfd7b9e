"""Each fast path of the loss gives the plain one's loss and gradients, on the same rollouts."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ablate.trainers.token_tree import Tree
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import TOY
from tests.tiny_models import save_model
from tests.trainers.test_against_trl import Gradients

TALK = """
from ablate.tasks import Reply, Task

class Talk(Task):
    components = ("varied",)
    ends_when_cut = False

    def prompt(self, row):
        return [{"role": "user", "content": f"Work out {row['question']} with care" + "!" * row["answer"]}]

    def step(self, episode):
        last = len(episode.turns) > episode.sample
        return Reply(ending="done") if last else Reply("Go on." * (episode.sample % 2))

    def score(self, episode):
        return {"varied": sum(episode.completion_ids) % 7}
"""
TASK = """
_target_: talk.py:Talk
data: train.jsonl
eval_data: test.jsonl
max_turn_length: 3
"""


@pytest.fixture
def train(project, monkeypatch, preflight_in_process):
    """Returns each step's gradients and record, and the sizes of the trees that were used."""
    project.write("talk.py", TALK)
    project.write("conf/task/talk.yaml", TASK)
    play_batch, log_probs, seen = EpisodeTrainer.play_batch, Tree.log_probs, {}

    def playing(trainer):
        if not trainer.state.global_step:
            trainer.add_callback(seen["gradients"])
        return play_batch(trainer)

    def counting(tree, model, wanted):
        seen["trees"] += [tree.size] * torch.is_grad_enabled()
        return log_probs(tree, model, wanted)

    monkeypatch.setattr(EpisodeTrainer, "play_batch", playing)
    monkeypatch.setattr(Tree, "log_probs", counting)

    def run(root, architecture, *settings):
        seen.update(gradients=Gradients(), trees=[])
        model = save_model(project.path / architecture, architecture)
        shape = (
            "train.max_steps=2",
            "train.prompts_per_step=4",
            "train.learning_rate=1e-4",
            "train.threads=1",
        )
        shape += ("train.trl.top_k=2",)  # so that completions share their openings too
        (folder,) = execute(project.plan("task=talk", f"model={model}", f"root={root}", *shape, *settings))
        return seen["gradients"].steps, folder.read_metrics(), seen["trees"]

    return run


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", ["train.micro_batch=16"]),
        ("qwen2", ["model.lora=true", "train.micro_batch=4", "train.trl={beta:0.1,loss_type:grpo}"]),
        ("qwen3", ["train.trl={num_iterations:2,beta:0.1,entropy_coef:0.1,temperature:0.7}"]),
        ("llama", ["train.trl={loss_type:bnpo,mask_truncated_completions:false}"]),
    ],
)
def test_a_shared_prompt_and_the_labelled_head_change_no_gradient(train, architecture, settings):
    off = ("train.fast.shared_prompt=false", "train.fast.labelled_head=false")
    settings = [*settings, "train.fast.skip_zero_rows=false"]  # so that each row is in the logged entropy
    plain, plain_records, unused = train("plain", architecture, *settings, *off)
    fast, fast_records, trees = train("fast", architecture, *settings)
    assert trees and not unused
    assert all(gradient.norm() > 0.01 for gradient in plain)
    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-3)
    for ours, theirs in zip(fast_records, plain_records, strict=True):
        # TRL logs the entropy as a mean of the micro-batches' means.
        assert ours.pop("entropy") == pytest.approx(theirs.pop("entropy"), rel=1e-2)
        assert ours | {"step_time": 0} == pytest.approx(theirs | {"step_time": 0}, abs=1e-4, rel=1e-3)


@pytest.fixture
def causal_only(monkeypatch):
    """An attention that, like flash attention, knows padding and the order of tokens, and no other mask."""
    calls = []

    def attend(module, query, key, value, mask, **options):
        calls.append(torch.is_grad_enabled())
        sizes = {"batch_size": len(query), "q_length": query.shape[2], "kv_length": key.shape[2]}
        assert mask is None or mask.ndim == 2
        offset = key.shape[2] - query.shape[2]
        mask = sdpa_mask(**sizes, q_offset=offset, attention_mask=mask, allow_is_causal_skip=False)
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "causal_only", attend)
    monkeypatch.setitem(
        AttentionMaskInterface._global_mapping, "causal_only", lambda **kw: kw["attention_mask"]
    )
    return calls


@pytest.mark.parametrize("tokens", [16384, 220], ids=["trees alone", "trees and single rows"])
def test_the_fast_paths_work_beside_another_attention(train, causal_only, capsys, tokens):
    """Checkpointed layers are computed again in the backward pass, and must attend as they did before."""
    settings = (
        "train.trl={beta:0.1,model_init_kwargs:{attn_implementation:causal_only}}",
        "train.micro_batch=4",
        "train.fast.lean_forward=false",
    )
    settings += (f"train.micro_batch_tokens={tokens}",)
    plain, *_ = train("plain", "llama", *settings, "train.fast.shared_prompt=false")
    causal_only.clear()
    fast, _, trees = train("fast", "llama", *settings)
    assert trees and "plain path" not in capsys.readouterr().out
    assert any(causal_only) == (tokens == 220)
    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-3)


def test_cudnn_gets_no_tree_to_plan_in_either_direction(train):
    allowed, settings = [], ("train.fast.lean_forward=false", "train.trl.activation_checkpointing=true")

    def watch(module, _):
        if torch.is_grad_enabled() and type(module).__name__ == "LlamaAttention":
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        *_, trees = train("fast", "llama", "train.max_steps=1", "train.micro_batch=16", *settings)
    assert (len(trees), allowed) == (1, [False] * 4)  # two layers, and both again
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_unlikely_reply_of_the_environment_overflows_no_ratio(train):
    gradients, _, trees = train("fast", "llama", "train.trl={num_iterations:2,temperature:0.02}")
    assert trees and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("architecture", "reason"), [("qwen3_5", "the model has linear"), ("bloom", "it needs sdpa")]
)
def test_a_model_that_a_tree_would_change_takes_the_plain_path(train, capsys, architecture, reason):
    *_, trees = train("fast", architecture, "train.max_steps=1", "train.prompts_per_step=1")
    assert not trees
    assert capsys.readouterr().out.count(f"instead of train.fast.shared_prompt: {reason}") == 1


def test_a_resume_keeps_the_fast_paths_that_the_run_began_with(project):
    def provenance(steps, *settings):
        (folder,) = execute(project.plan(*TOY, f"train.max_steps={steps}", *settings))
        return folder.provenance()

    assert provenance(2, "train.fast=false")["numerics"]["fast_paths"] == []
    extended = provenance(4)
    assert (extended["numerics"]["fast_paths"], extended["numerics_changed"]) == ([], [])
    forced = provenance(6, "train.fast.shared_prompt=true")
    assert forced["numerics_changed"] == [{"step": 4, "keys": ["fast_paths"]}]
