"""The only module that imports reasoning-gym. It runs as a process of its own, which `process.py` starts.

Each line of input names one of `FUNCTIONS` and its arguments, and gets one line of JSON in reply.
"""

import ast
import dataclasses
import json
import math
import os
import random
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from reasoning_gym import factory
from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
from reasoning_gym.utils import SYSTEM_PROMPTS

from ablate.spec.errors import UserError, one_line, suggest
from ablate.tasks.reasoning_gym import quirks
from ablate.tasks.reasoning_gym.rows import DATASET_SIZE, GENERATION_SECONDS, Source

_MOST_BYTES = 4 * 2**30  # an answer can ask a verifier for a list of any length
_SET_BY_ABLATE = {"seed": "task.data_seed", "size": "task.train_size"}


def describe(source: Source) -> str:
    """Return all of a source's settings as text, or raise `UserError` if they cannot be used."""
    return repr(_config(source))


def generate(source: Source, seed: int, index: int) -> dict[str, Any]:
    """Return one item of a data set, or its `failure` if the generator gives up on it."""
    try:
        entry = _entry(json.dumps(source), seed, index)
    except UserError:
        raise
    except Exception as error:
        return {"failure": one_line(error)}
    return {
        "question": entry["question"],
        "answer": quirks.right_answer(source.name, entry),
        "metadata": quirks.stable_metadata(source.name, entry),
    }


def score(source: Source, seed: int, index: int, question: str, answer: str, seconds: float) -> float | None:
    """Return the verifier's score for an answer, or None if it gives none."""
    # The item is made again, since JSON would turn the tuples that some verifiers compare into lists.
    key = json.dumps(source)
    dataset, entry = _dataset(key, seed), _entry(key, seed, index)
    if entry["question"] != question:
        raise UserError(f"task.generators.{source.name} does not give the same question twice; leave it out")
    if not quirks.may_verify(source.name, answer):
        return 0.0
    if source.name in quirks.READ_WITH_EVAL:
        vars(sys.modules[type(dataset).__module__])["eval"] = ast.literal_eval
    _limit_cpu_time(seconds)
    try:
        value = float(dataset.score_answer(answer, entry))
    except Exception:
        return None
    return value if math.isfinite(value) else None


def system_prompt(name: str) -> str:
    if name not in SYSTEM_PROMPTS:
        hint = suggest(name, SYSTEM_PROMPTS)
        raise UserError(f"task.system_prompt={name}: give a sentence, or a prompt of reasoning-gym's; {hint}")
    return str(SYSTEM_PROMPTS[name])


def _config(source: Source) -> Any:
    """Return the generator's config: its defaults, then those of the level, then the user's own settings."""
    name, key = source.name, f"task.generators.{source.name}"
    if name in quirks.REFUSED:
        raise UserError(f"{key} is refused: {quirks.REFUSED[name]}")
    if name not in factory.DATASETS:
        usable = sorted(factory.DATASETS.keys() - quirks.REFUSED.keys())
        raise UserError(f"{key}: reasoning-gym has no such generator; {suggest(name, usable)}")
    schema = factory.DATASETS[name][1]
    own = {field: _typed(schema, key, field, value) for field, value in source.settings.items()}
    try:
        config = dataclasses.replace(schema() if source.level is None else _at_level(source), **own)
        if hasattr(config, "validate"):
            config.validate()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{source} is not valid ({one_line(error)}); change its settings or levels") from None
    return config


def _at_level(source: Source) -> Any:
    key = f"task.generators.{source.name}"
    if not factory.has_curriculum(source.name):
        raise UserError(f"{key} has no levels; set {key}.levels=[]")
    curriculum = factory.create_curriculum(source.name)
    highest = max(len(attribute.levels) for attribute in curriculum.attributes.values()) - 1
    if source.level not in range(highest + 1):
        raise UserError(f"{key} has the levels 0 to {highest}, and not {source.level}; set {key}.levels")
    curriculum.set_global_level(source.level)
    # The default mode mixes all lower levels in, so a row of a high level could be an easy one.
    return curriculum.generate_configuration(context=DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND))


def _typed(schema: Any, key: str, name: str, value: Any) -> Any:
    """Return a setting as the type that the generator declares, such as a tuple or a date."""
    if name in _SET_BY_ABLATE:
        raise UserError(f"{key}.{name} is set by ablate; use {_SET_BY_ABLATE[name]}")
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(schema)}
    if name not in types:
        known = ["weight", "levels", *(field for field in types if field not in _SET_BY_ABLATE)]
        raise UserError(f"unknown key {key}.{name}; {suggest(name, known)}")
    try:
        return TypeAdapter(types[name]).validate_python(value)
    except (ValidationError, PydanticUserError):
        if types[name] in (int, float, bool, str):
            raise UserError(
                f"{key}.{name}={value}: expected a value of type {types[name].__name__}"
            ) from None
        return value  # the library's other annotations are too loose to refuse by


@lru_cache(maxsize=256)
def _dataset(source_as_json: str, seed: int) -> Any:
    source = Source(*json.loads(source_as_json))
    config = dataclasses.replace(_config(source), seed=seed, size=DATASET_SIZE)
    _seed_globals(seed)
    try:
        return factory.DATASETS[source.name][0](config=config)
    except Exception as error:
        raise UserError(f"{source} cannot start ({one_line(error)}); change its settings or levels") from None


@lru_cache(maxsize=4096)
def _entry(source_as_json: str, seed: int, index: int) -> Any:
    dataset = _dataset(source_as_json, seed)
    _seed_globals(seed + index)
    return dataset[index]


def _seed_globals(seed: int) -> None:
    """Make an item independent of those before it, also where its generator draws global random numbers."""
    random.seed(seed)
    np.random.seed(seed)


def _limit_cpu_time(seconds: float) -> None:
    """End this process after so much CPU time, which a busy machine does not use up any sooner.

    The signal has no handler, so neither native code nor a verifier's bare `except` can hold it off.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "describe": describe,
    "generate": generate,
    "score": score,
    "system_prompt": system_prompt,
}


def serve() -> None:
    """Answer requests until the input ends, as it does with the process that started this one."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some generators print
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # These reach all of a job's processes, and the job still needs scores to finish its step.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin:
        function, arguments = json.loads(line)
        if "source" in arguments:
            arguments["source"] = Source(*arguments["source"])
        _limit_cpu_time(GENERATION_SECONDS)
        try:
            reply = {"result": FUNCTIONS[function](**arguments)}
        except UserError as error:
            reply = {"error": str(error)}
        _limit_cpu_time(0)
        print(json.dumps(reply, default=_as_json, skipkeys=True), file=replies, flush=True)


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


if __name__ == "__main__":
    serve()
