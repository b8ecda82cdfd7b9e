"""Saves a model with its settings, and finds out before training whether that will work."""

import tempfile
from typing import Any

from ablate.spec.errors import UserError, one_line


def keep_generation_config(model: Any) -> None:
    """Let the model's `generation_config.json` be saved as it was given.

    transformers saves one with idle settings, such as a temperature without `do_sample`, only if it is as it
    was loaded, and the trainer has put the tokenizer's pad token into it.
    """
    settings = model.generation_config
    settings._original_object_hash = hash(settings)


def require_savable(model: Any, tokenizer: Any) -> None:
    """Save all but the weights to a scratch folder, and raise `UserError` if that fails."""
    keep_generation_config(model)
    parts = {"config": model.config, "generation config": model.generation_config, "tokenizer": tokenizer}
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts.items():
            try:
                part.save_pretrained(scratch)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"no checkpoint could be saved, because of the model's {name} ({one_line(error)}); "
                    "mend that in the model's folder"
                ) from None
