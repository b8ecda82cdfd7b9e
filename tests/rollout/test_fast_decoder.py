"""The decoder gives what `generate` gives, for less work."""

import copy
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma2Config

from ablate.rollout import runtime
from ablate.rollout.backends import kv_decoder, kv_forward, projections
from ablate.rollout.backends.base import NonFiniteOutput, TurnRequest
from ablate.rollout.backends.generate import InProcessBackend
from ablate.rollout.backends.sampling import checked, chooser
from ablate.rollout.backends.selection import sampling_backend
from tests.tiny_models import SIZES, build_model, byte_codec

CODEC, GREEDY = byte_codec(), {"temperature": 0}
OWN, LEAN = ["prefix_cache"], ["prefix_cache", "lean_forward"]
PACKED = [*LEAN, "packed_weights"]
OPENING = "You are asked to go on with this: "
PROMPTS = [OPENING + text for text in ("a", "a", "quite another line", "a", "b" * 60, "b" * 60, "")]


def converse(backend, prompts=PROMPTS, budget=9):
    """Three turns of uneven lengths, with replies of uneven lengths. Some rows leave early."""
    rows, turns = [CODEC.encode(prompt) for prompt in prompts], []
    for turn in range(3):
        requests = [TurnRequest(row, budget + number * 5 % 7) for number, row in enumerate(rows)]
        turns.append(backend.generate(requests, set(range(20)), ["e"]))
        replies = (CODEC.encode("reply" * (number % 3)) for number in range(len(rows)))
        rows = [row + new + reply for row, new, reply in zip(rows, turns[-1], replies, strict=True)][turn:]
    return turns


def with_lora(model):
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return adapted.eval()


@pytest.mark.parametrize("fast", [OWN, LEAN, PACKED], ids=["own", "lean", "packed"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "lora"])
def test_greedy_turns_equal_those_of_generate(architecture, fast, capsys):
    model = with_lora(build_model("qwen2")) if architecture == "lora" else build_model(architecture)
    expected = converse(InProcessBackend(model, CODEC, GREEDY, 8))
    assert len({len(turn) for turns in expected for turn in turns}) > 3
    for batch_size in (8, 3):
        assert converse(sampling_backend(model, CODEC, GREEDY, batch_size, fast)) == expected
    assert "plain path" not in capsys.readouterr().out


def test_long_prompts_go_in_pieces_and_the_cache_grows(monkeypatch):
    for name, value in {"PREFILL_TOKENS": 16, "PADDING_TOKENS": 2, "SPARE_COLUMNS": 1}.items():
        monkeypatch.setattr(kv_decoder, name, value)
    model = build_model()
    fast, plain = (sampling_backend(model, CODEC, GREEDY, 8, switches) for switches in (LEAN, ()))
    assert converse(fast, budget=30) == converse(plain, budget=30)


@pytest.mark.parametrize("rows", [8, 3])
def test_looking_at_the_tokens_less_often_changes_no_turn(monkeypatch, rows):
    """That is how a GPU decodes."""
    model = build_model()
    expected = converse(sampling_backend(model, CODEC, GREEDY, rows, ()))
    monkeypatch.setitem(kv_decoder.TOKENS_AT_ONCE, "cpu", 4)
    assert converse(sampling_backend(model, CODEC, GREEDY, rows, LEAN)) == expected


def in_16_bits(model):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


@pytest.mark.parametrize("published", [in_16_bits, lambda model: model], ids=["in_16_bits", "in_32_bits"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], None], ids=["all", "some", "none"])
def test_packed_layers_follow_training_and_leave_the_weights_alone(monkeypatch, published, targets):
    monkeypatch.setattr(projections, "LARGE_LAYER", 1)
    model = published(build_model("qwen2"))
    attention = model.model.layers[0].self_attn
    if targets:
        get_peft_model(model, LoraConfig(r=2, lora_alpha=6, target_modules=targets, init_lora_weights=False))
    layers, hidden = (
        (attention.q_proj, attention.k_proj, attention.v_proj),
        torch.randn(3, 2, SIZES["hidden_size"]),
    )
    for _ in range(2):
        before = copy.deepcopy(model.state_dict())
        with torch.no_grad():
            expected = torch.cat([layer(hidden) for layer in layers], -1)
            torch.testing.assert_close(projections.packed(*layers)(hidden), expected, atol=2e-6, rtol=1e-5)
            torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data += 0.01 * torch.randn_like(weight)


@torch.no_grad()
def test_frozen_weights_are_packed_once_and_in_16_bits_only_if_they_fit(monkeypatch, require):
    require(torch.backends.quantized.engine in ("x86", "fbgemm"), "this build of torch has no FBGEMM")
    monkeypatch.setattr(projections, "LARGE_LAYER", 1)
    layer = in_16_bits(torch.nn.Linear(8, 8))
    first = projections._half_copy([layer])
    assert first is not None and projections._half_copy([layer]) is first
    layer.weight.data *= 2
    second = projections._half_copy([layer])
    assert second is not None and second is not first
    for value in (1 + 2**-12, 70_000):
        layer.weight.data[-1, -1] = value
        assert projections._half_copy([layer]) is None


def test_waiting_turns_take_the_rows_of_those_that_have_ended(monkeypatch):
    backend = sampling_backend(build_model(), CODEC, GREEDY, 2, LEAN)
    passes = record_passes(monkeypatch)
    budgets = {"ab": 6, "cd": 2, "ef": 2, "gh": 2}
    backend.generate([TurnRequest(CODEC.encode(OPENING + text), n) for text, n in budgets.items()], [], [])
    admitted = [
        (1, 1),
        (2, 1),
        (2, 1),
    ]  # a letter after the opening, and then two tokens beside the long turn
    assert passes == [(1, len(OPENING)), (2, 1), (2, 1), (2, 1), *admitted, *admitted]


def record_passes(monkeypatch):
    passes, original = [], kv_forward.LeanForward.__call__
    monkeypatch.setattr(
        kv_forward.LeanForward,
        "__call__",
        lambda f, ids, *rest: passes.append(ids.shape) or original(f, ids, *rest),
    )
    return passes


def test_each_token_is_computed_once(monkeypatch):
    backend = sampling_backend(build_model(), CODEC, GREEDY, 8, LEAN)
    passes = record_passes(monkeypatch)
    rows = [CODEC.encode(OPENING + text) for text in ("abc", "abc", "xyz", "xyz")]
    turns = backend.generate([TurnRequest(row, 1 + n // 2) for n, row in enumerate(rows)], [], [])
    assert passes == [(1, len(OPENING)), (2, 2), (4, 1), (2, 1)]
    passes.clear()
    backend.generate([TurnRequest(rows[3] + turns[3] + [50] * 5, 1)], [], [])
    assert passes == [(1, 5), (1, 1)]


@pytest.mark.parametrize(
    ("architecture", "reason"), [("qwen3_5", "linear_attention layers"), ("bloom", "sdpa"), ("mistral", None)]
)
def test_what_it_cannot_serve_is_left_to_generate(architecture, reason, capsys):
    """The third has a window that these rows outgrow."""
    model = build_model(architecture)
    fast, plain = (sampling_backend(model, CODEC, GREEDY, 8, switches) for switches in (LEAN, ()))
    assert converse(fast, PROMPTS[:3], 2) == converse(plain, PROMPTS[:3], 2)
    said = capsys.readouterr().out
    assert reason in said if reason else "plain path" not in said


def test_it_serves_a_model_with_another_attention_and_leaves_that_as_it_was(capsys):
    model = build_model()
    model.set_attn_implementation("eager")
    fast, plain = (sampling_backend(model, CODEC, GREEDY, 8, switches) for switches in (OWN, ()))
    assert converse(fast) == converse(plain)
    assert (capsys.readouterr().out, model.config._attn_implementation) == ("", "eager")


def test_sdpa_does_not_stand_in_for_an_attention_that_caps_its_scores(capsys):
    config = Gemma2Config(**SIZES, head_dim=8, vocab_size=262)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    assert isinstance(sampling_backend(model, CODEC, GREEDY, 8, OWN), InProcessBackend)
    assert "cannot stand in for this model's eager" in capsys.readouterr().out


def test_the_probe_catches_a_model_that_only_looks_like_a_llama(capsys):
    model = build_model()
    model.model.layers[0].register_forward_hook(lambda _, inputs, output: output + 1)
    fast, plain = (sampling_backend(model, CODEC, GREEDY, 8, switches) for switches in (LEAN, ()))
    assert converse(fast) == converse(plain)
    assert "instead of train.fast.lean_forward: log-probabilities differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 1.0}, [8, 0, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 0, 16, 4, 1]),
        ({"temperature": 1.0, "top_k": 2}, [8, 0, 4, 0, 0]),
        ({"temperature": 1.0, "top_p": 0.9}, [8, 0, 4, 2, 0]),
        ({"temperature": 1.0, "min_p": 0.3}, [8, 0, 4, 0, 0]),
    ],
)
@pytest.mark.parametrize("streams", [torch.Generator(), [torch.Generator()] * 40_000], ids=["shared", "own"])
def test_samples_follow_the_distribution(sampling, weights, streams):
    (streams[0] if isinstance(streams, list) else streams).manual_seed(0)
    counts = Counter(
        chooser(sampling)(torch.tensor([8.0, 0, 4, 2, 1]).log().repeat(40_000, 1), streams).tolist()
    )
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[n] / 40_000 for n in range(5)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.01
    )


@pytest.mark.parametrize("size", [2048, 2000])
def test_samples_from_a_large_vocabulary_follow_the_distribution(size):
    chances = {0: 0.1, 255: 0.2, 256: 0.3, 300: 0.15, size - 1: 0.25}
    logits = torch.full([size], -torch.inf)
    logits[list(chances)] = torch.tensor(list(chances.values())).log()
    choose, stream = chooser({"temperature": 1}), torch.Generator().manual_seed(0)
    counts = Counter(choose(logits.repeat(10_000, 1), stream).tolist())
    assert {token: count / 10_000 for token, count in counts.items()} == pytest.approx(chances, abs=0.015)
    logits[7] = torch.nan
    with pytest.raises(NonFiniteOutput):
        checked(choose(logits[None], stream).item())


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [float("nan"), float("inf")])
def test_logits_that_are_no_numbers_are_an_error(temperature, broken):
    logits = torch.tensor([[0.0, 1.0], [0.0, broken]])
    good, bad = chooser({"temperature": temperature})(logits, torch.Generator()).tolist()
    assert checked(good) in (0, 1)
    with pytest.raises(NonFiniteOutput):
        checked(bad)


@pytest.mark.parametrize("at_once", [1, 4])
def test_a_model_that_has_diverged_ends_the_decoding(monkeypatch, at_once):
    monkeypatch.setitem(kv_decoder.TOKENS_AT_ONCE, "cpu", at_once)
    model = build_model()
    backend = sampling_backend(model, CODEC, {"temperature": 1}, 8, LEAN)
    model.model.norm.weight.data[0] = float("nan")
    with pytest.raises(NonFiniteOutput):
        converse(backend)


@pytest.mark.parametrize("stop", ["</a>", "é", "答案", " ", "\nObs:"])
def test_a_stop_string_is_seen_at_the_token_that_completes_it(stop):
    ids, completed = CODEC.encode(f"x</b>è答{stop}yz"), CODEC.stop_test((stop,))
    assert next(size for size in range(1, len(ids)) if completed(ids[:size])) == len(ids) - 2


def test_onednn_gives_the_same_logits_and_gradients(monkeypatch, require):
    require(torch.backends.mkldnn.is_available(), "this build of torch has no oneDNN")
    monkeypatch.setattr(runtime, "LARGE_LAYER", 1)
    plain, fast, ids = build_model("qwen2"), build_model("qwen2"), torch.arange(40).view(2, -1)
    runtime.Machine("cpu", "fp32", frozenset({"onednn"})).prepare(fast)
    assert type(fast.lm_head) is not type(plain.lm_head)
    found = []
    for model in (plain, fast):
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        found.append([output.logits, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
