"""Each fast path against the plain one, with a GPU's kernels. These run in pytest's own process.

In 16 bits both paths round, so each is measured against the plain path in fp32. The fast one may be
`SLACK` times as far from it as the plain one is.
"""

import copy

import pytest
import torch

from ablate.rollout.backends import selection
from ablate.rollout.backends.base import TurnRequest
from ablate.rollout.backends.beam import BeamBackend
from ablate.rollout.backends.kv_decoder import CachingBackend
from ablate.rollout.runtime import DTYPES
from ablate.tasks.episode import Choices
from ablate.trainers.token_tree import Tree
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.gpu.studies import DEVICE, preset
from tests.jobs import execute
from tests.rollout.test_fast_decoder import CODEC, GREEDY, LEAN, OWN, PROMPTS, converse, with_lora
from tests.tiny_models import build_model
from tests.trainers.test_against_trl import Gradients
from tests.trainers.test_fast_loss import TALK, TASK

pytestmark = pytest.mark.gpu

SLACK = 2
# The dtype of the weights, and that of autocast: a frozen base is held in 16 bits, and a trained one in 32.
WAYS = {"bf16": ("bf16", None), "fp16": ("fp16", None), "bf16_autocast": ("fp32", "bf16")}
DECODERS = pytest.mark.parametrize("fast", [OWN, LEAN], ids=["own", "lean"])
ARCHITECTURES = pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "lora"])


def model_of(architecture):
    if architecture == "llama":  # with heads as wide as real ones
        model = build_model(hidden_size=512, num_attention_heads=4, initializer_range=0.05)
    else:
        model = with_lora(build_model("qwen2")) if architecture == "lora" else build_model(architecture)
    return model.to(DEVICE)


def distance(found, exact):
    return float((found.float() - exact).norm() / exact.norm())


@DECODERS
@ARCHITECTURES
def test_in_fp32_the_decoder_gives_the_tokens_of_generate(architecture, fast):
    model = model_of(architecture)
    decoder, plain = (selection.sampling_backend(model, CODEC, GREEDY, 8, paths) for paths in (fast, ()))
    assert isinstance(decoder, CachingBackend)
    assert converse(decoder) == converse(plain)


@DECODERS
@ARCHITECTURES
@pytest.mark.parametrize("way", WAYS)
def test_in_16_bits_the_decoder_rounds_no_worse_than_the_model(monkeypatch, way, architecture, fast):
    """Rows of different lengths are fed the same text, over two turns."""
    exact, (held, cast) = model_of(architecture), WAYS[way]
    model = copy.deepcopy(exact)
    for weight in model.parameters():  # `model.to` would also round the rotary frequencies
        weight.data = weight.data.to(DTYPES[held])
    text, seen = CODEC.encode("the same forty letters follow every row."), []

    def follow_text(logits, streams):
        seen.append(logits)
        return torch.full([len(logits)], text[len(seen) - 1], device=logits.device)

    def logits_of(model):
        ids = (torch.tensor([row + text[:-1]], device=DEVICE) for row in rows)
        return torch.cat([model(input_ids=row).logits[:, -len(text) :] for row in ids])

    monkeypatch.setattr(selection, "chooser", lambda _: follow_text)
    rows, turn = sorted(map(CODEC.encode, PROMPTS), key=len), len(text) // 2
    with torch.no_grad():
        expected = logits_of(exact)
        with torch.autocast(DEVICE, DTYPES[cast or "bf16"], enabled=bool(cast)):
            plain, decoder = logits_of(model), selection.sampling_backend(model, CODEC, GREEDY, 8, fast)
            for start in (0, turn):
                decoder.generate([TurnRequest(row + text[:start], turn) for row in rows], [], [])
    errors = distance(torch.stack(seen, 1), expected), distance(plain, expected)
    print("Errors of the decoder and of the model:", *errors)
    assert errors[0] < SLACK * errors[1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"], ids=["in_one_row", "in_own_rows"])
def test_a_beam_search_ranks_as_on_the_cpu(architecture):
    choices = Choices(tuple(f"{a}{b}" + "x" * (a == b) for a in "abcde" for b in "abcd"))
    prompts, model = list(map(CODEC.encode, PROMPTS)), model_of(architecture)

    def beams(device):
        rows = BeamBackend(model.to(device), CODEC, choices, 64).rank(
            prompts, 6, CODEC.tokenizer.eos_token_id
        )
        return [[beam.text for beam in row] for row in rows], [b.log_probability for row in rows for b in row]

    (texts, scores), (expected_texts, expected_scores) = beams(DEVICE), beams("cpu")
    assert texts == expected_texts
    assert scores == pytest.approx(expected_scores, abs=1e-3)


@pytest.fixture
def gradient(project, monkeypatch, preflight_in_process):
    """Returns the gradient of a run's first step, and whether it took a tree. All get the same episodes."""
    project.write("talk.py", TALK)
    project.write("conf/task/talk.yaml", TASK)
    play_batch, log_probs, seen = EpisodeTrainer.play_batch, Tree.log_probs, {}

    def replaying(trainer):
        trainer.add_callback(seen["gradients"])
        if trainer.accelerator.scaler:  # its first scale may overflow, and the step would be skipped
            trainer.accelerator.scaler._init_scale = 1024.0
        return copy.deepcopy(seen.setdefault("episodes", play_batch(trainer)))

    def noting(tree, model, wanted):
        seen["tree"] |= torch.is_grad_enabled()
        return log_probs(tree, model, wanted)

    monkeypatch.setattr(EpisodeTrainer, "play_batch", replaying)
    monkeypatch.setattr(Tree, "log_probs", noting)

    def run(precision, fast, *settings):
        seen.update(gradients=Gradients(), tree=False)
        one_step = ("task=talk", "train.max_steps=1", "train.prompts_per_step=4", "train.fast.vllm=false")
        way = (f"train.precision={precision}", f"train.fast.shared_prompt={fast}", f"root={precision}{fast}")
        execute(project.plan(*one_step, *settings, *way))
        assert seen["tree"] == fast
        return seen["gradients"].steps[0]

    return run


@pytest.mark.parametrize("name", ["smollm2_135m", "qwen2_5_1_5b"], ids=["llama_with_lora", "qwen2_in_full"])
def test_the_tree_gives_the_plain_gradient(project, gradient, name):
    settings = (*preset(project, name), "train.trl.beta=0.1", "train.trl.top_k=2")
    exact = gradient("fp32", False, *settings)
    error = distance(gradient("fp32", True, *settings), exact)
    print("Error of the tree in fp32:", error)
    assert error < 1e-4
    for precision in ("bf16", "fp16") if DEVICE == "cuda" else ("bf16",):
        errors = [distance(gradient(precision, fast, *settings), exact) for fast in (True, False)]
        print(f"Errors of the tree and of the plain loss in {precision}:", *errors)
        assert errors[0] < SLACK * errors[1] < 0.2
