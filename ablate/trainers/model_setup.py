"""Prepares a pretrained model for training: its dropout, its positions, and the tokens that a task adds."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig
from tokenizers import AddedToken
from transformers import PreTrainedConfig, PreTrainedModel

from ablate.rollout.adapters import load_adapter_whole
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.config import Config
from ablate.trainers import recomputation
from ablate.trainers.linear_attention import speed_up_linear_attention

# Besides `Dropout` layers, models hold such rates as plain numbers. Jitter is the noise of a MoE router.
_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(prob|path|rate)|(^|_)drop$|jitter_(noise|eps)")
# New rows start this far from the mean of the old ones, in units of their spread, so that they differ.
_JITTER = 0.1


def load_trainable(config: Config, start: Policy, machine: Machine) -> Any:
    """Return the start policy as GRPO trains it, before `new_adapter` is added."""
    # Updates as small as GRPO's vanish in 16-bit weights, so only a frozen base is held in them.
    dtype = machine.dtype if config.model.lora or start.adapter else torch.float32
    model = start.load_model(start.held_dtype(dtype), trainable=True, **start.init_kwargs.kernels)
    if not config.model.dropout:  # before a new adapter is added, whose own rate was asked for
        switch_off_dropout(model)
    expose_bias(model)
    count_positions_from_mask(model)
    speed_up_linear_attention(model, machine)
    return model


def needed_and_available(
    config: Config, loss_bytes: Mapping[str, int], machine: Machine, threads: int
) -> tuple[int | None, int]:
    """Return the bytes of the loss here without activation checkpointing, if known, and the run's share."""
    on_gpu = machine.device == "cuda"
    needed = loss_bytes.get(recomputation.kind_of_device(on_gpu, machine.precision == "bf16"))
    if on_gpu:
        return needed, torch.cuda.mem_get_info()[1] // config.launcher.runs_per_gpu
    return needed, recomputation.share_of_main_memory(threads)


def keep_adapter_in_fp32(model: Any, start: Policy) -> None:
    """Undo that TRL's trainers round the adapter of a 4-bit model to bf16, where small updates vanish."""
    if not start.config.model.load_in_4bit:
        return
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    if start.adapter:
        load_adapter_whole(model, start.adapter, "default", trainable=True)


def new_adapter(config: Config) -> Any:
    """Return PEFT's config for `model.lora`, or None."""
    lora = config.model.lora
    return lora and LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
    )


def has_dropout(modules: Iterable[Any], count_layers: bool = True) -> bool:
    """Return whether any of `modules` has dropout. Without `count_layers`, `Dropout` layers are ignored."""
    counted = (module for module in modules if count_layers or not isinstance(module, torch.nn.Dropout))
    return any(_rates(module) or _config_rates(module) for module in counted)


def is_rate(name: str, value: Any) -> bool:
    """Return whether an attribute or a setting is a rate of dropout above 0."""
    return isinstance(value, float) and value > 0 and bool(_RATE.search(name))


def switch_off_dropout(model: Any) -> None:
    """Set every rate to 0. The config that is saved with the model keeps its rates.

    Rollouts and the reference are computed without dropout, so with it the loss would score another policy.
    """
    for module in model.modules():
        for name in _rates(module):
            setattr(module, name, 0.0)
        names = _config_rates(module)
        if names:
            module.config = copy.copy(module.config)
            for name in names:
                setattr(module.config, name, 0.0)


def _rates(holder: Any) -> list[str]:
    if isinstance(holder, torch.nn.modules.dropout._DropoutNd):
        return ["p"] if holder.p else []
    return [name for name, value in vars(holder).items() if is_rate(name, value)]


def _config_rates(module: Any) -> list[str]:
    """Return the rates that a layer reads from its config at each call, as Falcon's do."""
    config = vars(module).get("config")
    if not isinstance(config, PreTrainedConfig) or isinstance(module, PreTrainedModel):
        return []
    read = inspect.unwrap(type(module).forward).__code__.co_names
    return [name for name in _rates(config) if name in read]


def counts_padding(model: Any) -> bool:
    """Return whether padding on the left changes this model's output, unless it is given positions."""
    return bool(_backbones(model))


def count_positions_from_mask(model: Any) -> None:
    """Make each row's first real token the position 0, in every call that gives no positions.

    TRL pads prompts on the left, and passes no positions. A model with absolute ones, such as GPT-2, would
    then be trained on other log-probabilities than those that it sampled from.
    """
    for backbone in _backbones(model):
        backbone.register_forward_pre_hook(_with_positions, with_kwargs=True)


def _backbones(model: Any) -> list[Any]:
    """Return the layers that own a table of positions. OPT and its kin read the mask themselves."""
    return [module for module in model.modules() if "wpe" in dict(module.named_children())]


def _with_positions(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs.get("attention_mask")
    given = kwargs.get("position_ids") is not None or kwargs.get("past_key_values") is not None
    if given or mask is None or mask.ndim != 2:
        return args, kwargs
    return args, kwargs | {"position_ids": (mask.long().cumsum(dim=1) - 1).clamp(min=0)}


def extend_tokenizer(tokenizer: Any, tokens: Sequence[str]) -> list[str]:
    """Add those of `tokens` that the tokenizer lacks, and return them."""
    known = tokenizer.get_vocab() if tokens else {}
    missing = [token for token in tokens if token not in known]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in missing])
    return missing


def add_tokens(model: Any, tokenizer: Any, tokens: Sequence[str]) -> None:
    """Add the missing `tokens` to the tokenizer, and give the model a row for each."""
    old = len(tokenizer)
    missing = extend_tokenizer(tokenizer, tokens)
    if not missing:
        return
    # Many models have spare rows, which are used first.
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = tokenizer.convert_tokens_to_ids(missing)
    with torch.no_grad():
        for layer in _untied_layers(model).values():
            spread, mean = torch.std_mean(layer.weight[:old].float(), dim=0)
            noise = torch.randn(len(ids), len(mean), device=mean.device)
            layer.weight[ids] = (mean + _JITTER * spread * noise).to(layer.weight.dtype)
            if getattr(layer, "bias", None) is not None:
                layer.bias[ids] = layer.bias[:old].mean()


def lora_options(model: Any, tokenizer: Any, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the `LoraConfig` options that also train the embeddings of `tokens`."""
    if not tokens:
        return {}
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    return {"trainable_token_indices": dict.fromkeys(_untied_layers(model), ids)}


def expose_bias(model: Any) -> None:
    """Let TRL read the output layer's bias, which PEFT's wrapper for trained token rows hides."""
    head = model.get_output_embeddings()
    if not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def _untied_layers(model: Any) -> dict[str, Any]:
    """Return the embedding by its name, and the output layer unless that has the same weights."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: module for name, module in model.named_modules() if module in layers}
