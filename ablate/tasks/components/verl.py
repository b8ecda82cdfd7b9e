"""Calls a reward that has verl's signature as verl's reward managers do, and reads what it returns."""

import asyncio
import inspect
import json
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ablate.spec.errors import UserError, suggest
from ablate.spec.reader import Row
from ablate.spec.reader.cells import unpacked
from ablate.tasks.components.signatures import Signature, is_async, parameters_of
from ablate.tasks.episode import Episode

SCORE = "score"  # the component that the function's own total is
USUAL_NAME = "compute_score"
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Result = dict[str, Any]  # what it said of one completion, as JSON


def is_verls(function: Callable[..., Any]) -> bool:
    names = parameters_of(function, follow_wrapped=True)
    return ("solution_str" in names or "solution_strs" in names) and not Signature.of(function).scores


def takes_batch(function: Callable[..., Any]) -> bool:
    return "solution_strs" in parameters_of(function, follow_wrapped=True)


def adapted(function: Callable[..., Any], args: dict[str, Any], key: str) -> Callable[..., Any]:
    """Return a reward of a whole batch, whose values are what `function` returns for each completion.

    `args` are verl's `reward_kwargs`, and `key` names them in messages.
    """
    parameters = parameters_of(function, follow_wrapped=True)
    is_batched = takes_batch(function)
    standard = [f"{name}s" if is_batched else name for name in _ARGUMENTS]
    takes_all = _check_arguments(list(parameters.values()), standard, args, key)

    def call(values: Sequence[Any]) -> Any:
        given = zip(standard, values, strict=True)
        return function(**{name: value for name, value in given if takes_all or name in parameters} | args)

    def in_turn(episodes: list[Episode], data_source: Any, reward_model: Any) -> Any:
        calls = list(map(_arguments, episodes, data_source, reward_model))
        return call(list(map(list, zip(*calls, strict=True)))) if is_batched else map(call, calls)

    async def together(episodes: list[Episode], data_source: Any, reward_model: Any) -> Any:
        started = in_turn(episodes, data_source, reward_model)
        return await (started if is_batched else asyncio.gather(*started))

    return together if is_async(function) else in_turn


def _check_arguments(
    parameters: list[inspect.Parameter], standard: Collection[str], args: dict[str, Any], key: str
) -> bool:
    """Raise `UserError` for an argument that is missing or unknown. Return whether it takes any keyword."""
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    own = [
        p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in standard
    ]
    for parameter in own:
        if parameter.default is parameter.empty and parameter.name not in args:
            raise UserError(f"verl's reward needs {parameter.name}; set {key}.args.{parameter.name}")
    names = [parameter.name for parameter in own]
    for name in args:
        if name not in names and not takes_all:
            raise UserError(f"{key}.args.{name}: no such argument; {suggest(name, names)}")
    return takes_all


def _arguments(episode: Episode, source: Any, graded: Any) -> tuple[Any, str, Any, dict[str, Any]]:
    graded = unpacked(graded)
    if not (isinstance(graded, dict) and "ground_truth" in graded):
        raise UserError(f"the column reward_model holds {graded!r:.60}, and no ground_truth")
    replies = [turn.observation for turn in episode.turns[:-1]]
    text = "".join(
        turn.text + (reply or "") for turn, reply in zip(episode.turns, [*replies, ""], strict=False)
    )
    turns = 1 + len(episode.turns) + sum(reply is not None for reply in replies)  # verl counts the prompt too
    added = {"num_turns": turns, "rollout_reward_scores": {}}
    return source, text, graded["ground_truth"], added | (unpacked(episode.row.get("extra_info")) or {})


def ground_truth(row: Row) -> Any:
    """Return the answer in a row of verl's, or None."""
    graded = unpacked(row.get("reward_model"))
    return graded.get("ground_truth") if isinstance(graded, dict) else None


def as_result(value: Any) -> Result:
    """Return what a call gave as JSON. A bare number is also its `acc`, as in verl's logs."""
    said = value if isinstance(value, dict) else {SCORE: value, "acc": value}
    return {str(name): _as_json(item) for name, item in said.items()}


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _as_json(value: Any) -> Any:
    try:
        text = json.dumps(value, allow_nan=False, default=lambda odd: getattr(odd, "tolist", odd.__str__)())
    except (TypeError, ValueError):
        return str(value)
    return json.loads(text)
