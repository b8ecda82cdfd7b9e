"""Fits a config to a task whose completions are found by beam search, or refuses it."""

from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import UserError

_WHY = "this task ranks its choices by beam search in ablate's own process"
_SAMPLERS_OWN = ("top_p", "top_k", "min_p", "repetition_penalty", "cache_implementation", "generation_kwargs")


def check_ranked_fields(trl: dict[str, Any]) -> None:
    if trl.get("use_vllm"):
        raise UserError(f"train.trl.use_vllm is refused: {_WHY}, which vLLM cannot do; leave it out")
    if name := next((name for name in _SAMPLERS_OWN if name in trl), None):
        raise UserError(f"train.trl.{name} is refused: {_WHY}, where it has no effect; leave it out")


def fitted_to_choices(config: Config, choices: int, trains: bool) -> Config:
    """A group's beams are distinct, so it holds no more of them than there are `choices`."""
    if config.eval.server.url:
        raise UserError(f"eval.server.url is refused: {_WHY}, which a server cannot do; leave it out")
    if config.eval.temperature:
        raise UserError(f"eval.temperature is refused: {_WHY}, and samples nothing; use eval=default")
    if not trains or config.train.command:
        return config
    if choices < 2:
        raise UserError("the task allows one completion alone, so there is nothing to learn; give it more")
    group = min(config.train.num_generations, choices)
    return config.model_copy(update={"train": config.train.model_copy(update={"num_generations": group})})
