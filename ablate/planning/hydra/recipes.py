"""Tells the user how a recipe of TRL's, put into `conf/train/`, is spelled here."""

from collections.abc import Mapping
from typing import Any

from ablate.planning.hydra.overrides import TRL_ALIASES, Change
from ablate.spec.config import TrainConfig
from ablate.spec.errors import UserError
from ablate.trainers.trl.fields import HONOURED, why_refused

# What TRL's scripts take beside the fields of `GRPOConfig`.
_OF_SCRIPTS = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "use_peft": "model.lora",
    "lora_r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "lora_target_modules": "model.lora.targets",
    "load_in_4bit": "model.load_in_4bit",
}
_ACCUMULATION = "gradient_accumulation_steps"
_TRLS_BATCH, _TRLS_GENERATIONS = 8, 8  # its defaults


def refuse_recipe(train: Any) -> None:
    """Raise `UserError` that spells each key, if the files give `train` keys that only TRL has."""
    if not isinstance(train, dict):
        return
    foreign = [name for name in train if name not in TrainConfig.model_fields]
    if not any(
        name in HONOURED or name in TRL_ALIASES | _OF_SCRIPTS or why_refused(name) for name in foreign
    ):
        return
    names = [name for name in train if name in foreign or name in TRL_ALIASES]
    if _ACCUMULATION not in names:  # the batch has other defaults here
        names.append(_ACCUMULATION)
    entries = " | ".join(f"{name} → {_counterpart(name, train)}" for name in names)
    raise UserError(f"a file in conf/ has TRL's own keys below `train`; write them as: {entries}")


def _counterpart(name: str, recipe: Mapping[str, Any]) -> str:
    value, steps = recipe.get(name), recipe.get("max_steps")
    has_steps = isinstance(steps, int) and steps > 0
    if name == "max_steps" and not has_steps:
        return "none; leave it out, and train.epochs decides"
    if name == "num_train_epochs" and has_steps:
        return "none; max_steps overrides it in TRL"
    if name == _ACCUMULATION:
        return _prompts_per_step(recipe)
    key = (TRL_ALIASES | _OF_SCRIPTS).get(name) or (f"train.trl.{name}" if name in HONOURED else None)
    return str(Change(key, value)) if key else f"none; {why_refused(name) or 'leave it out'}"


def _prompts_per_step(recipe: Mapping[str, Any]) -> str:
    batch, steps = recipe.get("per_device_train_batch_size", _TRLS_BATCH), recipe.get(_ACCUMULATION, 1)
    group = recipe.get("num_generations", _TRLS_GENERATIONS)
    formula = "the batch × the accumulation × the processes / num_generations"
    if not all(isinstance(n, int) and n > 0 for n in (batch, steps, group)) or batch * steps % group:
        return f"train.prompts_per_step is {formula}"
    also = "" if "num_generations" in recipe else f" train.num_generations={group}"
    return f"train.prompts_per_step={batch * steps // group}{also} ({formula}, for one process)"
