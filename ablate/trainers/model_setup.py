"""Prepares a pretrained model for training: its own dropout, and the tokens that a task adds.

Rollouts and the reference model are computed without it, so with it the loss would score another policy.
"""

import copy
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import PreTrainedConfig, PreTrainedModel

# Besides `Dropout` layers, models hold such rates as plain numbers. Jitter is the noise of a MoE router.
_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(prob|path|rate)|(^|_)drop$|jitter_(noise|eps)")


def has_dropout(modules: Iterable[Any], count_layers: bool = True) -> bool:
    """Whether any rate of these modules is above 0. Without `count_layers`, `Dropout` layers are ignored."""
    counted = (module for module in modules if count_layers or not isinstance(module, torch.nn.Dropout))
    return any(_rates(module) or _config_rates(module) for module in counted)


def is_rate(name: str, value: Any) -> bool:
    """Whether an attribute or a setting is a rate of dropout above 0."""
    return isinstance(value, float) and value > 0 and bool(_RATE.search(name))


def switch_off_dropout(model: Any) -> None:
    """Set every rate to 0. The config that is saved with the model keeps its rates."""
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
    """The rates that a layer reads from its config at each call, as Falcon's do."""
    config = vars(module).get("config")
    if not isinstance(config, PreTrainedConfig) or isinstance(module, PreTrainedModel):
        return []
    read = inspect.unwrap(type(module).forward).__code__.co_names
    return [name for name in _rates(config) if name in read]


# New rows start this far from the mean of the old ones, in units of their spread, so that they differ.
_JITTER = 0.1


def extend_tokenizer(tokenizer: Any, tokens: Sequence[str]) -> list[str]:
    """Add the tokens that it lacks, and return those."""
    known = tokenizer.get_vocab() if tokens else {}
    missing = [token for token in tokens if token not in known]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in missing])
    return missing


def add_tokens(model: Any, tokenizer: Any, tokens: Sequence[str]) -> None:
    old = len(tokenizer)
    if not (missing := extend_tokenizer(tokenizer, tokens)):
        return
    # Many models have spare rows, which are used first.
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = tokenizer.convert_tokens_to_ids(missing)
    with torch.no_grad():
        for layer in _vocabulary_layers(model).values():
            spread, mean = torch.std_mean(layer.weight[:old].float(), dim=0)
            noise = torch.randn(len(ids), len(mean), device=mean.device)
            layer.weight[ids] = (mean + _JITTER * spread * noise).to(layer.weight.dtype)
            if getattr(layer, "bias", None) is not None:
                layer.bias[ids] = layer.bias[:old].mean()


def lora_options(model: Any, tokenizer: Any, tokens: Sequence[str]) -> dict[str, Any]:
    """What lets LoRA, which leaves embeddings alone, also train the rows of these tokens."""
    if not tokens:
        return {}
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    return {"trainable_token_indices": dict.fromkeys(_vocabulary_layers(model), ids)}


def expose_bias(model: Any) -> None:
    """TRL reads the output layer's weight and bias, and PEFT's wrapper for such rows hides the bias."""
    head = model.get_output_embeddings()
    if not hasattr(head, "bias"):
        vars(head)["bias"] = head.original_module.bias


def _vocabulary_layers(model: Any) -> dict[str, Any]:
    """The embedding by its name, and the output layer unless that has the same weights."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: module for name, module in model.named_modules() if any(module is own for own in layers)}
