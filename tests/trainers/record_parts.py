"""Describes the installed TRL and transformers in `parts.json`: `python -m tests.trainers.record_parts`."""

import inspect
import json
import re

from transformers import Trainer

from ablate.trainers.trl import compat, releases
from ablate.trainers.trl.fields import HONOURED

LISTED = {
    name for cell in re.findall(r"^\| (`.*?) \|", compat.__doc__, re.M) for name in cell.split("`")[1::2]
}
ELSEWHERE = {
    "_last_lr": "torch.optim.lr_scheduler:LRScheduler.",
    "_original_object_hash": "transformers:GenerationConfig.",
    "_use_triton": "trl.trainer.utils:",
    "_ChunkedLogProbFunction": "trl.trainer.utils:",
    "create_model_from_path": "trl.trainer.grpo_trainer:",
}
# ablate does not touch these, but they decide what a step computes.
OBJECTIVE = [
    *("trl:GRPOTrainer._compute_loss", "trl:GRPOTrainer.training_step", "trl:GRPOConfig.__post_init__"),
    *("trl:SFTTrainer.compute_loss", "transformers:Trainer.training_step"),
]


def place_of(name):
    method = getattr(compat.GRPOTrainer, name, None)
    inherited = inspect.isfunction(method) and method is getattr(Trainer, name, None)
    return ELSEWHERE.get(name, "transformers:Trainer." if inherited else "trl:GRPOTrainer.") + name


def describe():
    parts = sorted(part for part in map(place_of, LISTED) if part.startswith(tuple(releases.TRIED)))
    used = {part: releases.required_parameters(part) for part in parts}
    methods = [part for part, parameters in used.items() if parameters is not None]
    defaults = [f"trl:GRPOConfig.{name}" for name in sorted(HONOURED)]
    watched = {part: releases.fingerprint(part) for part in [*OBJECTIVE, *defaults, *methods]}
    return {"used": used, "watched": watched}


if __name__ == "__main__":
    releases.PARTS.write_text(json.dumps(describe(), indent=1) + "\n")
