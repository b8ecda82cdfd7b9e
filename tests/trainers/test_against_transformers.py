"""The model that is scored and trained is the one that plain transformers and PEFT load."""

import json
import shutil

import httpx
import huggingface_hub
import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, set_seed

from ablate.rollout.adapters import merged
from ablate.rollout.policy import Policy
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.store.models import load_whole
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import weights
from tests.tiny_models import build_model, byte_codec, checked, save_model

IDS = torch.arange(3, 262, 11)[None]
SHORT = ("task=toy", "train.max_steps=1", "train.prompts_per_step=2", "train.learning_rate=1e-2")
VARIED = "def score(completions, completion_ids, **kwargs): return list(map(sum, completion_ids))"
ADAPTERS = {
    "plain": {"target_modules": ["q_proj"]},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "copied_head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "token_rows": {"target_modules": ["q_proj"], "trainable_token_indices": [14, 25]},
    "added_tokens": {"target_modules": ["q_proj"], "added": 2},
    "added_token_rows": {"target_modules": ["q_proj"], "trainable_token_indices": [262], "added": 1},
    "changed_embeddings": {"target_modules": ["q_proj"], "added": 0},
}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def policy_of(base, adapter=None):
    model = {"name": str(base), "adapter": adapter and str(adapter)}
    return Policy.given(Config(task={"_target_": "none"}, model=model))


def save_adapter(base, folder, added=None, **settings):
    """Returns the adapted model. With `added`, it has that many more tokens, and embeddings of its own."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), byte_codec().tokenizer
    set_seed(1)
    if added is not None:
        tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.get_input_embeddings().weight.data.normal_(std=0.2)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers="auto" if added is None else True)
    tokenizer.save_pretrained(folder)
    return model


def rewrite(file, change):
    save_file(change({name: t.clone() for name, t in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_loaded_or_merged_gives_pefts_logits(tmp_path, kind, tied):
    base, adapter = save_model(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "adapter"
    expected = logits(save_adapter(base, adapter, **ADAPTERS[kind]))
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(adapter)), expected)
    policy = policy_of(base, adapter)
    torch.testing.assert_close(logits(policy.load_model(torch.float32)), expected)
    served = AutoModelForCausalLM.from_pretrained(policy.whole_model(tmp_path / "merged"))
    torch.testing.assert_close(logits(served), expected, atol=1e-4, rtol=0)
    shares = served.get_input_embeddings().weight is served.get_output_embeddings().weight
    assert (
        shares == served.config.tie_word_embeddings == (tied and "head" not in kind and kind != "embedding")
    )

    wrong_before = tied and kind in ("embedding", "head")
    found = checked(base, {"adapter": str(adapter)}, trains=False, eval={"server": {"url": "service:own"}})
    assert found == (["tied_merge"] if wrong_before else [])


@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        ("token_rows", True),
        ("added_token_rows", False),
        ("changed_embeddings", True),
        ("copied_head", False),
        ("embedding", True),
        ("added_token_rows", True),
    ],
)
def test_a_checkpoint_gives_the_logits_of_the_model_that_was_trained(project, monkeypatch, kind, tied):
    base, adapter = save_model(project.path / "base", tie_word_embeddings=tied), project.path / "adapter"
    start = logits(save_adapter(base, adapter, **ADAPTERS[kind]))
    trained, save = [], EpisodeTrainer._save_checkpoint

    def recording(trainer, *arguments):
        trained.append(logits(trainer.model))
        save(trainer, *arguments)

    monkeypatch.setattr(EpisodeTrainer, "_save_checkpoint", recording)
    project.write("rewards.py", VARIED)
    (run,) = execute(project.plan(*SHORT, f"model={adapter}", "train.trl.beta=0.1"))
    assert run.read_metrics()[0]["kl"] == pytest.approx(0, abs=1e-8)
    assert not torch.allclose(trained[-1], start, atol=1e-3)
    scored = policy_of(base, adapter).at(run.final).load_model(torch.float32)
    for model in (scored, AutoPeftModelForCausalLM.from_pretrained(run.final)):
        torch.testing.assert_close(logits(model), trained[-1], atol=1e-4, rtol=0)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, run.final))
    rows = [name for name in after if name.endswith("trainable_tokens_delta")]
    assert not tied or not any(torch.equal(before[name], after[name]) for name in rows)
    traits = checked(base, {"adapter": str(adapter)}, train={"trl": {"beta": 0.1}})
    assert ("adapter_embeddings" in traits) == ("added" in ADAPTERS[kind])
    assert ("whole_reference" in traits) == (kind == "embedding" or "token_rows" in kind)


def test_a_warm_start_begins_at_the_given_adapter_and_ends_in_fp32(project):
    base, adapter = save_model(project.path / "base", tie_word_embeddings=True), project.path / "adapter"
    expected = logits(save_adapter(base, adapter, **ADAPTERS["embedding"]))
    warm = ("steps=1", "learning_rate=1e-12", "batch_size=2", "lora_rank=2")
    study = project.plan(
        *SHORT, f"model={adapter}", "train.precision=bf16", *(f"warm_start.{w}" for w in warm)
    )
    execute(study, stages=["warm_start"])
    start = AutoModelForCausalLM.from_pretrained(study.store.start(study.plan.runs[0].start).final)
    torch.testing.assert_close(logits(start), expected, atol=1e-4, rtol=0)
    settings = {"warm_start": {"steps": 1, "lora_rank": 2}}
    assert checked(base, {"adapter": str(adapter)}, **settings) == ["tied_merge"]
    assert checked(base, train={"precision": "bf16"}, **settings) == ["fp32_merge"]


def test_an_update_too_small_for_16_bits_survives_a_merge():
    model = get_peft_model(build_model().to(torch.bfloat16), LoraConfig(target_modules=["q_proj"], r=8))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data.fill_(1e-4)
    before, update = layer.base_layer.weight.float(), layer.get_delta_weight("default")
    after = merged(model).model.layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(after - before, update, atol=1e-7, rtol=0)


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


def prefixed(tensors):
    return {f"module.{name}": tensor for name, tensor in tensors.items()}


def narrowed(part):
    return lambda tensors: {name: t[:1] if part in name else t for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("base/model", prefixed, r"missing \(lm_head.weight, .*without the prefix `module.`"),
        ("base/model", without("1.mlp.up_proj"), r"1 missing \(model.layers.1.mlp.up_proj.weight\)"),
        ("base/model", lambda t: t | {"model.layers.2.w": torch.ones(1)}, r"1 unused \(model.layers.2.w\)"),
        ("base/model", narrowed("model.norm"), r"1 of another shape \(model.norm.weight\)"),
        ("adapter/adapter_model", prefixed, r"without the prefix `module.`|missing \(\S+lm_head"),
        ("adapter/adapter_model", without("1.self_attn"), r"2 missing \(\S+layers.1.self_attn.q_proj.lora_A"),
        ("adapter/adapter_model", without("lm_head"), r"1 missing \(\S+lm_head.weight\)"),
        ("adapter/adapter_model", narrowed("lora_A"), r"2 of another shape \(\S+lora_A"),
        ("adapter/adapter_model", lambda t: t | {"x.lora_A.weight": torch.ones(1)}, r"1 unused \(x.lora_A"),
    ],
)
def test_a_tensor_that_is_not_loaded_is_named_at_planning_and_in_a_job(tmp_path, file, change, message):
    base, adapter = save_model(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(base, adapter, **ADAPTERS["copied_head"])
    rewrite(tmp_path / f"{file}.safetensors", change)
    with pytest.raises(UserError, match=message):
        checked(base, {"adapter": str(adapter)}, trains=False)
    with pytest.raises(UserError, match=message):
        policy_of(base, adapter).load_model(torch.float32)


def test_what_cannot_change_the_logits_is_no_fault(tmp_path):
    base = save_model(tmp_path, tie_word_embeddings=True)
    expected = logits(AutoModelForCausalLM.from_pretrained(base))
    extra = {"v_head.summary.weight": torch.ones(1), "model.layers.0.self_attn.masked_bias": torch.ones(1)}
    rewrite(
        base / "model.safetensors",
        lambda t: t | extra | {"lm_head.weight": t["model.embed_tokens.weight"].clone()},
    )
    assert checked(base) == []
    assert torch.equal(logits(load_whole(AutoModelForCausalLM, base, "it")), expected)


def test_a_cut_file_is_named(tmp_path):
    file = save_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="are damaged"):
        checked(tmp_path)


def test_what_the_loss_cannot_train_is_refused_at_planning(tmp_path):
    base = save_model(tmp_path / "base")
    with pytest.raises(UserError, match="cannot train LoRA on lm_head"):
        checked(base, {"lora": {"targets": ["q_proj", "lm_head"]}})
    save_adapter(base, tmp_path / "head", **ADAPTERS["head"])
    with pytest.raises(UserError, match="adapts the output layer"):
        checked(base, {"adapter": str(tmp_path / "head")})
    get_peft_model(build_model(), IA3Config()).save_pretrained(tmp_path / "other")
    assert checked(base, {"adapter": str(tmp_path / "other")}) == []


def test_new_tokens_without_their_rows_are_refused(tmp_path):
    base, adapter = save_model(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(base, adapter, **ADAPTERS["added_token_rows"])
    rewrite(adapter / "adapter_model.safetensors", without("lm_head"))
    with pytest.raises(UserError, match=r"lacks their rows in lm_head\.weight"):
        checked(base, {"adapter": str(adapter)})


def test_a_resume_loads_the_tensors_that_are_saved_under_other_names(project):
    """transformers holds all experts in one tensor, and saves one for each."""
    project.write("rewards.py", VARIED)
    words = (*SHORT, f"model={save_model(project.path / 'model', 'mixtral')}", "train.save_steps=1")
    (whole,) = execute(project.plan(*words, "train.max_steps=2", "root=whole"))
    execute(project.plan(*words))
    (resumed,) = execute(project.plan(*words, "train.max_steps=2"))
    assert resumed.provenance()["continues"]
    assert weights(resumed) == weights(whole)


def test_only_a_mixture_of_experts_has_a_balancing_loss(tmp_path):
    dense, experts = (save_model(tmp_path / name, name) for name in ("llama", "mixtral"))
    off, on = ({"trl": {"router_aux_loss_coef": value}} for value in (0.0, 0.1))
    assert (checked(experts), checked(experts, train=off)) == (["router_batches"], [])
    assert checked(dense, train=off) == ["inert_setting"]
    with pytest.raises(UserError, match="not a mixture of experts"):
        checked(dense, train=on)


def test_an_odd_model_trains_and_saves(project):
    """Each of its oddities is one that plain transformers accepts."""
    base = save_model(project.path / "model", vocab_size=64, tie_word_embeddings=True, pad_token_id=None)
    tokenizer = byte_codec().tokenizer
    tokenizer.add_special_tokens({"pad_token": "<beyond>"})
    tokenizer.save_pretrained(base)
    (base / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6}')
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaModel"]}))
    project.write_rows("train.jsonl", [{"question": "1" * n, "answer": n} for n in range(1, 5)])
    for fast in ("true", "false"):
        study = project.plan(
            *SHORT, f"model={base}", "train.trl.beta=0.1", f"train.fast={fast}", f"root={fast}"
        )
        (run,) = execute(study, stages=["train", "evaluate"])
        assert run.read_metrics()[0]["kl"] == pytest.approx(0, abs=1e-8)
        assert json.loads((run.final / "generation_config.json").read_text())["temperature"] == 0.6
    project.write_rows("train.jsonl", [{"question": "<beyond>", "answer": 1}])
    with pytest.raises(UserError, match="has the token <beyond>, for which the model has no embedding"):
        project.plan(*SHORT, f"model={base}")


def test_saving_an_adapter_of_a_hub_model_asks_no_server(project, monkeypatch):
    commit = "a" * 40
    cached = project.path / "cache" / "models--owner--model" / "snapshots" / commit
    save_model(cached)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(project.path / "cache"))
    monkeypatch.setattr("ablate.store.models._download", lambda *_: cached)
    study, asked = project.plan(*SHORT, "model=owner/model", "model.lora=true"), []

    def refuse(_client, request, **_):
        asked.append(request.url)
        raise httpx.ConnectError("no network")

    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse)
    (run,) = execute(study)
    assert asked == []
    saved = json.loads((run.final / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("owner/model", commit)


def test_a_checkpoint_without_a_tokenizer_has_that_of_its_start(tmp_path):
    base = save_model(tmp_path / "base", "gpt2")
    shutil.copytree(base, tmp_path / "final", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    assert policy_of(base).at(tmp_path / "final").load_codec().encode("abc") == byte_codec().encode("abc")
