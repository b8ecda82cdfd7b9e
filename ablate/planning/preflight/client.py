"""Asks a subprocess what only the task's own code, a tokenizer or the trainer can tell about a config.

Planning runs none of these itself. One subprocess answers for all arms, and each answer is kept
for as long as all that it read stays the same.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.dependencies import journal
from ablate.dependencies.planned import runs_users_code
from ablate.dependencies.present import Present
from ablate.launch.environment import for_jobs
from ablate.planning.preflight.architecture import Architecture
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import Direction, HarnessFacts, Notice, Trait
from ablate.spec.schema import Role
from ablate.spec.version import library_versions, require_supported_versions
from ablate.store.files import try_json, write_json
from ablate.tasks.loading import built_in_class

# The files through which the subprocess is asked, and answers.
QUESTIONS, VARIABLES, ANSWERS, JOURNAL = "questions.json", "variables.json", "answers.json", "journal"


class Facts(BaseModel):
    """What the preflight has found out about one config."""

    components: list[str]
    own_components: list[str] = []  # the user's, rewarded or `eval_only`
    parts: list[str] = []  # those of them that verl's reward returns beside its `score`
    verl_names: dict[str, str] = {}  # the function behind each that has verl's signature
    directions: dict[str, Direction | None]
    columns: list[str]  # the first is the task's own choice of metric
    has_cap: bool
    choices: int | None = None  # how many completions the task allows, if beam search ranks them
    train_rows: int
    eval_rows: dict[str, int]
    warnings: list[Notice]
    trial_warnings: list[str] = []  # of components that failed on a made-up completion
    traits: list[Trait] = []
    longest_prompt: int | None = None  # in tokens; for a model from scratch it may be an upper bound
    longest_training_prompt: int | None = None
    architecture: Architecture | None = None
    # Of a user's task, whose `Config` planning cannot import: each own key's roles, and the paths in it.
    task_roles: dict[str, list[Role]] = {}
    task_paths: dict[str, list[str]] = {}
    used: list[tuple[str, str, Any]] = []  # the journal of the process that found all this
    harness: dict[str, HarnessFacts] = {}  # other processes find these; see `harness.py`


class Question(BaseModel):
    config: dict[str, Any]
    inputs: dict[str, str]
    trains: bool


def run_preflight(
    configs: Sequence[Config], inputs: Sequence[dict[str, str]], trains: bool, present: Present
) -> list[Facts]:
    """Return the facts about each config, whose fingerprints are in `inputs`, or raise `UserError`."""
    require_supported_versions()
    common = [trains, library_versions(), list(Facts.model_fields)]  # an older answer may lack a fact
    keys = [digest([_relevant(c), used, common]) for c, used in zip(configs, inputs, strict=True)]
    known = {key: _recall(key, present) for key in set(keys)}
    questions = {
        key: Question(config=config.model_dump(mode="json"), inputs=used, trains=trains).model_dump()
        for key, config, used in zip(keys, configs, inputs, strict=True)
        if known[key] is None
    }
    if questions:
        for key, facts in _ask(questions, present).items():
            present.store.remember("facts", key, facts)
            known[key] = facts
    return [Facts.model_validate(known[key]) for key in keys]


def _recall(key: str, present: Present) -> dict[str, Any] | None:
    facts: dict[str, Any] | None = present.store.recall("facts", key)
    return None if facts is None or present.differs_from(facts.get("used", [])) else facts


def _relevant(config: Config) -> dict[str, Any]:
    """Return the settings that an answer depends on. Arms that differ in weights or rates alone share one."""
    parts: Any = {
        "task": True,
        "model": True,
        "warm_start": True,
        "curriculum": {"order_by", "levels"},
        "advantage": {"function", "args"},
        "train": {"trl", "command", "precision", "device"},
        "eval": {"benchmarks": True, "used_for_choosing": True, "temperature": True, "server": {"url"}},
    }
    if config.train.trainer:  # its `validate` may look at any of these
        parts |= dict.fromkeys(["train", "reward", "curriculum", "advantage", "variables"], True)
    relevant = config.model_dump(mode="json", include=parts)
    if config.task.rewards or config.task.components:  # which of the user's components count, and are used
        reward, train = config.reward, config.train
        used = {name: bool(weight) for name, weight in reward.weights.items()}
        relevant["use"] = [
            used,
            bool(reward.default_weight),
            config.eval.metric,
            *sorted(config.steering_scores),
        ]
        relevant["length"] = [train.max_steps, train.epochs, train.prompts_per_step]
    return relevant | {"version": built_in_class(config.task.target).version}


def _ask(questions: dict[str, Any], present: Present) -> dict[str, Any]:
    is_watched = any(runs_users_code(question["inputs"]) for question in questions.values())
    found, used = ask_process("process", questions, present, is_watched, "the task's code")
    return {key: facts | {"used": used} for key, facts in found.items()}


def ask_process(
    module: str, asked: Any, present: Present, is_watched: bool, what: str
) -> tuple[Any, list[Any]]:
    """Have a module of this package load `what` in a new process. Return its facts, and its journal."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, QUESTIONS), asked)
        if is_watched:
            write_json(Path(folder, VARIABLES), present.hashes)
        ended = subprocess.run(
            [sys.executable, "-m", f"{__package__}.{module}", str(present.store.root), folder],
            cwd=present.project,
            env=for_jobs(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        answer, used = try_json(Path(folder, ANSWERS)), journal.read(str(Path(folder, JOURNAL)))
    if answer is None:
        last_line = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"loading {what} ended with status {ended.returncode}: {last_line}")
    if "error" in answer:
        raise UserError(answer["error"])
    return answer["facts"], used
