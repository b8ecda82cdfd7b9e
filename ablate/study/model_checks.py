"""The part of the preflight that looks at the model: its tokenizer, chat template and weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablate.rollout.loop import require_room
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.plan import Notice, Trait
from ablate.spec.reader import Row
from ablate.store.files import try_json
from ablate.tasks.base import Task
from ablate.train.demonstrations import demonstrated_episodes

Sources = dict[str, list[Row]]


def check_model(
    config: Config, task: Task, sources: Sources, train_rows: Sequence[Row], trains: bool
) -> tuple[list[Notice], list[Trait]]:
    """Refuse a model that cannot play these rows. Returns warnings, and what the model adds to ids."""
    _check_lengths(config, task, sources, train_rows)
    notices: list[Notice] = []
    traits: list[Trait] = []
    if trains and not config.train.command:
        model = _skeleton(config) if config.model.name else None
        if model is not None:
            _check_lora_targets(config, model)
        notices, traits = _check_dropout(config, model)
    return notices, traits


def _skeleton(config: Config) -> Any:
    """The model's layers, without weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    trust: dict[str, Any] = {"trust_remote_code": config.model.trust_remote_code}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(config.model.name, **trust), **trust
        )


def _check_dropout(config: Config, model: Any) -> tuple[list[Notice], list[Trait]]:
    """`model` is None for one that is built from scratch, which has no dropout."""
    asked, by_trl = config.model.dropout, config.train.trl.get("disable_dropout")
    if asked and by_trl:
        raise UserError("model.dropout=true contradicts train.trl.disable_dropout=true; drop one of them")
    found = False
    if model is not None:
        from trl.trainer.utils import disable_dropout_in_model

        from ablate.train.dropout import has_dropout

        if by_trl:  # what TRL switches off itself needs no trait
            disable_dropout_in_model(model)
        found = has_dropout(model)
    if config.model.adapter and not config.has_warm_start and not by_trl:
        adapter = try_json(Path(config.model.adapter) / "adapter_config.json") or {}
        found = found or bool(adapter.get("lora_dropout"))

    inert = []
    lora_dropout = config.model.lora and config.model.lora.dropout
    if asked and not found:
        inert.append("model.dropout has no effect, since this model has no dropout")
    if by_trl and lora_dropout:
        inert.append("model.lora.dropout has no effect with train.trl.disable_dropout=true")
    elif by_trl is not None and not lora_dropout and not asked:
        inert.append(
            "train.trl.disable_dropout has no effect, since dropout is off unless model.dropout=true"
        )
    trait = Trait(name="dropout_off", stages=["train"], reason="the model's own dropout is off")
    return [Notice(code="inert_setting", message=m) for m in inert], [trait] if found and not asked else []


def _check_lengths(config: Config, task: Task, sources: Sources, train_rows: Sequence[Row]) -> None:
    if scratch := config.model.scratch:
        # Its tokens are at least a byte long, so most data is cleared without training the tokenizer.
        sizes = (len(json.dumps(task.prompt(row))) for rows in sources.values() for row in rows)
        if max(sizes) < scratch.context:
            return
        from ablate.train.tiny import build_codec

        words = [*task.words, *task.new_tokens]
        codec = build_codec(demonstrated_episodes(task, train_rows, config), config, words)
    else:
        from ablate.rollout.policy import Policy
        from ablate.train.new_tokens import extend_tokenizer

        try:
            codec = Policy.given(config).load_codec()
        except (OSError, ValueError) as error:
            raise UserError(f"model.name={config.model.name} cannot be loaded: {one_line(error)}") from None
        if (missing := extend_tokenizer(codec.tokenizer, task.new_tokens)) and not config.has_warm_start:
            raise UserError(
                f"the model lacks {len(missing)} of the task's tokens, such as {missing[0]}, and only a "
                "warm start adds them; set warm_start.steps above 0, or give a model that has them"
            )
    for source, rows in sources.items():
        for row in rows:
            try:
                require_room(row, len(codec.prompt_ids(task.prompt(row), task.tools)), codec.context)
            except UserError as error:
                raise UserError(f"{source}: {error}") from None


def _check_lora_targets(config: Config, model: Any) -> None:
    """PEFT complains only if no target at all exists, so one misspelled among several would go unseen."""
    names = [name for name, module in model.named_modules() if not list(module.children())]
    for target in (config.model.lora and config.model.lora.targets) or []:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names})
            raise UserError(f"model.lora.targets: the model has no {target}; {suggest(target, leaves)}")
