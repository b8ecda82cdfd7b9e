"""PEFT adapters: loads one whole, saves it with all that it needs, and merges it into its base."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.integrations import is_deepspeed_zero3_enabled

from ablate.spec.errors import UserError, one_line
from ablate.store.models import require_whole

WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TOKEN_ROWS = "trainable_tokens_delta"
_WHAT = "the adapter"


def attach(model: Any, folder: Path, trainable: bool) -> Any:
    """Return `model` with the adapter of `folder` on it, and with the vocabulary that the adapter has."""
    config = PeftConfig.from_pretrained(str(folder))
    try:
        _fit_vocabulary(model, folder, getattr(config, "trainable_token_indices", None))
        adapted = PeftModel.from_pretrained(
            model,
            str(folder),
            is_trainable=trainable,
            # ZeRO-3 cannot gather weights of mixed precisions.
            autocast_adapter_dtype=not is_deepspeed_zero3_enabled(),
            strict_adapter_check="ignore",  # only `load_adapter` tells which tensors were left out
        )
    except KeyError as error:
        require_whole(_WHAT, folder, [error.args[0]], [])
        raise
    except (ValueError, SafetensorError) as error:
        raise UserError(f"{_WHAT} {folder} cannot be loaded: {one_line(error)}") from None
    except RuntimeError as error:
        require_whole(_WHAT, folder, [], [], re.findall(r"size mismatch for (\S+):", str(error)))
        raise
    load_adapter_whole(adapted, folder, "default", trainable)
    return adapted


def load_adapter_whole(model: Any, folder: Path, name: str, trainable: bool) -> None:
    """Load the weights of the model's adapter `name`, or raise `UserError` if any tensor is left out."""
    report = model.load_adapter(str(folder), name, is_trainable=trainable, strict_adapter_check="ignore")
    unused = report.unexpected_keys
    if isinstance(model.get_output_embeddings(), TrainableTokensWrapper):
        # With its embeddings, PEFT saves a tied head's view of the same rows.
        unused = [key for key in unused if not key.endswith(_TOKEN_ROWS)]
    require_whole(_WHAT, folder, report.missing_keys, unused)


def vocabulary_layers(model: Any) -> dict[str, Any]:
    """Return the embedding and the output layer, by their names."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if any(module is own for own in layers)}


def base_tensors(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of the base model that the adapter of `folder` replaces, such as its embeddings.

    They stay frozen, and PEFT would leave them out of a checkpoint.
    """
    own = get_peft_model_state_dict(model, model.state_dict(), save_embedding_layers=False)
    tensors = load_peft_weights(str(folder), device="cpu")
    of_base = (key for key in tensors if key not in own and ".lora_" not in key and _TOKEN_ROWS not in key)
    return {key: tensors[key] for key in of_base}


def add_tensors(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Add `tensors` to the adapter that is saved in `folder`."""
    whole = {key: tensor.clone() for key, tensor in {**tensors, **load_file(folder / WEIGHTS)}.items()}
    save_file(whole, folder / WEIGHTS, {"format": "pt"})


def adapts_head(model: Any) -> bool:
    """Return whether the output layer has an adapter that its `weight` does not show."""
    return isinstance(model.get_output_embeddings(), BaseTunerLayer)


def merged(model: Any) -> Any:
    """Return a plain model in fp32 that gives the logits of `model`, which is used up."""
    if not isinstance(model, PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UserError("an adapter of virtual tokens cannot be merged; drop the warm start and eval.server")
    model.float()  # in 16 bits, small updates would be rounded away
    tied = is_tied(model)
    if tied:  # or what is merged into one layer would change both
        head = _base_of(model.get_output_embeddings())
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    plain = model.merge_and_unload()
    embedding, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    if tied:
        still_tied = torch.equal(embedding.weight, head.weight)
        if still_tied:
            head.weight = embedding.weight
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = still_tied
    return plain


def adapts_tied_weights(model: Any) -> bool:
    """Return whether an adapter such as LoRA is on an embedding or output layer with shared weights."""
    layers = vocabulary_layers(model).values()
    return is_tied(model) and any(isinstance(layer, BaseTunerLayer) for layer in layers)


def is_tied(model: Any) -> bool:
    """Return whether the base model's embedding and output layer share their weights."""
    return _base_of(model.get_input_embeddings()).weight is _base_of(model.get_output_embeddings()).weight


def gathered(weights: list[torch.Tensor], modifier_rank: int | None = None) -> AbstractContextManager[Any]:
    """Return a context in which `weights` are whole, also under ZeRO-3. Every process must enter it."""
    if not is_deepspeed_zero3_enabled():
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(weights, modifier_rank=modifier_rank)  # type: ignore[no-any-return]


def _fit_vocabulary(model: Any, folder: Path, trained_tokens: Any) -> None:
    """Resize the model as it was before the adapter trained. `trained_tokens` is a list, or one by layer."""
    tensors, layers = load_peft_weights(str(folder), device="cpu"), vocabulary_layers(model)
    saved_rows, trained_rows = {}, {}
    for name, layer in layers.items():
        for key, tensor in tensors.items():
            if key.startswith(f"{_PREFIX}{name}.") and key.endswith(".weight") and ".lora_" not in key:
                saved_rows[name] = len(tensor)
        if isinstance(trained_tokens, dict):
            trained_rows[name] = {n for end, ids in trained_tokens.items() if name.endswith(end) for n in ids}
        else:
            trained_rows[name] = set(trained_tokens or ()) if layer is model.get_input_embeddings() else set()
    if saved_rows and is_deepspeed_zero3_enabled():
        raise UserError(
            f"{_WHAT} {folder} holds embeddings, which PEFT cannot load into the shards of ZeRO-3; "
            "use ZeRO-2, or give a merged model"
        )
    old = model.config.get_text_config().vocab_size
    needed = [token + 1 for tokens in trained_rows.values() for token in tokens]
    new = max([*(saved_rows.values() or [old]), *needed])
    if new == old:
        return
    unknown = [n for n in layers if n not in saved_rows and not trained_rows[n] >= set(range(old, new))]
    if len(unknown) == len(layers) or (unknown and not is_tied(model)):
        raise UserError(
            f"{_WHAT} {folder} adds tokens, but lacks their rows in {unknown[-1]}.weight; save it with "
            "save_embedding_layers=True"
        )
    model.resize_token_embeddings(new, mean_resizing=False)


def _base_of(layer: Any) -> Any:
    """Return the layer that PEFT has wrapped."""
    if isinstance(layer, ModulesToSaveWrapper | TrainableTokensWrapper):
        layer = layer.original_module
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
