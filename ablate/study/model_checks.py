"""The part of the preflight that looks at the model: its tokenizer, chat template and weights."""

import json
from collections.abc import Sequence
from typing import Any

from ablate.rollout.loop import require_room
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.plan import Notice, Trait
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.train.demonstrations import demonstrated_episodes

Sources = dict[str, list[Row]]


def check_model(
    config: Config, task: Task, sources: Sources, train_rows: Sequence[Row], trains: bool
) -> tuple[list[Notice], list[Trait]]:
    """Refuse a model that cannot play these rows. Returns warnings, and what the model adds to ids."""
    _check_lengths(config, task, sources, train_rows)
    if config.model.lora and config.model.lora.targets and config.model.name:
        _check_lora_targets(config)
    return [], []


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


def _check_lora_targets(config: Config) -> None:
    """PEFT complains only if no target at all exists, so one misspelled among several would go unseen."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    trust: dict[str, Any] = {"trust_remote_code": config.model.trust_remote_code}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(config.model.name, **trust), **trust
        )
    names = [name for name, module in model.named_modules() if not list(module.children())]
    for target in (config.model.lora and config.model.lora.targets) or []:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names})
            raise UserError(f"model.lora.targets: the model has no {target}; {suggest(target, leaves)}")
