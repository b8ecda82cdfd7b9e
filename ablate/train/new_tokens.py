"""Gives a pretrained model the tokens that a task adds."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import AddedToken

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
