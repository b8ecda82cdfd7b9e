"""Real architectures with a few random weights."""

import transformers
from transformers import AutoModelForCausalLM, set_seed

from ablate.planning.preflight.model import check_model
from ablate.spec.config import Config
from ablate.spec.plan import Notice, Trait
from ablate.tasks.episode import Episode
from ablate.tasks.loading import build_task, with_task_schema
from ablate.trainers.start_policy import build_codec

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
ARCHITECTURES = {
    "llama": lambda **kw: transformers.LlamaConfig(**SIZES | kw),
    "qwen2": lambda **kw: transformers.Qwen2Config(**SIZES, **kw),
    "qwen3_5": lambda **kw: transformers.Qwen3_5TextConfig(
        **SIZES,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        **kw,
    ),
    "gpt2": lambda **kw: transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=256, **kw),
}
# Of interest to the fast paths alone.
_OTHERS = {
    "qwen3": lambda **kw: transformers.Qwen3Config(**SIZES, head_dim=8, **kw),
    "mistral": lambda **kw: transformers.MistralConfig(**SIZES, sliding_window=20, **kw),
    "mixtral": lambda **kw: transformers.MixtralConfig(**SIZES, num_local_experts=2, **kw),
    "falcon": lambda **kw: transformers.FalconConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **kw
    ),
    "bloom": lambda **kw: transformers.BloomConfig(hidden_size=32, n_layer=1, n_head=2, **kw),
}


def byte_codec():
    """A token for each byte, and the tiny policy's chat template."""
    config = Config(
        task={"_target_": "none"}, model={"scratch": {"vocabulary": 262}}, warm_start={"steps": 1}
    )
    return build_codec([Episode({}, "a")], config)


def build_model(architecture="llama", **settings):
    tokenizer = byte_codec().tokenizer
    ids = {
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
    }
    set_seed(0)
    settings = {"vocab_size": len(tokenizer), "initializer_range": 0.2} | ids | settings
    config = (ARCHITECTURES | _OTHERS)[architecture](**settings)
    return AutoModelForCausalLM.from_config(config).eval()


def save_model(path, architecture="llama", **settings):
    build_model(architecture, **settings).save_pretrained(path)
    byte_codec().tokenizer.save_pretrained(path)
    return path


def check(name, model=None, prompts=(), trains=True, task=None, **sections):
    """The warnings and traits that planning finds for the model in the folder `name`."""
    task = {"_target_": "ablate.tasks.prompts.Prompts"} | (task or {})
    config = with_task_schema(Config(task=task, model={"name": str(name)} | (model or {}), **sections))
    rows = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    found = list(check_model(config, build_task(config.task), {"rows.jsonl": rows}, rows, trains))
    return [f for f in found if isinstance(f, Notice)], [f for f in found if isinstance(f, Trait)]


def checked(*arguments, **options):
    """The codes and names of what `check` finds."""
    notices, traits = check(*arguments, **options)
    return [notice.code for notice in notices] + [trait.name for trait in traits]
