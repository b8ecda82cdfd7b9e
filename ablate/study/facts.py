"""What only the task's own code, a tokenizer or TRL can tell about a config.

Planning runs none of these itself. One subprocess answers for all arms, and each answer is kept by content.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.launch.environment import for_jobs
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.libraries import require_supported_versions
from ablate.spec.plan import Direction, Notice, Trait
from ablate.spec.version import library_versions
from ablate.store.files import try_json, write_json
from ablate.store.root import Store
from ablate.tasks.loading import built_in_class


class Facts(BaseModel):
    components: list[str]
    own_components: list[str] = []  # the user's, rewarded or `eval_only`
    directions: dict[str, Direction | None]
    columns: list[str]  # the first is the task's own choice of metric
    has_cap: bool
    choices: int | None = None  # how many completions the task allows, if beam search ranks them
    train_rows: int
    eval_rows: dict[str, int]
    warnings: list[Notice]
    traits: list[Trait] = []


class Question(BaseModel):
    config: dict[str, Any]
    inputs: dict[str, str]
    trains: bool


def gather_facts(
    questions: Sequence[tuple[Config, dict[str, str], bool]], store: Store, project: Path
) -> list[Facts]:
    require_supported_versions()
    versions = library_versions()
    keys = [digest([_relevant(config), inputs, trains, versions]) for config, inputs, trains in questions]
    known = {key: store.recall("facts", key) for key in set(keys)}
    unknown = {
        key: Question(config=config.model_dump(mode="json"), inputs=inputs, trains=trains).model_dump()
        for key, (config, inputs, trains) in zip(keys, questions, strict=True)
        if known[key] is None
    }
    if unknown:
        for key, facts in _ask(unknown, store, project).items():
            store.remember("facts", key, facts)
            known[key] = facts
    return [Facts.model_validate(known[key]) for key in keys]


def _relevant(config: Config) -> dict[str, Any]:
    """Arms that differ in their weights or rates alone share one answer."""
    parts: Any = {
        "task": True,
        "model": True,
        "warm_start": True,
        "curriculum": {"order_by", "levels"},
        "advantage": {"function", "args"},
        "train": {"trl"},
        "eval": {"benchmarks", "temperature"},
    }
    relevant = config.model_dump(mode="json", include=parts)
    if config.task.rewards or config.task.components:  # which of the user's components count, and are used
        reward, train = config.reward, config.train
        used = {name: bool(weight) for name, weight in reward.weights.items()}
        relevant["use"] = [used, bool(reward.default_weight), config.eval.metric]
        relevant["length"] = [train.max_steps, train.epochs, train.prompts_per_step]
    return relevant | {"version": built_in_class(config.task.target).version}


def _ask(questions: dict[str, Any], store: Store, project: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "questions.json"), Path(folder, "answers.json")
        write_json(asked, questions)
        command = [sys.executable, "-m", "ablate.study.preflight", str(store.root), str(asked), str(answered)]
        ended = subprocess.run(
            command, cwd=project, env=for_jobs(), stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        answer = try_json(answered)
    if answer is None:
        last_line = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"loading the task's code ended with status {ended.returncode}: {last_line}")
    if "error" in answer:
        raise UserError(answer["error"])
    facts: dict[str, Any] = answer["facts"]
    return facts
