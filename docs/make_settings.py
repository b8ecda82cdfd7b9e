"""Writes docs/settings.md, the list of every config key, from the schemas: `make reference`.

A key's meaning is the comment at the end of its field, or else the one line of comment directly above the
field. A section without either takes the first line of its class's docstring.
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ablate.spec.config import Config, TaskConfig
from ablate.spec.schema import Role
from ablate.tasks.loading import built_in_class

PAGE = Path(__file__).with_name("settings.md")
TASK_OPTIONS = Path(__file__).parents[1] / "conf" / "task"
OPENING = """\
# Every setting

<!-- Made by `make reference`. To change this page, edit the comments in the schemas. -->

Use this page to look up a config key. Set a key on the command line, as in `ablate train.max_steps=20`,
or in a [YAML file](config.md#your-own-options-and-sweeps). In a key, `NAME` stands for a name that you
choose. `[]` marks the keys of each item in a list.

**Default** is the value that applies if nothing sets the key. The task, the model and other presets set
some keys. Add `--cfg job` to your command to see what they set.

**Trains again** says what happens to finished runs when you change the key. "Evaluates" means that the runs
are kept and only evaluated again. If a key names a file, the file's content counts, and its path does not.
[What trains again](what-trains-again.md) has the details, such as the rule for components of weight 0."""

TRAINS, EVALUATES, NOTHING = "Yes", "Evaluates", "No"
TRAINING_SECTIONS = ("task", "model", "warm_start", "reward", "curriculum", "advantage", "train")
SPLIT = "[With some losses](config.md#micro-batches)"
SERVER = "If the server holds something else"
# Keys whose role does not tell what they change: they reach an id through another key, or add runs.
INDIRECT = {
    "root": "Yes, since roots share no runs",
    "seed": "New seeds only",
    "seeds": "New seeds only",
    "sweep": "New runs only",
    "tune": "New runs only",
    "controls": "New runs only",
    "design.*": "New runs only",
    "decide.*": "New runs only",
    "variables": "If a key or your trainer reads it",
    "task.presets": TRAINS,
    "task.late_components": "If the curriculum reads it",
    "task.eval_data": EVALUATES,
    "task.benchmarks": EVALUATES,
    "task.benchmark_folder": EVALUATES,
    "task.folder": TRAINS,
    "task.retriever.url": SERVER,
    "task.judge.url": SERVER,
    "task.eval_retriever.url": EVALUATES,
    "model.revision": TRAINS,
    "model.follows_instructions": "If the task reads it",
    "reward.default_weight": "If a weight changes",
    "train.epochs": TRAINS,
    "train.micro_batch": SPLIT,
    "eval.benchmarks": EVALUATES,
    "eval.every": "No; evaluates saved checkpoints",
    "eval.limit": EVALUATES,
    "eval.intermediate_limit": EVALUATES,
    "eval.server.url": EVALUATES,
    "eval.lm_eval.NAME.confirm_run_unsafe_code": NOTHING,
    "eval.lm_eval.NAME.batch_size": "Evaluates, if it samples",
    "eval.lm_eval*": EVALUATES,
    "launcher.processes": SPLIT,
    "launcher.gpus_per_run": SPLIT,
    "launcher.nodes": SPLIT,
    "launcher.services.NAME.command": SERVER,
}
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "Boolean", Any: "any value"}


@dataclass(frozen=True)
class Setting:
    """One row of the page."""

    key: str
    type: str
    default: str
    effect: str
    meaning: str


def page() -> str:
    """Return the whole page, as Markdown."""
    parts = [OPENING]
    for title, (summary, rows) in sections().items():
        lines = ["| Key | Type | Default | Trains again | Meaning |", "|---|---|---|---|---|"]
        lines += [f"| `{r.key}` | {r.type} | {r.default} | {r.effect} | {r.meaning} |" for r in rows]
        parts += [f"## {title}", summary, "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def sections() -> dict[str, tuple[str, list[Setting]]]:
    """Return each section's summary and settings, by its title."""
    study: list[Setting] = []
    found = {"The study": ("These keys are at the top level.", study)}
    for name, field in Config.model_fields.items():
        rows = list(_settings(Config, name, "", set()))
        if _is_section(field.annotation):
            found[f"`{name}`"] = (rows[0].meaning, rows[1:])
        else:
            study += rows
    common = found["`task`"][1]
    for option, schema in _built_in_tasks().items():
        rows = [row for name in schema.model_fields for row in _settings(schema, name, "task.", set())]
        summary = "This task has these keys, in addition to those of [every task](#task)."
        found[f"`task={option}`"] = (summary, [row for row in rows if row not in common])
    return found


def _built_in_tasks() -> dict[str, type[TaskConfig]]:
    """Return the schema of each shipped option of `task` that names a class itself."""
    schemas = {}
    for file in sorted(TASK_OPTIONS.glob("*.yaml")):
        values = yaml.safe_load(file.read_text(encoding="utf-8"))
        target = values.get("task", values).get("_target_")
        if target:
            schemas[file.stem] = built_in_class(target).Config
    return schemas


def _settings(schema: type[BaseModel], name: str, prefix: str, outer_roles: set[Role]) -> Iterator[Setting]:
    """Yield the row of one field, and then the rows of the keys below it."""
    field = schema.model_fields[name]
    key = prefix + (field.alias or name)
    roles = outer_roles | {mark for mark in field.metadata if isinstance(mark, Role)}
    inner, path = _section_in(field.annotation)
    meaning = _comment(schema, name) or (inner and (inner.__doc__ or "").partition("\n")[0]) or ""
    yield Setting(key, _type(field.annotation), _default(field), _effect(key, roles), _sentence(meaning))
    if inner:
        for inner_name in inner.model_fields:
            yield from _settings(inner, inner_name, f"{key}{path}.", roles)


def _is_section(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, BaseModel)


def _section_in(annotation: Any) -> tuple[type[BaseModel] | None, str]:
    """Return the section that a field holds, and what a key has between the field and that section."""
    if _is_section(annotation):
        return annotation, ""
    for argument in get_args(annotation):
        section, path = _section_in(argument)
        if section:
            return section, {dict: ".NAME", list: "[]"}.get(get_origin(annotation), "") + path
    return None, ""


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(_type(argument) for argument in arguments if argument is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is list:
        return f"list of {_type(arguments[0])}"
    if origin is dict:
        return f"mapping to {_type(arguments[1])}"
    return "section" if _is_section(annotation) else TYPE_NAMES[annotation]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None:
        return "unset"
    if isinstance(field.default, BaseModel):
        return ""
    if isinstance(field.default, float):
        return f"`{field.default:g}`"
    return f"`{json.dumps(field.default)}`"


def _effect(key: str, roles: set[Role]) -> str:
    """Return what a change of the key does to finished runs."""
    for pattern, effect in INDIRECT.items():
        if fnmatchcase(key, pattern):
            return effect
    section = key.partition(".")[0]
    if Role.UNHASHED in roles:
        return NOTHING
    if Role.EVAL_ONLY in roles or section == "eval":
        return EVALUATES
    return TRAINS if section in TRAINING_SECTIONS else NOTHING


def _comment(schema: type[BaseModel], name: str) -> str:
    """Return the comment of a field, from the class that declares it last."""
    return next(_comments(owner)[name] for owner in schema.__mro__ if name in _comments(owner))


@cache
def _comments(schema: type) -> dict[str, str]:
    source = textwrap.dedent(inspect.getsource(schema))
    lines, comments = source.splitlines(), {}
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            beside, above = lines[node.end_lineno - 1].partition("  # ")[2], lines[node.lineno - 2].strip()
            comments[node.target.id] = beside or (above[2:] if above.startswith("# ") else "")
    return comments


def _sentence(text: str) -> str:
    return text and text[0].upper() + text[1:].removesuffix(".").replace("|", r"\|") + "."


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
